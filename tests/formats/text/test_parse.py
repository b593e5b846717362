"""Hand-written text."""

import struct

import numpy as np
import pytest
from flatbuffers import flexbuffers

import circleopt
from circleopt import CircleOptError, Type
from circleopt import nodes as op
from circleopt.formats.text import operators, parse, recognizes, to_text
from circleopt.nodes.base import OPERATORS
from circleopt.validate.equality import assert_structural_equal
from tests.support import TINY, op_counts, run


def function(body, parameters="%x: f32[2, 3], %y: f32[2, 3], %z: f32[2, 3]"):
    return parse(f"def @main({parameters}) {{\n{body}\n}}")


def result(body, *parameters):
    return function(body, *parameters).main.outputs[0].x


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("%x + %y * %z", "add(%x, mul(%y, %z))"),
        ("(%x + %y) * %z", "mul(add(%x, %y), %z)"),
        ("%x - %y - %z", "sub(sub(%x, %y), %z)"),
        ("%x / %y * %z", "mul(div(%x, %y), %z)"),
        ("%x < %y == %y >= %z + %x", "equal(less(%x, %y), greater_equal(%y, add(%z, %x)))"),
        ("%x > %y != (%x <= %z)", "not_equal(greater(%x, %y), less_equal(%x, %z))"),
        ("--%x * -%y", "mul(neg(neg(%x)), neg(%y))"),
        ("%x -1", "sub(%x, f32[] {1})"),
        ("2 * %x - ---3", "sub(mul(f32[] {2}, %x), f32[] {-3})"),
        ("1 + 2.5", "add(f32[] {1}, f32[] {2.5})"),
        ("select_v2(%x < 0, 1, %y)", "select_v2(less(%x, f32[] {0}), f32[] {1}, %y)"),
        ("%x + [1, 2, 3]", "add(%x, f32[3] {1, 2, 3})"),
        ("%x + f32[2, 3] {1.5}", "%x + f32[2, 3] {{1.5, 1.5, 1.5}, {1.5, 1.5, 1.5}}"),
        ("%c: f32[3] = 7\n%x + %c", "%x + float32[3] {7, 7, 7}"),
        ("let %a = relu(%x); let %a = %a + %y; %a", "return add(relu(%x), %y)"),
        ("%a = %x\n+ %y\n-%a", "neg(%x + %y)"),
        ("%a = (%x\n- %y)\n%a", "%x - %y"),
        ("%t = (%x, (%y, relu(%z)))\n%t.1.1 + %t.0", "relu(%z) + %x"),
        ("(%x, %y)", "return %x, %y"),
        ("split(0, %x, num_splits=2).1", "let (%a, %b) = split(0, %x, num_splits=2)\n%b"),
        ("%t: (f32, i32) = topk_v2(%x, 1)\n%t", "%a, %b = top_k_v2(%x, 1)\nreturn %a, %b"),
        ("concatenation([%x, %y], axis=1)", "CONCATENATION(%x, %y, axis=1,)"),
        ("transpose(perm=[1, 0], x=%x)", "transpose(%x, i32[2] {1, 0})"),
        ("cast(%x, type=i8)", "cast(%x, out_data_type=i8)"),
        ('mirror_pad(%x, [[0, 1], [0, 0]], mode="symmetric")',
         "mirror_pad(%x, i32[2, 2] {0, 1, 0, 0}, mode=MirrorPadMode.SYMMETRIC)"),
        ("/* a /* b */ // c */ %x // d /*", "%x"),
    ],
)  # fmt: skip
def test_spellings_mean_the_same(written, meant):
    assert_structural_equal(function(written), function(meant))


def test_infix_computes_what_python_would():
    module = function("%x - %y / 2 * -%z + 1")
    x, y, z = np.random.default_rng(0).standard_normal((3, 2, 3), np.float32)
    np.testing.assert_allclose(run(module, [x, y, z])[0], x - y / 2 * -z + 1, rtol=1e-6)


