import pytest

from circleopt import CircleOptError, Graph
from circleopt.formats.text import parse
from circleopt.nodes import Relu
from circleopt.validate.equality import assert_structural_equal, structural_equal
from tests.support import tensor

MODEL = """
def @main(%x: f32[n, 2], %y: f32[n, 2], origin="a") {
  %a = relu(%x)
  %b = leaky_relu(%y, alpha=0.5)
  %v = var_handle()
  assign_variable(%v, %x)
  assign_variable(%v, %y)
  %parts = split(1, %a - %b + %a, num_splits=2)
  %q = quantize(%parts.0, type=i8<scale=0.5>)
  return @f(%a) * f32[2] {0.0, nan}, %q
}
def @f(%x: f32[?, 2]) { tanh(%x) }
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("%a", "%other"),
        ("%x", "%input"),
        ("%q\n}", '%q as "renamed"\n}'),
        ("%a = relu(%x)\n  %b = leaky_relu(%y, alpha=0.5)",
         "%b = leaky_relu(%y, alpha=0.5)\n  %a = relu(%x)"),
        ("relu(%x)", "relu(%x) #[version=3]"),
        ("def @main", '#[format = "tflite"] def @main'),
    ],
)  # fmt: skip
def test_what_does_not_count(old, new):
    assert old in MODEL
    assert structural_equal(parse(MODEL), parse(MODEL.replace(old, new)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("= relu(", "= relu6(", "Relu and Relu6 differ"),
        ("alpha=0.5", "alpha=0.25", "alpha differs: 0.5 and 0.25"),
        ("relu(%x)", "relu(%y)", "different values are read"),
        ("+ %a", "+ relu(%x)", "different values are read"),
        ("%a - %b", "%b - %a", "different values are read"),
        ("%parts.0", "%parts.1", "index differs"),
        ("{0.0, nan}", "{1.0, nan}", r"the values differ at \[0\]: 0.0 and 1.0"),
        ("{0.0, nan}", "{-0.0, nan}", "the values differ"),
        ("scale=0.5", "scale=0.5, zero_point=1", "the types differ"),
        ("[n, 2]", "[m, 2]", "the types differ"),
        ("%v, %x)\n  assign_variable(%v, %y", "%v, %y)\n  assign_variable(%v, %x", "different val"),
        ("tanh", "exp", "in graph 'f', Tanh and Exp differ"),
        ('origin="a"', 'origin="b"', "the attributes differ"),
        (", %q\n", ", %q, %q\n", "the number of outputs differs: 2 and 3"),
        ("  return", "  %dead = exp(%x)\n  return", "the number of unused nodes differs"),
        ("def @f", "def @g() { 1 }\ndef @f", "they have 2 and 3 graphs"),
    ],
)
def test_what_counts(old, new, message):
    a, b = parse(MODEL), parse(MODEL.replace(old, new))
    assert not structural_equal(a, b)
    assert not structural_equal(b, a)
    with pytest.raises(AssertionError, match=message):
        assert_structural_equal(a, b)


def test_the_earliest_difference_is_shown_with_its_place():
    source = "def @main(%x: f32[4, 4]) {{ %m = mean(%x, [0], keep_dims={}); exp(relu(%m)) }}"
    with pytest.raises(CircleOptError) as caught:
        assert_structural_equal(*(parse(source.format(flag)) for flag in ("true", "false")))
    headline, a, b = str(caught.value).split("\n")
    assert headline == "in graph 'main', keep_dims differs: True and False"
    assert 'operator 0 (MEAN "m")' in a
    assert "-> f32[4]" in b


def test_a_graph_built_by_hand_needs_no_types():
    x = tensor(2)
    assert structural_equal(Graph([x], [Relu(x)]), parse("def @f(%in: f32[2]) { relu(%in) }"))
