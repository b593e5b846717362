"""onert, Samsung ONE's runtime, with its CPU backend.

It checks little, so many limits here guard against wrong answers, not against a refusal.
`python -m tools.target_probes onert` holds this file against the installed package.
"""

from __future__ import annotations

from circleopt import nodes as op
from circleopt.nodes import Node
from circleopt.targets import constraints as c
from circleopt.targets.constraints import Reasons, at_most, sizes, within
from circleopt.targets.cost import PriceList
from circleopt.targets.onert_cost import work
from circleopt.targets.target import Operators, Target
from circleopt.types import DType

_STORED = c.dtype_list("f32 i8 u8 i16 i32 i64 u32 bool ggml_q4_0 ggml_q8_0")
_SIZE_OPERANDS = ("begin", "end", "limit", "multiples", "shape", "size")
# It infers no shape for these: they refuse another size, or answer wrongly.
_UNRESIZABLE = (op.AddN, op.DepthToSpace, op.LogSoftmax, op.RmsNorm, op.RoPE, op.SpaceToDepth)
_CUSTOM = (
    "AddV2", "All", "BatchMatMulV2", "BroadcastTo", "FusedBatchNormV3", "StatelessRandomUniform",
    "TFLite_Detection_PostProcess",
)  # fmt: skip

# The operators that have a kernel, by the element types that it takes as data.
_KERNELS = {
    "f32": (
        op.Abs, op.BatchMatMul, op.Cos, op.Div, op.DynamicUpdateSlice, op.Elu, op.Exp, op.Floor,
        op.Gelu, op.LeakyRelu, op.Log, op.Pow, op.Relu, op.Relu6, op.ReverseV2, op.RmsNorm,
        op.RoPE, op.Round, op.Rsqrt, op.Sin, op.Sqrt, op.Square, op.SquaredDifference, op.Tile,
        op.UnidirectionalSequenceLstm,
    ),
    "f32 u8": (
        op.FullyConnected, op.L2Normalization, op.Logistic, op.LogSoftmax, op.Maximum,
        op.MaxPool2D, op.Mean, op.Slice, op.SpaceToBatchNd, op.BatchToSpaceNd, op.SpaceToDepth,
        op.Tanh,
    ),
    "f32 u8 i8": (
        op.AveragePool2D, op.Conv2D, op.DepthwiseConv2D, op.Pad, op.PadV2, op.ResizeBilinear,
        op.Softmax,
    ),
    "f32 i32": (
        op.AddN, op.BroadcastTo, op.FloorDiv, op.Pack, op.ReduceMax, op.ReduceProd, op.Sum,
        op.TopKV2, op.Unpack, op.ZerosLike,
    ),
    "f32 i64": (op.FloorMod,),
    "f32 i32 i64": (op.Fill, op.Neg),
    "f32 i16 i32 i64": (op.StridedSlice,),
    "f32 u8 i32": (op.Minimum, op.Transpose),
    "f32 u8 i32 i64": (op.Split,),
    "f32 u8 i32 i64 bool": (op.Cast, op.Comparison),
    "f32 u8 i8 i32 i64": (op.Add, op.DepthToSpace, op.Sub),
    "f32 u8 i8 i32 i64 bool": (op.Mul,),
    "f32 u8 i8 i16 i32 i64": (op.Concatenation,),
    "i32": (op.Range,),
    "bool": (op.LogicalAnd, op.LogicalNot, op.LogicalOr, op.ReduceAll, op.ReduceAny),
}  # fmt: skip


def _loadable(n: Node) -> str | None:
    return c.wrong_dtypes(c.tensors(n), _STORED)


@c.sometimes
def _spares_outputs(n: Node) -> str | None:
    """Where onert allocates the outputs, as it does from Python, it plans them as any tensor."""
    for x in n.operands:
        if x and not isinstance(x, op.Leaf) and c.is_output(x) and not _is_read_last(x):
            return "it reads an output of the model, whose memory onert then reuses"
    return None