def test_every_operator_goes_by_its_class_and_by_its_schema_name():
    for code, cls in OPERATORS.items():
        assert operators.find(code.lower()) is operators.find(operators.name_of(cls)) is cls
    classes = op.Conv2D, op.DepthwiseConv2D, op.BatchMatMul, op.Conv3DTranspose, op.PRelu
    names = "conv2d depthwise_conv2d batch_mat_mul conv3d_transpose prelu"
    assert list(map(operators.name_of, classes)) == names.split()


@pytest.mark.parametrize(
    ("literal", "dtype", "value"),
    [
        ("9223372036854775807", "i64", 2**63 - 1),
        ("-9223372036854775808", "i64", -(2**63)),
        ("u64 {18446744073709551615}", "u64", 2**64 - 1),
        ("-2147483648", "i32", -(2**31)),
        ("1_000", "i32", 1000),
        ("0xfF", "i32", 255),
        ("-128i8", "i8", -128),
        ("i4 {-8}", "i4", -8),
        ("true", "bool", True),
        ("False", "bool", False),
        ("2f", "f32", 2.0),
        ("0.1f64", "f64", 0.1),
        (r'"a\n\t\"\\\xff\u00e9//"', "string", b'a\n\t"\\\xff\xc3\xa9//'),
    ],
)
def test_literals(literal, dtype, value):
    constant = result(literal)
    assert (constant.type, constant.array.item()) == (Type(dtype, []), value)


@pytest.mark.parametrize(
    ("literal", "bits"),
    [
        *((text, 0x3F000000) for text in ("0.5", ".5", "5e-1", "5.E-1", "+0.05e+1", "0x1p-1")),
        ("-0.0", 0x80000000),
        ("-0", 0x80000000),
        ("1e-45", 1),
        ("3.4028235e38", 0x7F7FFFFF),
        ("inf", 0x7F800000),
        ("-Infinity", 0xFF800000),
        ("nan", 0x7FC00000),
        ("-nan", 0xFFC00000),
        # Each is a tie once it is a float64, so rounding twice would go to the even side.
        ("1.000000059604644775390625000001", 0x3F800001),
        ("-1.000000178813934326171874999999", 0xBF800001),
        (str(2**60 + 2**36 + 1), 0x5D800001),
        ("1.000000059604644775390625", 0x3F800000),
    ],
)
def test_floats_are_exact(literal, bits):
    assert bytes(result(f"f32 {{{literal}}}").data) == struct.pack("<I", bits)


def test_narrow_floats_are_rounded_once():
    assert bytes(result("bf16 {1.00390625001}").data) == struct.pack("<H", 0x3F81)
    assert bytes(result("f16 {1.00048828125001}").data) == struct.pack("<H", 0x3C01)


def test_types_are_inferred():
    parameters = "%past: i8[b, past, ?]<scale=0.5, zero_point=1>, %new: i8[b, 2*n, ?]<scale=0.5, zero_point=1>"  # noqa: E501
    joined = result("%y: i8 = concatenation(%past, %new, axis=1)\n%y", parameters)
    assert str(joined.type) == "i8[b, 2*n + past, ?]<scale=0.5, zero_point=1>"


def test_the_return_type_serves_the_last_call():
    module = parse("def @f(%x: f32[3]) -> i8[3]<scale=0.5> { quantize(%x) }")
    assert run(module, [np.float32([1, 2, 3])])[0].tolist() == [2, 4, 6]


def test_outputs_get_names():
    module = function('%a = relu(%x)\n%b = %y\nreturn %a, %b, -%z, %a as "copy"')
    assert [node.name for node in module.main.outputs] == ["a", "b", "output_2", "copy"]


def test_branches_read_what_is_around_them():
    body = """%axes = [0]
    %a, %b = if (%n > 1) { %t = %x * 2; (%t, sum(%t, %axes)) }
             else if (%n == 1) { return %y, sum(%x, %axes) }
             else { %t = -%y; (%t, 0.0) }
    %a + %b"""
    module = function(body, "%n: i32, %x: f32[2], %y: f32[2]")
    x, y = np.float32([1, 2]), np.float32([10, 20])
    answers = [run(module, [np.array(n, np.int32), x, y])[0].tolist() for n in (2, 1, 0)]
    assert answers == [[8, 10], [13, 23], [-10, -20]]


