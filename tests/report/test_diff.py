import circleopt
from circleopt.formats.text import parse
from circleopt.report.diff import diff
from tests.support import TINY, cli


def main(body):
    return parse(f"def @main(%x: f32[4, 8]) {{ {body} }}")


def test_a_model_does_not_differ_from_its_flatbuffer(tmp_path):
    circleopt.save(circleopt.load(TINY), tmp_path / "tiny.circle")
    assert cli("diff", TINY, tmp_path / "tiny.circle") == (0, "no differences\n", "")


def test_removed_added_and_changed_operators():
    a = main("%a = exp(%x); %b = %a + %x; %c = relu(%b); %d = tanh(%c); %y = sin(%d); %y")
    b = main(
        "%p = exp(%x); %q = add(%p, %x, fused_activation_function=RELU);"
        "%r = cos(%q); %d = tanh(%r); %y = sin(%d); %y"
    )
    assert str(diff(a, b)).split("\n") == [
        "  def @main(%x: f32[4, 8]) -> f32[4, 8] {",
        "    ... 1 unchanged",
        "-   %b: f32[4, 8] = add(%a, %x)",
        "+   %q: f32[4, 8] = add(%p, %x, fused_activation_function=RELU)",
        "-   %c: f32[4, 8] = relu(%b)",
        "+   %r: f32[4, 8] = cos(%q)",
        "-   %d: f32[4, 8] = tanh(%c)",
        "+   %d: f32[4, 8] = tanh(%r)",
        "    ... 1 unchanged",
        "  }",
        "",
        "  cos      0 -> 1",
        "  relu     1 -> 0",
        "",
        "operators: 1 removed, 1 added, 2 changed, 2 unchanged",
    ]


def test_a_change_in_an_elided_constant_is_told():
    a, b = (main(f"%x * f32[4, 8] {{{'1, ' * 31}{last}}}") for last in (2, 3))
    assert "// y: the values differ at [3, 7]: 2.0 and 3.0" in str(diff(a, b))


def test_the_interface_functions_and_metadata():
    source = """#[metadata = {{name="m", data=b"{0}"}}] #[description = "{0}"]
    def @main(%{0}: f32[2]) {{ return relu(%{0}) as "{0}_out" }}"""
    changes = diff(parse(source.format("a")), parse(source.format("b") + "def @f() { 1 + 2 }"))
    assert {
        '- #[description = "a"]',
        "  // metadata m: the content differs",
        "- def @main(%a: f32[2]) -> f32[2] {",
        '+   return %0 as "b_out"',
        "+ def @f() -> i32[] {",
    } <= set(changes.lines)
    assert (changes.added, changes.unchanged) == (1, 1)


def test_one_change_among_thousands_of_like_operators_is_found():
    def chain(middle):
        half = "%x = relu(%x) + %x\n" * 500
        return main(f"{half}{middle}\n{half}return -%x")

    a, b = chain(""), chain("%x = exp(%x)")
    changes = diff(a, b)
    assert changes[1:] == (0, 1, 2, 1999)
    assert len(changes.lines) < 15


def test_fused_operators_are_shown_as_changed():
    optimized = circleopt.load(TINY)
    circleopt.optimize(optimized)
    changes = diff(circleopt.load(TINY), optimized)
    assert changes.changed >= 3
    assert changes.removed - changes.added == 23 - len(optimized.main.operators())
