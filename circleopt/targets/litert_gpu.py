"""LiteRT's GPU accelerator (ML Drift): what it takes, and of that what it gets right.

It holds every tensor as batch, height, width and channels, and most of its faults come from where
it puts the axes of a lower rank. `python -m tools.target_probes litert-gpu` holds this file against
the accelerator.
"""

from __future__ import annotations

from collections.abc import Mapping

from circleopt import nodes as op
from circleopt.analysis.axes import named_axes
from circleopt.analysis.constants import ints
from circleopt.nodes import Act, Node
from circleopt.targets import constraints as c
from circleopt.targets import litert_gpu_fusions as fusions
from circleopt.targets.constraints import Reasons, at_most, nhwc, sizes, within
from circleopt.targets.litert_gpu_fusions import SPLITS, is_weight
from circleopt.targets.target import Constraint, Operators, Target
from circleopt.targets.versions import required_version
from circleopt.types import DType

_AXES = {0: "", 1: "B", 2: "BC", 3: "BWC", 4: "BHWC"}
_FLOAT_CONSTANT_AXES = {0: "", 1: "C", 2: "WC", 3: "HWC", 4: "BHWC"}
_LANES = 4  # channels are stored in fours, with zeros to fill the last

_POOLS = (op.AveragePool2D, op.MaxPool2D)
_CLAMPS = (op.Relu, op.Relu6, op.ReluN1To1, op.LeakyRelu)
_SELECTS = (op.Select, op.SelectV2)
_REPEATING = (op.Add, op.AddN, op.Concatenation, op.Foreign, op.Mul)
_LOGIC = (op.LogicalAnd, op.LogicalNot, op.LogicalOr, op.ReduceAll, op.ReduceAny)

# The operators, by the element types that they take. Quantized ones are computed in floats.
_KERNELS = {
    "f32 f16 i8 u8": (
        *_CLAMPS, *_POOLS, *SPLITS, op.AddN, op.BatchMatMul, op.Ceil, op.Conv2D, op.Cumsum,
        op.DepthToSpace, op.DepthwiseConv2D, op.Elu, op.Exp, op.Floor,
        op.FullyConnected, op.Gelu, op.HardSwish, op.Log, op.Logistic, op.Lstm, op.Mean, op.Padded,
        op.Pow, op.PRelu, op.Quantize, op.Resize, op.Round, op.Rsqrt, op.Softmax, op.SpaceToDepth,
        op.Sqrt, op.Square, op.SquaredDifference, op.Tanh, op.TransposeConv,
    ),
    "f32 f16 i8 u8 i32": (
        op.Abs, op.Add, op.ArgMax, op.Atan2, op.Cos, op.Div, op.FloorMod, op.Maximum, op.Minimum,
        op.Mul, op.Neg, op.ReduceMax, op.ReduceMin, op.ReduceProd, op.Sign, op.Sin, op.Sub, op.Sum,
        op.Tile,
    ),
    "f32 f16 i8 u8 i32 bool": (
        *_SELECTS, op.Cast, op.Comparison, op.Concatenation, op.DynamicUpdateSlice, op.Gather,
        op.Pack, op.Reshape, op.ReverseV2, op.Slice, op.StridedSlice, op.Transpose,
    ),
    "f32 f16 i32": (op.FloorDiv,),
    "f32 f16": (op.EmbeddingLookup, op.OneHot),
    "bool": _LOGIC,
}  # fmt: skip
_NEWEST_VERSION: dict[type, int] = {
    cls: version
    for version, classes in {
        1: (op.Cumsum, op.OneHot, op.PRelu, op.Reshape, *_SELECTS),
        2: (op.Elementwise, op.SpaceToDepth, op.StridedSlice, *_POOLS),
        3: (op.Dequantize, op.FloorDiv, op.Gelu, op.Resize, op.TransposeConv),
        4: (op.Lstm, op.Maximum, op.Minimum, op.Softmax),
        5: (op.Abs, op.Padded),
        6: (op.Add, op.Concatenation, op.Conv2D, op.DepthwiseConv2D),
        8: (op.Mul, op.Slice),
        9: (op.Cast, op.Transpose),
        14: (op.FullyConnected,),
    }.items()
    for cls in classes
}
_CUSTOM = ("Convolution2DTransposeBias", "MaxPoolingWithArgmax2D", "MaxUnpooling2D", "Resampler")
_COMPOSITES = ("odml.group_norm", "odml.rms_norm", "odml.scaled_dot_product_attention")