def test_loops_calls_and_variables_run():
    module = parse("""
    def @more(%i, %x) { %i < 3 }
    def @step(%i, %x) { (%i + 1, @double(%x)) }
    def @double(%x) { %x + %x }
    def @main(%x: f32[2]) {
      %v = var_handle(shared_name="v")
      assign_variable(%v, %x)
      %before: f32[2] = read_variable(%v)
      assign_variable(%v, while(0, %x, cond_subgraph=@more, body_subgraph=@step).1)
      return read_variable(%v, type=f32[2]) - %before
    }""")
    assert [graph.name for graph in module.graphs] == ["main", "more", "step", "double"]
    assert run(module, [np.float32([1, 2])])[0].tolist() == [7, 14]


def test_a_record_among_the_options_becomes_a_flexbuffer():
    call = 'custom(%x, custom_code="Mine", custom_options={k=2, mode="fast"}, type=f32[2])'
    assert flexbuffers.Loads(result(call).op.custom_options) == {"k": 2, "mode": "fast"}


def test_a_module_is_extended_and_constants_are_given():
    module = parse("def @scale(%x: f32[2]) { %x * meta[0] }", constants=[np.float32([2, 3])])
    bias = np.float32([10, 20])
    source = "def @main(%x: f32[2]) { @scale(%x) + meta[bias] }"
    assert parse(source, module=module, constants={"bias": bias}) is module
    bias[:] = 0
    assert run(module, [np.float32([1, 1])])[0].tolist() == [12, 23]


def test_a_failed_extension_leaves_the_module_alone():
    module = function("%x")
    before = to_text(module)
    for source in ('#[format = "tflite"] def @f() { 1 } def @g() { %no }', "def @main() { 1 }"):
        with pytest.raises(CircleOptError):
            parse(source, module=module)
    assert to_text(module) == before


def test_an_edit_outweighs_what_was_stored():
    module = function("%a = add(%x, %y, fused_activation_function=RELU) #[options={}]\n%a")
    assert run(module, [np.full((2, 3), -1, np.float32)] * 3)[0].max() == 0


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: f"\n\n// mine\n{text}".encode("utf-8-sig"),
        lambda text: f"/* é */{text}".replace("  ", "\t").rstrip().encode(),
        lambda text: text.partition("\n")[2].encode(),
    ],
)
def test_files_as_people_save_them(saved):
    text = to_text(circleopt.load(TINY))
    assert to_text(circleopt.load(saved(text))) == text


def test_other_files_are_not_text():
    for content in (b"", b"define x", b"\x08\x07\x12", b"\x1c\0\0\0TFL3", b'{"a": 1}'):
        assert not recognizes(memoryview(content))


def test_nothing_recurses_over_statements_operands_or_functions():
    count = 1500
    chain = "".join(f"%v{i + 1} = relu(%v{i})\n" for i in range(count))
    module = function(f"%v0 = {'-' * count}%x{' + %y' * count}\n{chain}%v{count}")
    assert op_counts(module) == {"Neg": count, "Add": count, "Relu": count}
    assert_structural_equal(parse(to_text(module)), module)
    calls = "".join(f"def @f{i}(%x: f32) {{ @f{i + 1}(%x) }}\n" for i in range(count))
    assert len(parse(f"{calls}def @f{count}(%x: f32) {{ %x }}").graphs) == count + 1


def test_list_takes_the_dtype_of_a_suffix():
    text = "def @main() { %a = 1i64; ([[1i64, 2], [3, -4i64]], pack([%a, %a])) }"
    matrix, packed = (output.x for output in circleopt.parse(text).main.outputs)
    assert (str(matrix.type), matrix.array.tolist()) == ("i64[2, 2]", [[1, 2], [3, -4]])
    assert len(packed.xs) == 2
