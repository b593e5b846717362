import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import circleopt
from circleopt import nodes as op
from circleopt import rename_axis
from circleopt.nodes import Padding, i32
from circleopt.types import dim
from tests.edit.support import assert_refused, shapes
from tests.support import model, tensor, to_bytes, weights

ATTENTION = {"s0": "batch", "s1": "seq", "s2": "past", "s1 + s2": "masked", "s3": "unused"}
PREFIXES = {"s1": "seq", "s11": "past", "2": "batch"}


def renamed(size, mapping):
    x = tensor(size)
    module = model(x, op.Relu(x))
    rename_axis(module, mapping)
    assert module.main.outputs[0].x.type == x.type
    return x.type.shape[0]


@pytest.mark.parametrize(
    ("mapping", "before", "after"),
    [
        (ATTENTION, "s0 + s2", "batch + past"),
        (ATTENTION, "s1 + s2", "masked"),
        (ATTENTION, "s2 + s1", "masked"),
        (ATTENTION, "(s1 + s2)*2", "2*masked"),
        (ATTENTION, "s1/(s1 + s2)*2", "seq/masked*2"),
        (ATTENTION, "s0*(s1 + s2) + s1 + 1", "batch*masked + seq + 1"),
        (ATTENTION, "2*s1 + s2", "past + 2*seq"),
        (ATTENTION, "(s1 + s2)*(s1 + s2)", "masked*masked"),
        (PREFIXES, "s11/s1", "past/seq"),
        (PREFIXES, "2*s1", "batch*seq"),
        (PREFIXES, "s111 - 2", "s111 - batch"),
        (PREFIXES, "s1/2 + 12*s11", "12*past + seq/batch"),
        (PREFIXES, "2", "2"),
        ({"a": "b", "b": "a"}, "a + 2*b", "2*a + b"),
        ({"a + b": "c", "a + b + 1": "d"}, "a + b + 1", "d"),
        ({"2*a": "twice", "a": "once", "2": "two"}, "2*a", "twice"),
        ({"(h + 1)/2": "half"}, "(h + 1)/2*w", "half*w"),
    ],
)
def test_the_largest_match_wins_in_any_order(mapping, before, after):
    for items in itertools.islice(itertools.permutations(mapping.items()), 0, None, 5):
        assert str(renamed(before, dict(items))) == after


expressions = st.recursive(
    st.sampled_from(["a", "b", "c", "2", "3"]),
    lambda inner: st.builds("({}{}{})".format, inner, st.sampled_from("++**/"), inner),
    max_leaves=6,
)


@given(expressions, st.lists(expressions, max_size=3))
def test_renaming_keeps_the_value(size, keys):
    values = {"a": 101, "b": 13, "c": 7}
    keys = {dim.parse(key) for key in keys} - {None}
    mapping = {str(key): f"k{index}" for index, key in enumerate(sorted(keys, key=str))}
    meanings = {name: dim.substitute(dim.parse(key), values) for key, name in mapping.items()}
    expected = dim.substitute(dim.parse(size), values)
    assert dim.substitute(renamed(size, mapping), values | meanings) == expected


def test_inference_carries_expressions():
    past, new = tensor("batch", "past", 8, 4, name="past"), tensor("batch", "seq", 8, 4)
    joined = op.Concatenation([past, new], axis=1)
    twice = op.Concatenation([new, new], axis=0)
    results = [
        joined,
        twice,
        op.Reshape(twice, i32([-1, 32])),
        op.Pad(joined, i32([[0, 0], [1, 2], [0, 0], [0, 0]])),
        op.Conv2D(joined, weights(5, 3, 3, 4), padding=Padding.VALID, stride_h=1, stride_w=1),
        op.Transpose(joined, i32([1, 0, 2, 3])),
    ]
    model([past, new], results)
    assert shapes(results) == [
        "batch, past + seq, 8, 4",
        "2*batch, seq, 8, 4",
        "2*batch*seq, 32",
        "batch, past + seq + 3, 8, 4",
        "batch, past + seq - 2, 6, 5",
        "past + seq, batch, 8, 4",
    ]


def test_new_names_are_saved():
    a, b = tensor("s1", name="a"), tensor("s2", name="b")
    module = model([a, b], op.Concatenation([a, b], axis=0))
    rename_axis(module, ATTENTION)
    graph = circleopt.load(to_bytes(module)).main
    assert shapes(graph.inputs + graph.outputs) == ["seq", "past", "masked"]


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({"n": "4"}, "cannot name an axis"),
        ({"n +": "m"}, "not an axis size"),
        ({"?": "m"}, "no axis to rename"),
        ({"n + k": "a", "k + n": "b"}, "both a and b"),
    ],
)
def test_bad_mappings(mapping, message):
    x = tensor("n")
    assert_refused(message, rename_axis, model(x, op.Relu(x)), {"n": "fine", **mapping})