def _is_read_last(x: Node) -> bool:
    """Whether the last operator reads `x`, in whatever order they run."""
    results = {port.x for port in x.graph.outputs} if x.graph else set()
    ends = [y for y in results if not any(user.code for user in y.users)]
    return len(ends) == 1 and x in ends[0].operands


@c.sometimes
def _sized_ahead(n: Node) -> str | None:
    """Where onert allocates the outputs, it needs their sizes before the run."""
    settings = (getattr(n, name) for name in n.operand_names if name in _SIZE_OPERANDS)
    computed = any(x and not c.is_constant(x) for x in settings)
    if computed and c.is_dynamic(n) and (not n.graph or any(map(c.is_dynamic, n.graph.outputs))):
        return "its size is computed at run time, so onert cannot allocate a dynamic output"
    return None


def _four_axes(n: Node) -> str | None:
    """These kernels loop over the last four axes, and leave the rest of the result unwritten."""
    shape = sizes(n)
    return at_most("rank", len(shape), 4) if set(shape[:-4]) - {1} else None


def _broadcasts(n: Node) -> bool:
    return any(x is not None and sizes(x) != sizes(n) for x in n.operands)


def _four_axes_to_broadcast(n: Node) -> str | None:
    return _four_axes(n) if _broadcasts(n) else None


def _rank_4_to_broadcast(n: op.FloorMod) -> str | None:
    return at_most("rank", len(sizes(n)), 4) if _broadcasts(n) else None


def _reduction(n: op.Reduce) -> Reasons:
    """The check is of sizes, not of axes."""
    before, after = sizes(n.x), sizes(n)
    yield c.some_axis(n)
    if len(before) == 4 and len(after) in (2, 3):
        batch, height, width, depth = before
        allowed = [(batch, depth), (batch, height, width)]
        allowed += [(batch, height, 1), (batch, width, 1)] if depth == 1 else []
        if after not in allowed:
            yield "at rank 4 it can drop only the last axis, or the middle two; it needs keep_dims"


def _dense(n: op.FullyConnected) -> Reasons:
    if n.bias is not None:
        yield within("bias's rank", len(sizes(n.bias)), [1])
    if n.weights.type.dtype is DType.INT8 and _per_axis(n.weights):
        yield "its int8 weights have a scale for each row; onert reads only the first"


def _convolution(n: op.Conv2D | op.DepthwiseConv2D) -> Reasons:
    if n.filter.type.dtype is not DType.INT8:
        return
    if n.x.type.dtype is DType.FLOAT32 and sizes(n)[-1:] != (1,) and not _per_axis(n.filter):
        yield "its int8 filter has one scale; with float inputs it needs one for each channel"
    if not c.is_constant(n.filter):
        yield "its int8 filter is computed at run time; it must be a constant"


def _per_axis(tensor: Node) -> bool:
    return bool((found := tensor.type.quantization) and found.per_axis)


def _quantize(n: op.Quantize) -> str | None:
    results = {"f32": "u8 i16", "u8": "i8", "i8": "u8"}.get(n.x.type.dtype, "")
    if n.type.dtype in c.dtype_list(results):
        return None
    return (
        f"it goes from {c.one_of([n.x.type.dtype])} to {c.one_of([n.type.dtype])}; it must go "
        "from float32 to uint8 or int16, or between int8 and uint8"
    )


def _shape_operand(n: op.Reshape) -> str | None:
    return "it has no shape operand; onert does not read new_shape" if n.shape is None else None


def _whole_condition(n: op.Select) -> str | None:
    """onert broadcasts it from the last axis, where Select means the first."""
    rows = sizes(n.condition)
    if len(rows) == 1 < len(sizes(n)) and rows != (1,):
        return "its condition has rank 1; it must have the shape of its branches"
    return None


