"""Functions, If, Loop and recurrent operators."""

import numpy as np
import pytest

import circleopt
from circleopt.errors import CircleOptError
from tests.formats.onnx.support import assert_matches, assert_refused, feed, floats, load, model_of
from tests.support import assert_same_values, op_counts, run

OWN = '<domain: "own", opset_import: ["": 20, "own": 1]>'


def test_local_functions_with_attributes_defaults_and_inputs_left_out():
    model = model_of(
        """(float[N,3] x) => (float[N,3] y) {
            a = own.Twice<slope=0.3>(x, top) b = own.Twice(a) y = own.Leak(b)
        }""",
        functions=f"""
            {OWN} Leak<slope: float = 0.7>(x) => (y) {{ y = LeakyRelu<alpha: float = @slope>(x) }}
            {OWN} Twice<slope>(x, high) => (y) {{
                a = LeakyRelu<alpha: float = @slope>(x) b = own.Leak(a) y = Clip(b, "", high)
            }}""",
        top=np.float32(0.5),
    )
    assert_matches(model, {"N": 4})


def test_functions_that_never_end_or_explode_are_refused():
    text = "(float[3] x) => (float[3] y) { y = own.F0(x) }"
    endless = f"{OWN} F0(x) => (y) {{ y = own.F0(x) }}"
    assert_refused(model_of(text, functions=endless), "call themselves")
    doubling = [
        f"{OWN} F{i}(x) => (y) {{ a = own.F{i + 1}(x) y = own.F{i + 1}(a) }}" for i in range(40)
    ]
    assert_refused(model_of(text, functions=" ".join(doubling)), "inlined it has over")


BRANCHES = """(float[N,3] x, bool go) => (float[] y, float[] z) {{
    a = Relu(x) {condition}
    y, z = If(c)<
        then_branch = t() => (float[] p, float[] q) {{ p = MatMul(a, w) q = Identity(x) }},
        else_branch = e() => (float[] p2, float[] q2) {{
            q2 = Concat<axis=0>(a, w)
            p2 = If(go)<
                then_branch = tt() => (float[] r) {{ r = Neg(a) }},
                else_branch = ee() => (float[] r2) {{ r2 = Identity(w) }}>
        }}>
}}"""


def test_nested_ifs_read_what_is_around_them():
    condition = "s = ReduceSum<keepdims=0>(x) c = Greater(s, nought)"
    model = model_of(BRANCHES.format(condition=condition), w=floats(3, 3), nought=np.float32(0))
    x = np.abs(floats(2, 3))
    feeds = [[sign * x, np.array(go)] for sign in (1, -1) for go in (False, True)]
    assert op_counts(assert_matches(model, *feeds))["If"] == 2


def test_an_if_on_a_known_size_is_decided():
    condition = "s = Shape<start=1>(x) c = Equal(s, three)"
    model = model_of(BRANCHES.format(condition=condition), w=floats(3, 3), three=[3])
    assert "If" not in op_counts(assert_matches(model, {"N": 2}))


@pytest.mark.parametrize("turns", [1, 4])
def test_a_loop_whose_state_grows_from_nothing(turns):
    model = model_of(
        """(float[1,3] x, int64 turns) => (float[] all, float[] sums) {
            all, sums = Loop(turns, go, nothing)<
                body = b(int64 i, bool on, float[?,3] sofar) => (bool c, float[?,3] more, float s) {
                    f = Cast<to=1>(i) row = Add(x, f) more = Concat<axis=0>(sofar, row)
                    s = ReduceSum<keepdims=0>(more) c = Less(i, two)
                }>
        }""",
        go=True,
        two=2,
        nothing=np.zeros((0, 3), np.float32),
    )
    assert_matches(model, [floats(1, 3), np.array(turns)])


@pytest.mark.parametrize("steps", [3, 40, "T"])
@pytest.mark.parametrize(
    ("op_type", "gates", "attributes"),
    [
        ("LSTM", 4, ""),
        ("GRU", 3, ", linear_before_reset=1"),
        ("GRU", 3, ", clip=0.7"),
        ("RNN", 1, ""),
    ],
)
@pytest.mark.parametrize("lengths", ["", "lengths"])
def test_recurrent_operators_unrolled_and_as_loops(op_type, gates, attributes, steps, lengths):
    model = model_of(
        f"""(float[{steps},N,3] x, float[2,N,4] h, int32[N] lengths) => (float[] y, float[] last) {{
            y, last = {op_type}<hidden_size=4, direction="bidirectional"{attributes}>(
                x, w, r, b, "{lengths}", h)
        }}""",
        w=floats(2, 4 * gates, 3),
        r=floats(2, 4 * gates, 4) / 3,
        b=floats(2, 8 * gates),
    )
    feeds = [feed(model, T=3 + 2 * batch, N=batch) for batch in (1, 2)]
    for inputs in feeds:
        inputs[2] = np.int32([2, 3][: len(inputs[2])])
    assert ("While" in op_counts(assert_matches(model, *feeds))) == (steps != 3)


def test_only_an_invalid_branch_is_dropped_and_asking_for_it_fails():
    text = """(float[1,8] x, bool go) => (float[] y) {{ y = If(go)<
        then_branch = t() => (float[] p) {{ p = MatMul(x, w) }},
        else_branch = e() => (float[] q) {{ q = {} }}> }}"""
    weights = {"w": floats(8, 2), "v": floats(4, 2)}
    module = load(model_of(text.format("MatMul(x, v)"), **weights))
    circleopt.optimize(module)
    x = floats(1, 8)
    assert_same_values(run(module, [x, np.array(True)]), [x @ weights["w"]])
    with pytest.raises(CircleOptError, match="out of bounds"):
        run(module, [x, np.array(False)])
    assert_refused(model_of(text.format("own.Odd(x)"), **weights), "no lowering")


def test_nodes_after_branches_of_different_ranks_may_reuse_their_names():
    model = model_of(
        """(float[N,3] x) => (float[] y, float[] z) {
            s = Shape<end=1>(x) c = Equal(s, one)
            r = If(c)<
                then_branch = t() => (float[] a) { a = Squeeze(x, nought) },
                else_branch = e() => (float[] b) { a = Neg(x) b = Abs(a) }>
            a = Softmax(r) b = Flatten<axis=0>(a) y = Neg(b) z = Tanh(x)
        }""",
        one=[1],
        nought=[0],
    )
    module = load(model)
    circleopt.optimize(module)
    for x in floats(1, 3), floats(4, 3):
        powers = np.exp(x if len(x) == 1 else np.abs(x))
        expected = -(powers / powers.sum(1, keepdims=True)).reshape(1, -1)
        assert_same_values(run(module, [x]), [expected, np.tanh(x)])


def test_suppression_at_a_dynamic_batch():
    model = model_of(
        """(float[N,K,4] boxes, float[N,2,K] scores) => (int64[] y) {
            y = NonMaxSuppression(boxes, scores, most, overlap, lowest)
        }""",
        most=[3],
        overlap=np.float32([0.2]),
        lowest=np.float32([0]),
    )
    assert_matches(model, {"N": 1, "K": 6}, {"N": 3, "K": 9})