def _version(n: Node) -> str | None:
    newest = next((_NEWEST_VERSION[cls] for cls in type(n).__mro__ if cls in _NEWEST_VERSION), 0)
    if not newest:
        return None
    # Stating too low a version does not teach the accelerator what the right one stands for.
    return at_most("operator version", max(n.extras.get("version", 1), required_version(n)), newest)


def _fed(n: Node) -> str | None:
    if isinstance(n, op.Dequantize | op.OneHot | op.Foreign):
        return None
    either = op.Binary | op.Concatenation | op.Pack | op.Select | op.SelectV2
    lookup = isinstance(n, op.Gather | op.EmbeddingLookup)
    inputs = [x for x in n.operands if x] if lookup else c.data_inputs(n)
    if inputs and all(map(is_weight, inputs if lookup or isinstance(n, either) else inputs[:1])):
        return "its input is a constant; it must be computed at run time"
    return None


def _weights(*operands: str) -> Constraint:
    def constraint(n: Node) -> Reasons:
        for name in operands:
            if (x := getattr(n, name)) is not None and not is_weight(x):
                yield f"its {name} operand is computed at run time; it must be a constant"

    return constraint


def _unpacked_constant(n: op.Dequantize) -> str | None:
    """It becomes a tensor that is laid out as a constant, and read as a computed one."""
    if not c.is_constant(n.x):
        return c.wrong_dtypes([n.x], c.dtype_list("i8 u8")) or c.per_tensor(n) or c.quantized(n)
    shape = sizes(n)
    if n.x.type.dtype is DType.FLOAT16 or len(shape) == 4 or (shape[1:] and shape[0] == 1):
        return None
    return f"it unpacks a constant of shape {list(shape)}; that needs rank 4, or a first axis of 1"


# Elementwise operators


def _misplaced(x: Node, n: Node, axes: Mapping[int, str] = _AXES) -> bool:
    """Whether some axis of `x` lands elsewhere than that axis of the result does."""
    shape, rank = sizes(x), len(sizes(n))
    if max(rank, len(shape)) > 4:
        return False
    places = zip(shape[::-1], axes[len(shape)][::-1], _AXES[rank][::-1], strict=False)
    return any(size != 1 and its != wanted for size, its, wanted in places)


@c.silent
def _broadcast(n: op.Binary) -> str | None:
    """Only two computed operands are reshaped to one rank first."""
    if not (is_weight(n.x) or is_weight(n.y)):
        if (n.x.type.rank == 0) != (n.y.type.rank == 0):
            return "it broadcasts a computed tensor of rank 0; that needs a rank of 1 or more"
        return None
    if len(sizes(n)) > 4:
        return None  # the rank is fault enough
    fixed, computed = (n.x, n.y) if is_weight(n.x) else (n.y, n.x)
    if fixed.type.dtype is DType.BOOL and set(sizes(fixed)) <= {1}:
        return "its constant is a single bool; it needs two or more"
    real = fixed.type.dtype.is_float or fixed.type.quantization
    if (
        _misplaced(fixed, n, _FLOAT_CONSTANT_AXES if real else _AXES)
        or _misplaced(computed, n)
        or (real and sizes(n)[:1] != (sizes(computed)[:1] or (1,)) and sizes(n))
    ):
        return (
            f"a constant of shape {list(sizes(fixed))} meets a tensor of {list(sizes(computed))}; "
            "their axes line up only at rank 4, with the batch from the tensor"
        )
    return None


