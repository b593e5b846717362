"""LiteRT's GPU delegate, after its compatibility checks and its model builder."""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.analysis.constants import ints
from circleopt.nodes import Act, Node
from circleopt.targets import constraints as c
from circleopt.targets.constraints import Reasons, at_most, nhwc, sizes, within
from circleopt.targets.target import Operators, Target
from circleopt.targets.versions import required_version
from circleopt.types import DType

_UNARY = (
    op.Abs, op.Cos, op.Elu, op.Exp, op.Floor, op.Gelu, op.Log, op.Logistic, op.Neg, op.Rsqrt,
    op.Sign, op.Sin, op.Sqrt, op.Square, op.Tanh,
)  # fmt: skip
_BINARY = (
    op.Comparison, op.Div, op.FloorDiv, op.FloorMod, op.LogicalAnd, op.Maximum, op.Minimum, op.Pow,
    op.SquaredDifference, op.Sub,
)  # fmt: skip
_CLAMPS = (op.Relu, op.Relu6, op.Relu0To1, op.ReluN1To1, op.LeakyRelu)
_POOLS = (op.AveragePool2D, op.MaxPool2D)
_REDUCTIONS = (op.Mean, op.ReduceMax, op.ReduceMin, op.ReduceProd, op.Sum)
_SELECTS = (op.Select, op.SelectV2)

_NEWEST_VERSION: dict[type, int] = {
    cls: version
    for version, classes in {
        1: (op.Cumsum, op.Densify, op.Gather, op.OneHot, op.PRelu, op.Reshape, *_SELECTS),
        2: (
            *_UNARY, *_BINARY, *_CLAMPS, *_POOLS, op.Add, op.AddN, op.Concatenation, op.Padded,
            op.Quantize, op.Slice, op.Softmax, op.SpaceToDepth,
        ),
        3: (op.Dequantize, op.Mul, op.Resize, op.TransposeConv),
        4: (op.Lstm, op.StridedSlice, op.Transpose),
        6: (op.Conv2D, op.DepthwiseConv2D),
        9: (op.FullyConnected,),
    }.items()
    for cls in classes
}  # fmt: skip
_CUSTOM = ("Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D", "Resampler")
_CASTS = {"bool": "f32 f16", "f16": "bool", "f32": "bool f32 i32", "i32": "f32 i32"}


def _is_weight(x: Node) -> bool:
    """The delegate reads through the operators that only unpack a constant."""
    while isinstance(x, op.Densify) or (isinstance(x, op.Dequantize) and x.x.type.dtype == "f16"):
        x = x.x
    return c.is_constant(x)


def _version(n: Node) -> str | None:
    newest = next((_NEWEST_VERSION[cls] for cls in type(n).__mro__ if cls in _NEWEST_VERSION), 0)
    # Stating too low a version does not teach the delegate what the right one stands for.
    version = max(n.extras.get("version", 1), required_version(n))
    return at_most("operator version", version, newest) if newest else None


def _types(n: Node) -> str | None:
    """Constants may have any type."""
    allowed = "f32 f16 i8 u8"
    if isinstance(n, (op.Comparison, op.LogicalAnd, op.Cast, *_SELECTS)):
        allowed += " bool"
    if isinstance(n, op.Cast):
        allowed += " i32"
    indices = n.indices if isinstance(n, op.Gather | op.OneHot) else None
    found = [x for x in c.tensors(n) if not c.is_constant(x) and x is not indices]
    return c.wrong_dtypes(found, c.dtype_list(allowed))


def _fed(n: Node) -> str | None:
    """Operators that take their first operand as a weight are the exception."""
    inputs = c.data_inputs(n)
    either = isinstance(n, op.Binary | op.Concatenation | op.Pack | op.Select | op.SelectV2)
    if isinstance(n, op.Dequantize | op.Densify | op.OneHot) or not inputs:
        return None
    if all(map(_is_weight, inputs if either else inputs[:1])):
        return "its input is a constant; it must be computed at run time"
    return None


def _fixed_bias(n: op.Conv2D | op.DepthwiseConv2D | op.FullyConnected) -> str | None:
    computed = [x for x in n.operands if x and not _is_weight(x)]
    return at_most("number of run-time operands", len(computed), 2)


def _broadcast(n: op.Add | op.Mul) -> str | None:
    short, long = sorted((sizes(n.x), sizes(n.y)), key=len)
    if len(short) in (0, 1, len(long)):
        return None
    if len(long) == 4 and long[0] == 1 and (len(short) == 3 or short == (1, 1)):
        return None
    if len(long) == 4 and short == (long[0], long[3]):
        return None
    return f"it broadcasts rank {len(short)} against rank {len(long)}; the ranks must be equal"


def _cast(n: op.Cast) -> str | None:
    source, result = n.x.type.dtype, n.type.dtype
    if result not in c.dtype_list(_CASTS.get(source, "")):
        return (
            f"it casts {c.one_of([source])} to {c.one_of([result])}; "
            "it must be between float32 and either int32 or bool"
        )
    if source is DType.BOOL and max(len(n.x.users), len(n.users)) > 1:
        return "a cast from bool must be its operand's only reader, and have only one itself"
    return None


