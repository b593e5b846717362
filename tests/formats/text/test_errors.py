"""Text that is refused, and how that is told."""

import pytest

import circleopt
from circleopt import CircleOptError
from circleopt.formats.text import parse
from circleopt.formats.text.tokens import MAX_DEPTH
from tests.support import cli
from tools import fuzz_text


def assert_refused(marked, message):
    """`$` marks where the caret belongs."""
    before = marked[: marked.index("$")].split("\n")
    with pytest.raises(CircleOptError) as caught:
        parse(marked.replace("$", ""))
    headline = str(caught.value).split("\n")[0]
    assert headline.startswith(f"<text>:{len(before)}:{len(before[-1]) + 1}: ")
    assert message in headline


def test_an_error_shows_the_file_the_line_and_a_caret(tmp_path):
    path = tmp_path / "model.ctxt"
    path.write_bytes(b"\xef\xbb\xbfdef @main(%x: f32[2]) {\r\n\t%y = rellu(%x) // \x1b\r\n}")
    assert cli("print", path) == (
        2,
        "",
        f"error: {path}:2:7: unknown operator 'rellu'; did you mean 'relu'?\n"
        "   %y = rellu(%x) // \\x1b\n"
        "        ^\n",
    )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("softmax(%x, $betta=1)", "softmax has no option 'betta'; did you mean 'beta'?"),
        ("softmax(%x, beta=1, $beta=2)", "beta is given twice"),
        ('softmax(%x, beta=$"hot")', "beta takes float"),
        ("$softmax(%x, 1.0)", "softmax takes x; options need their names"),
        ("add(%x, %x, fused_activation_function=$GELU)", "use NONE, RELU"),
        ("$transpose(%x)", "transpose needs its 'perm'"),
        ("$concatenation(%x, none)", "no operand can be left out"),
        ("%sum = %x\nrelu($%summ)", "%summ is not in scope; did you mean '%sum'?"),
        ("%y = $%y + 1", "%y is not in scope"),
        ("%y = if (true) { %t = -%x; %t } else { $%t }", "%t is not in scope"),
        ("%y = if (true) { %t = -%x; %t } else { %x }\n$%t", "%t is not in scope"),
        ("relu($x)", "a variable is written %x"),
        ("%x + $meta[3]", "there is no entry meta[3]"),
        ("$@mian(%x)", "there is no function @mian; did you mean '@main'?"),
        ("$@main(%x)", "cannot call itself"),
        ("%y: f32[3, 2] = $relu(%x)", "it gives f32[2, 3], but is declared as f32[3, 2]"),
        ("%y: $i32 = %x", "type mismatch"),
        ("%x $+ %i", "types differ: f32 and i32"),
        ("%x $* f32[2] {1}", "do not broadcast"),
        ("%i * $0.5", "0.5 is not a value of type i32"),
        ("quantize(%x, type=i8<scale=1>) + $1", "needs its own type"),
        ("$transpose(%x, [0, 0])", "type mismatch in transpose"),
        ("$if (%x < 0) { %x } else { %x }", "must be one value"),
        ("$if (true) { %x } else { %i }", "is i32, where f32 is expected"),
        ("$logical_and(%x, %x)", "must be bool"),
        ("$if (true) { %x } else { (%x, %x) }", "its branches give 1 and 2 outputs"),
        ('$custom(%x, custom_code="Mine")', "its type cannot be inferred"),
        ("%a, %b, %c = $split(0, %x, num_splits=2)", "gives 2 results here, not 3"),
        ("split(0, %x, num_splits=2)$.2", "only 2 fields"),
        ("$relu(split(0, %x, num_splits=2))", "expected one tensor, not 2"),
        ("%x$.0", "not a tuple"),
        ("$relu(%x)\n%x", "this value is not used"),
        ("$9223372036854775808", "out of range for i64"),
        ("i8[2] ${1, 128}", "128 is out of range for i8"),
        ("f32 ${1e39}", "out of range for f32"),
        ("$1.2.3", "not a number"),
        ("f32[2, 3] ${{1, 2}, {3, 4}, {5, 6}}", "3 by 2 elements are given for f32[2, 3]"),
        ("$[[1, 2], [3]]", "rows of this constant differ"),
        ("f32[64] {$...}", "this constant is elided"),
        ("$f33[2] {1}", "unknown type 'f33'"),
        ('$"C:\\path"', "\\p is not an escape"),
        ('$"open', "unterminated string"),
        ("$/* a /* b */", "never closed"),
        ("%y = relu(%x) $#[version=[]]", "version cannot be"),
        ("f32[100000, 100000] ${0}", "over 256 MiB"),
        ('$custom(custom_code="c", result_count=1000000000)', "over 256 MiB"),
    ],
)
def test_statement(body, message):
    assert_refused(f"def @main(%x: f32[2, 3], %i: i32[3]) {{\n{body}\n}}", message)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def @f() { 1 }\ndef $@f() { 2 }", "function @f is defined twice"),
        ("def @f(%x: f32, $%x: f32) { %x }", "%x is a parameter twice"),
        ("def @f($%x) { %x }", "%x needs a tensor type"),
        ("def @f(%x: f32[$2 3]) { %x }", "expected an axis size"),
        ("def @f(%x: f32[2]) -> $i32[2] { %x }", "type mismatch"),
        ("def @f(%x: f32) -> (f32, f32) { $%x }", "2 results are declared, 1 given"),
        ("def @f(%x: i8<$scales=1>) { %x }", "no 'scales'; did you mean 'scale'?"),
        ("def @f(%x: f32) { %x$", "found the end of the text"),
        ("def @f() { 1 } $}", "expected 'def'"),
        ('def @f() { f32[2] $meta[0] }\nmeta[0] = base64"AAAA"', "3 bytes cannot be"),
        ('def @f() { 1 }\nmeta[0] = $base64"A!"', "not base64"),
        ("def @f() { 1 }\nmeta[0] = [1]\nmeta[1] = [$meta[0], meta[0]]", "only to base64"),
        ("def @f() { 1 }\nmeta[0] = 1\n$meta[0] = 1", "meta[0] is defined twice"),
        ('#[$format = "onnx"] def @f() { 1 }', "format cannot be 'onnx'"),
        ('#[version = $"2"]\n~ what version 2 may hold', "version '2', and we read version 1; upg"),
        ("// nothing$", "expected a function"),
    ],
)
def test_module(text, message):
    assert_refused(text, message)


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("(", ")"),
        ("relu(", ")"),
        ("if (true) { ", " } else { %x }"),
        ("if (true) { %x } else ", ""),
    ],
)
def test_nesting_has_a_limit(opening, closing):
    def nested(depth):
        inner = "%x" if closing else "{ %x }"
        return f"def @main(%x: f32) {{ {opening * depth}{inner}{closing * depth} }}"

    assert parse(nested(MAX_DEPTH // 2 - 2)).main.type.outputs == (circleopt.Type("f32", []),)
    with pytest.raises(CircleOptError, match=f"nesting is too deep: the limit is {MAX_DEPTH}"):
        parse(nested(2000))


def test_functions_that_wait_for_their_types_count_as_nesting():
    calls = "".join(f"def @f{i}(%x) {{ @f{i + 1}(%x) }}\n" for i in range(500))
    with pytest.raises(CircleOptError, match="nesting is too deep"):
        parse(f"def @main(%x: f32) {{ @f0(%x) }}\n{calls}def @f500(%x) {{ %x }}")


def test_tuples_cannot_double_without_end():
    lines = "".join(f"%t{i + 1} = ({f'%t{i}, ' * 20})\n" for i in range(100))
    with pytest.raises(CircleOptError, match="nesting is too deep|over 256 MiB"):
        parse(f"def @main(%t0: f32) {{ {lines} %t0 }}")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_another_encoding_is_named(encoding):
    with pytest.raises(CircleOptError, match="UTF-16" if "utf" in encoding else "not UTF-8"):
        circleopt.load("// café\ndef @main() { 1 }".encode(encoding))


def test_mutated_text_gives_a_module_or_our_error():
    outcomes = [fuzz_text.outcome(source) for source in fuzz_text.mutants(300, seed=1)]
    assert min(outcomes.count("refused"), outcomes.count("read and written")) > 50