def _distinct(n: Node) -> str | None:
    computed = [x for x in n.operands if x and not is_weight(x)]
    if len(set(computed)) < len(computed) and not isinstance(n, _REPEATING):
        return "it reads one tensor twice; only ADD, MUL and CONCATENATION may"
    return None


@c.silent
def _clamped_integers(n: op.Add | op.Sub | op.Mul | op.Div) -> str | None:
    integers = n.type.dtype is DType.INT32
    return c.activations()(n) if integers else None  # type: ignore[return-value]


@c.silent
def _power(n: op.Pow) -> str | None:
    """It computes exp(y * log(x)) but for squares and cubes, so a negative base gives NaN."""
    match n.y:
        case op.Const(uniform=2 | 3) if n.y.array.size == 1:
            return None
        case op.Const() if (n.y.array % 1 == 0).any():
            return "its exponent is a whole number other than a single 2 or 3"
    return None


@c.silent
def _leak(n: op.LeakyRelu) -> str | None:
    return None if 0 <= n.alpha <= 1 else f"its alpha is {n.alpha:g}; it must be from 0 to 1"


def _slope(n: op.PRelu) -> str | None:
    shape, slope = sizes(n.x), sizes(n.y)
    image = (1, 1, 1) if len(shape) < 2 else (1, 1, *shape[1:])[-3:]
    per_channel = slope and nhwc(n.y) == (1, 1, 1, image[2])
    per_element = len(slope) > 2 and nhwc(n.y) == (1, *image) and nhwc(n.x)[0] == shape[0] == 1
    if per_channel or per_element:
        return None
    return f"its slope has shape {list(slope)}; it needs one value for each channel or element"


@c.silent
def _cast(n: op.Cast) -> str | None:
    if n.x.type.quantization or n.type.quantization:
        return "it casts a quantized tensor, which the accelerator holds as real numbers"
    signed = n.x.type.dtype in (DType.INT8, DType.INT32)
    return "it casts signed integers to uint8" if signed and n.type.dtype is DType.UINT8 else None


@c.silent
def _select(n: op.Select | op.SelectV2) -> Reasons:
    for branch in (n.x, n.y):
        if (shape := sizes(branch)) not in ((), (1,), sizes(n)):
            yield f"a branch has shape {list(shape)}; it must be a scalar or {list(sizes(n))}"
    if isinstance(n, op.SelectV2) and _misplaced(n.condition, n):
        yield f"its condition has shape {list(sizes(n.condition))}; it needs the result's rank"


@c.silent
def _two_terms(n: op.AddN) -> Reasons:
    yield within("number of inputs", len(n.xs), [2])
    if any(is_weight(x) and _misplaced(x, n, _FLOAT_CONSTANT_AXES) for x in n.xs):
        yield "a term is a constant, whose axes line up only at rank 4"


# Products and windows


@c.silent
def _rows(n: op.FullyConnected) -> Reasons:
    yield c.min_rank(2)(n)  # type: ignore[misc]
    yield c.whole_rows(n)


@c.silent
def _dense_bias(n: op.FullyConnected) -> str | None:
    if n.bias is None or (is_weight(n.bias) and is_weight(n.weights)):
        return None
    return "it has a bias; that and the weights must then be constants"


def _batches(n: op.BatchMatMul) -> str | None:
    left, right = nhwc(n.x)[:2], nhwc(n.y)[:2]
    if left == right or (is_weight(n.y) and n.y.type.rank == 2):
        return None
    return f"it broadcasts batches of {c.by(left)} and {c.by(right)}; they must be equal"


def _groups(n: op.Conv2D) -> str | None:
    return None if is_weight(n.filter) else c.ungrouped(n)


@c.silent
def _one_tap(n: op.DepthwiseConv2D) -> str | None:
    if nhwc(n.filter)[1:3] == (1, 1):
        return within("depth_multiplier, with a 1x1 filter,", c.channel_multiplier(n), [1])
    return None