def _computed_left(n: op.BatchMatMul) -> str | None:
    return "its first operand is a constant; only the second may be" if c.is_constant(n.x) else None


def _one_position(n: op.RoPE) -> Reasons:
    """The kernel reads only the first row of its tables."""
    yield within("rank", len(sizes(n.x)), [4])
    yield within("mode", n.mode.name, ["GPT_NEOX"])
    for table in (n.sin, n.cos):
        yield within("number of table rows", max(c.nhwc(table)[:3]), [1])


_OPERATORS: Operators = {
    **{classes: [c.dtypes(names)] for names, classes in _KERNELS.items()},
    # SPLIT_V loads, and gives zeros.
    (op.View, op.Shape, op.Rank, op.If, op.While): [],
    _UNRESIZABLE: [c.static],
    (op.ArgMax, op.ArgMin): [c.dtype_of("x", "f32 u8 i32")],
    (op.Select, op.SelectV2): [c.dtype_of("x", "f32"), _four_axes_to_broadcast],
    (op.Maximum, op.Minimum): [_four_axes],
    (op.FloorDiv, op.LogicalAnd, op.LogicalOr): [_four_axes_to_broadcast],
    (op.Conv2D, op.DepthwiseConv2D): [_convolution],
    (op.Pad, op.PadV2): [c.max_rank(4), c.constant("paddings"), c.dtype_of("paddings", "i32")],
    (op.SpaceToBatchNd, op.BatchToSpaceNd): [c.min_rank(4), c.max_rank(4)],
    (op.Mean, op.Sum, op.ReduceMax, op.ReduceProd, op.ReduceAll, op.ReduceAny): [
        *(c.max_rank(4), c.constant("axes"), _reduction)
    ],
    (op.BroadcastTo, op.Fill, op.Range, op.Reshape, op.ResizeBilinear, op.Slice, op.StridedSlice,
     op.Tile): [_sized_ahead],
    op.BatchMatMul: [c.max_rank(4), _computed_left],
    op.BroadcastTo: [c.dtype_of("shape", "i32")],
    op.Comparison: [c.max_rank(4)],
    op.Conv2D: [c.ungrouped],
    op.Custom: [c.custom(*_CUSTOM)],
    op.DepthwiseConv2D: [c.stated_multiplier],
    op.Dequantize: [c.dtype_of("x", "u8 i8 i16"), c.per_tensor],
    op.FloorMod: [_rank_4_to_broadcast],
    op.FullyConnected: [c.min_rank(2), _dense],
    op.Gather: [c.dtype_of("result", "f32 u8 i32 bool"), c.option("batch_dims", 0)],
    op.LogSoftmax: [c.min_rank(1)],
    op.OneHot: [c.dtype_of("result", "f32"), c.dtype_of("indices", "i32")],
    op.Quantize: [_quantize],
    op.Reshape: [_shape_operand, c.no_scalar],
    op.ResizeBilinear: [c.one_alignment],
    op.ReverseV2: [c.one_axis],
    op.RmsNorm: [c.min_rank(3), c.max_rank(4)],
    op.RoPE: [_one_position],
    op.Select: [_whole_condition],
    op.Slice: [c.no_scalar, c.max_rank(4)],
    op.SquaredDifference: [c.no_scalar, c.max_rank(4)],
    op.StridedSlice: [c.max_rank(5), c.all_bounds, *c.NO_IMPLIED_AXES],
    op.Tile: [c.dtype_of("multiples", "i32")],
    op.Transpose: [c.constant("perm"), c.unsigned_perm],
}  # fmt: skip
_EVERYWHERE = [c.max_rank(6), _loadable, c.clamps_only, _spares_outputs]

_COST = PriceList("onert", work)
TARGETS = [
    Target("onert", _OPERATORS, _EVERYWHERE, cost=_COST, resizes=True, unresizable=_UNRESIZABLE)
]