def _read_as_float(n: op.Comparison) -> str | None:
    readers = n.users
    if len(readers) <= 1 and all(
        isinstance(reader, (op.Cast, *_SELECTS)) and reader.type.dtype.is_float
        for reader in readers
    ):
        return None
    names = c.one_of(dict.fromkeys(reader.code or "the caller" for reader in readers), "and")
    return f"its result is read by {names}; it must go to one CAST or SELECT that gives floats"


def _select(n: op.Select | op.SelectV2) -> Reasons:
    for branch in (n.x, n.y):
        shape = sizes(branch)
        if shape not in ((), (1,), sizes(n)):
            yield f"a branch has shape {list(shape)}; it must be a scalar or {list(sizes(n))}"
        if len(shape) == 2 and not _is_weight(branch):
            yield "a branch of rank 2 is computed at run time; at that rank it must be a constant"


def _gather(n: op.Gather) -> str | None:
    return within("indices' rank", len(sizes(n.indices)), [1])


def _no_adjoints(n: op.BatchMatMul) -> Reasons:
    for flag in ("adj_x", "adj_y"):
        if getattr(n, flag):
            yield f"it sets {flag}, which the delegate does not read"


def _one_matrix(n: op.BatchMatMul) -> str | None:
    return within("constant operand's rank", len(sizes(n.y)), [2]) if _is_weight(n.y) else None


def _one_hot(n: op.OneHot) -> Reasons:
    shape = sizes(n.indices)
    yield within("axis", n.axis, [-1])
    if set(shape[len(shape) > 3 : -1]) - {1}:
        yield f"its indices have shape {list(shape)}; only the last axis may be longer than 1"


def _slope(n: op.PRelu) -> Reasons:
    image = nhwc(n.x)[1:]
    if not _is_weight(n.y):
        yield "its slope is computed at run time; it must be a constant"
    if nhwc(n.y)[1:] not in ((1, 1, image[2]), image):
        yield f"its slope has shape {list(sizes(n.y))}; it needs one value per channel or element"


def _distinct(n: op.Binary) -> str | None:
    return "it reads one tensor twice; only ADD and MUL may" if n.x is n.y else None


def _forwards(n: op.StridedSlice) -> Reasons:
    for axis, stride in enumerate(ints(n.strides) or ()):
        if stride < 0:
            yield f"its stride along axis {axis} is {stride}; it must be positive"


def _groups(n: op.Conv2D) -> str | None:
    return None if _is_weight(n.filter) else c.ungrouped(n)


def _whole_rows(n: op.FullyConnected) -> str | None:
    depth, wanted = nhwc(n.x)[3], nhwc(n.weights)[3]
    return within("input's last axis", depth, [wanted]) if _is_weight(n.weights) else None


def _two_terms(n: op.AddN) -> str | None:
    return within("number of inputs", len(n.xs), [2])


def _blocks(n: op.DepthToSpace | op.SpaceToDepth) -> str | None:
    return None if n.block_size > 1 else f"its block_size is {n.block_size}; it must be above 1"


def _reflects(n: op.MirrorPad) -> str | None:
    return within("mode", n.mode.name, ["REFLECT"])


_OPERATORS: Operators = {
    (*_UNARY, *_CLAMPS, *_POOLS, op.HardSwish, op.Quantize, op.Dequantize, op.Densify, op.Lstm): [],
    (op.Concatenation, op.Pack, op.Unpack, op.Split, op.SplitV, op.Reshape, op.Tile, op.Resize): [],
    (op.Conv2D, op.DepthwiseConv2D, op.TransposeConv, op.FullyConnected): [_fixed_bias],
    (op.Slice, op.StridedSlice, op.Padded): [c.min_rank(3)],
    (op.Add, op.Mul): [_broadcast],
    (op.DepthToSpace, op.SpaceToDepth): [_blocks],
    _BINARY: [_distinct],
    _REDUCTIONS: [c.dtype_of("axes", "i32")],
    _SELECTS: [_select],
    op.AddN: [_two_terms],
    op.BatchMatMul: [_no_adjoints, _one_matrix],
    op.Cast: [_cast],
    op.Comparison: [_read_as_float],
    op.Conv2D: [_groups],
    op.Cumsum: [c.dtype_of("x", "f32 f16")],
    op.DepthwiseConv2D: [c.stated_multiplier],
    op.FullyConnected: [c.option("weights_format", 0), _whole_rows],
    op.Gather: [_gather, c.dtype_of("indices", "i32"), c.option("batch_dims", 0)],
    op.MirrorPad: [_reflects],
    op.OneHot: [_one_hot, c.dtype_of("indices", "i32"), c.constant("on_value", "off_value")],
    op.PRelu: [_slope],
    op.ResizeBilinear: [c.one_alignment],
    op.Softmax: [c.option("beta", 1)],
    op.StridedSlice: [_forwards, c.option("shrink_axis_mask", 0), *c.NO_IMPLIED_AXES],
    op.Transpose: [c.min_rank(2)],
    op.Custom: [c.custom(*_CUSTOM)],
}  # fmt: skip
_EVERYWHERE = [
    *(c.max_rank(4), _types, _version, _fed, c.constant(*op.SETTING_OPERANDS)),
    c.activations(Act.RELU, Act.RELU6, Act.RELU_N1_TO_1, Act.TANH),
]

TARGETS = [Target("litert-gpu", _OPERATORS, _EVERYWHERE)]