@c.silent
def _same_padding(n: op.TransposeConv) -> str | None:
    """It works the padding out from the input's size, where the result's is meant."""
    spatial = nhwc(n.x)[1:3], nhwc(n)[1:3], nhwc(n.filter)[1:3], c.pair(n, "stride_{}")
    for size, result, taps, stride in zip(*spatial, strict=True):
        meant = max((size - 1) * stride + taps - result, 0) // 2
        used = max(taps - 1 - (size - 1) % stride, 0) // 2
        if n.padding is op.Padding.SAME and used != meant:
            return f"its SAME padding starts with {meant}; the accelerator would make it {used}"
    return None


# Along axes


@c.silent
def _along_channels(n: op.ArgMax | op.ReverseV2) -> str | None:
    """The zeros that fill the last four channels take part."""
    shape = sizes(n.x)
    if len(shape) < 2 or named_axes(n) != [len(shape) - 1] or not shape[-1] % _LANES:
        return None
    if isinstance(n, op.ReverseV2) and shape[-1] < _LANES:
        return None
    return f"it works along {shape[-1]} channels; they must be a multiple of {_LANES}"


@c.silent
def _past_batch(n: op.Cumsum) -> str | None:
    return "it sums along axis 0, the batch" if named_axes(n) == [0] else None


@c.silent
def _padded_batch(n: op.Padded) -> str | None:
    """At rank 3 the paddings go to the wrong axes, unless the batch is 1 and stays so."""
    before, after = sizes(n.x)[:1], sizes(n)[:1]
    if n.type.rank == 3 and after != (1,):
        return "its result has rank 3 and a batch above 1; that needs rank 4"
    return "it pads a batch of 1" if before == (1,) != after else None


def _reflects(n: op.MirrorPad) -> str | None:
    return within("mode", n.mode.name, ["REFLECT"])


def _bounds(n: op.StridedSlice) -> Reasons:
    shape = sizes(n.x)
    yield c.all_bounds(n)
    for axis, stride in enumerate(ints(n.strides) or ()):
        if stride < 0:
            yield f"its stride along axis {axis} is {stride}; it must be positive"
    for bounds, mask in ((n.begin, n.begin_mask), (n.end, n.end_mask)):
        for axis, (bound, size) in enumerate(zip(ints(bounds) or (), shape, strict=False)):
            if abs(bound) > size and not mask >> axis & 1:
                yield f"a bound along axis {axis} is {bound}; the limit is {size}"


@c.silent
def _several(n: op.Concatenation) -> str | None:
    alone = len(n.xs) == 1 and sizes(n)[:1] == (1,)
    return "it has one input; it needs two or more" if alone else None


def _computed_start(n: op.DynamicUpdateSlice) -> str | None:
    return "its start is a constant; it must be computed" if c.is_constant(n.start) else None


@c.silent
def _whole_lanes(n: op.TopKV2) -> Reasons:
    yield c.wrong_dtypes([n.x], [DType.FLOAT32, DType.FLOAT16])
    if (depth := nhwc(n.x)[3]) % _LANES:
        yield f"it works along {depth} channels; they must be a multiple of {_LANES}"


def _lookup(n: op.Gather | op.EmbeddingLookup) -> Reasons:
    yield within("indices' rank", len(sizes(n.indices)), [1])
    table = n.x if isinstance(n, op.Gather) else n.table
    if is_weight(table) and not c.is_constant(table):
        yield "its table is stored as float16; it must be a plain constant"
    if isinstance(n, op.EmbeddingLookup):
        yield within("table's rank", len(sizes(table)), [2])


@c.silent
def _one_hot(n: op.OneHot) -> Reasons:
    shape = sizes(n.indices)
    yield within("axis", n.axis, [-1, len(shape)])
    if len(shape) == 3 and shape[:2] != (1, 1):
        yield f"its indices have shape {list(shape)}; at rank 3 only the last axis may exceed 1"


def _blocks(n: op.DepthToSpace | op.SpaceToDepth) -> str | None:
    return None if n.block_size > 1 else f"its block_size is {n.block_size}; it must be above 1"


def _known_composite(n: op.StablehloComposite) -> str | None:
    return (
        None
        if n.composite_name in _COMPOSITES
        else f"the target has no composite {n.composite_name!r}"
    )


_BINARY = (
    op.Add, op.Atan2, op.Comparison, op.Div, op.FloorDiv, op.FloorMod, op.LogicalAnd, op.LogicalOr,
    op.Maximum, op.Minimum, op.Mul, op.Pow, op.SquaredDifference, op.Sub,
)  # fmt: skip
_OPERATORS: Operators = {
    **{classes: [c.dtypes(names)] for names, classes in _KERNELS.items()},
    _BINARY: [_broadcast, fusions.joins_a_split],
    _SELECTS: [_select],
    (op.Add, op.Div, op.Mul, op.Sub): [_clamped_integers],
    (op.ArgMax, op.ReverseV2): [_along_channels],
    (op.Conv2D, op.DepthwiseConv2D, op.TransposeConv): [_weights("bias")],
    (op.DepthToSpace, op.SpaceToDepth): [_blocks],
    (op.EmbeddingLookup, op.Gather): [_lookup, c.dtype_of("indices", "i32")],
    (op.Concatenation, op.Pack): [fusions.rejoins_a_split],
    (*fusions.LAYERS, *_POOLS): [fusions.padding_survives],
    (*fusions.LAYERS, *_POOLS, op.Add, op.Mul): [fusions.output_survives],
    op.AddN: [_two_terms],
    op.BatchMatMul: [_batches],
    op.Cast: [_cast],
    op.Concatenation: [_several],
    op.Conv2D: [_groups],
    op.Cumsum: [_past_batch, c.option("exclusive", False), c.option("reverse", False)],
    op.Custom: [c.custom(*_CUSTOM)],
    op.DepthwiseConv2D: [c.stated_multiplier, _one_tap],
    op.Dequantize: [_unpacked_constant],
    op.DynamicUpdateSlice: [c.min_rank(2), _computed_start],
    op.EmbeddingLookup: [c.constant("table")],
    op.FullyConnected: [_rows, _dense_bias, c.option("weights_format", 0)],
    op.Gather: [c.option("batch_dims", 0)],
    op.LeakyRelu: [_leak],
    op.MirrorPad: [_reflects],
    op.OneHot: [_one_hot, c.dtype_of("indices", "i32"), c.constant("on_value", "off_value")],
    op.Padded: [c.min_rank(3), c.dtype_of("paddings", "i32"), _padded_batch, c.constant("value")],
    op.Pow: [_power],
    op.PRelu: [_weights("y"), _slope],
    op.Reduce: [c.some_axis],
    op.Reshape: [c.no_scalar],
    op.ResizeBilinear: [c.one_alignment],
    op.ReverseV2: [c.one_axis],
    # A Slice with a dynamic axis gives a dynamic tensor, and the whole model then fails to load.
    op.Slice: [c.dtype_of("begin", "i32"), c.static],
    op.Softmax: [c.min_rank(2), c.option("beta", 1)],
    op.StablehloComposite: [_known_composite],
    op.StridedSlice: [_bounds, c.option("shrink_axis_mask", 0), *c.NO_IMPLIED_AXES],
    op.TopKV2: [c.min_rank(2), c.constant("k"), _whole_lanes],
    op.Transpose: [c.min_rank(2), c.unsigned_perm],
    op.TransposeConv: [_same_padding],
}  # fmt: skip
_EVERYWHERE = [
    *(c.max_rank(4), _version, _fed, _distinct, c.constant(*op.SETTING_OPERANDS)),
    c.activations(Act.RELU, Act.RELU6, Act.RELU_N1_TO_1, Act.TANH),
]

TARGETS = [Target("litert-gpu", _OPERATORS, _EVERYWHERE, resizes=True)]
