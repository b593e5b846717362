"""Faults of one operator that its shape rule does not check: mostly its operands' types."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from circleopt import nodes as op
from circleopt.analysis.activations import CLAMPS
from circleopt.analysis.quantization import reinterprets
from circleopt.errors import printable
from circleopt.graph import Graph
from circleopt.nodes import Act, Const, Node
from circleopt.nodes.dispatch import Table
from circleopt.types import DType, Type
from circleopt.validate.faults import Fault, fatal, odd, wrong

# An operand of such a name holds axes, sizes or positions, whatever its operator.
_INTEGER_OPERANDS = frozenset((
    "axes", "axis", "begin", "block_shape", "crops", "depth", "dilations", "end", "fft_length",
    "indices", "k", "lengths", "max_output_size", "multiples", "num_samples", "num_segments",
    "output_shape", "paddings", "perm", "segment_ids", "shape", "size", "sizes", "strides",
))  # fmt: skip
_QUANTIZED = (DType.INT8, DType.UINT8, DType.INT16)

_rule: Table[Callable[[Any], Iterator[Fault]]] = Table()


def operator_faults(node: Node) -> Iterator[Fault]:
    if not isinstance(node, op.Foreign):
        for index, operand in enumerate(node.operands):
            if isinstance(operand, op.Scratch):
                name = printable(operand.name)
                reason = f'input {index} ("{name}") has no content, and nothing writes it'
                # A blockwise tensor is a weight, and some published models have theirs removed.
                stripped = operand.type.quantization and operand.type.quantization.details
                yield odd(reason) if stripped else wrong("no source", reason)
    for name in node.operand_names:
        operand = getattr(node, name) if name in _INTEGER_OPERANDS else None
        if operand is not None and operand.type.dtype is not DType.NONE:
            unread = isinstance(node, op.Reshape) and node.new_shape is not None
            if not operand.type.dtype.is_integer and not unread:
                yield wrong("index type", f"its {name} must hold integers, not {operand.type}")
    if (table := node.extras.get("options", {}).get("table")) not in (None, node.options_table):
        yield odd(f"it has {table}, which runtimes ignore")
    if (version := node.extras.get("version", 1)) < 1:
        yield wrong("version", f"its version is {version}, and versions start at 1")
    activation = getattr(node, "fused_activation_function", Act.NONE)
    if (
        activation is not Act.NONE
        and not (activation in CLAMPS and isinstance(node, op.FusesActivation))
        and isinstance(node, (op.FusesActivation, op.Concatenation, op.L2Normalization))
    ):
        yield odd(f"runtimes ignore or reject its fused activation {Act(activation).name}")
    if rule := _rule.find(type(node)):
        yield from rule(node)


def _alike(*operands: Node | None) -> Iterator[Fault]:
    dtypes = {x.type.dtype for x in operands if x is not None} - {DType.NONE}
    if len(dtypes) > 1:
        yield fatal(f"its operands' types differ: {' and '.join(sorted(dtypes))}")


def _boolean(what: str, type: Type) -> Iterator[Fault]:
    if type.dtype not in (DType.BOOL, DType.NONE):
        yield fatal(f"its {what} is {type}, but must be bool")


def _quantized(what: str, type: Type) -> Iterator[Fault]:
    if type.dtype in _QUANTIZED and type.quantization is None:
        yield wrong("unquantized", f"its {what} is {type}, without quantization")


@_rule(op.Binary, op.AddN, op.Range, op.StablehloElementwise)
def _same_types(n: Node) -> Iterator[Fault]:
    return _alike(*n.operands)


@_rule(op.PRelu)
def _prelu(n: op.PRelu) -> Iterator[Fault]:
    if not (n.x.type.quantization and n.y.type.quantization):
        yield from _alike(n.x, n.y)


@_rule(op.LogicalAnd, op.LogicalOr, op.LogicalNot, op.ReduceAll, op.ReduceAny)
def _logical(n: op.Binary | op.Unary | op.Reduce) -> Iterator[Fault]:
    for operand in (n.x, n.y) if isinstance(n, op.Binary) else (n.x,):
        yield from _boolean("operand", operand.type)


@_rule(op.Select, op.SelectV2)
def _select(n: op.Select | op.SelectV2) -> Iterator[Fault]:
    yield from _boolean("condition", n.condition.type)
    yield from _alike(n.x, n.y)


@_rule(op.Movement)
def _movement(n: Any) -> Iterator[Fault]:
    if hasattr(n, "xs"):
        yield from _alike(*n.xs)
    elif isinstance(n, op.PadV2 | op.DynamicUpdateSlice):
        yield from _alike(n.x, n.value if isinstance(n, op.PadV2) else n.update)
    rescales = isinstance(n, op.Concatenation) and n.type.dtype is DType.UINT8
    if n.results and n.results[0].type.quantization and not rescales and reinterprets(n):
        yield odd("it copies stored values, but its result is quantized unlike its operand")


@_rule(op.Transpose)
def _transpose(n: op.Transpose) -> Iterator[Fault]:
    if n.perm.type.dtype.is_integer and n.perm.type.dtype is not DType.INT32:
        yield wrong("perm type", f"its perm is {n.perm.type}, which kernels read as i32")
        perm = n.perm.ints if isinstance(n.perm, Const) else None
        if perm and sorted(i + len(perm) * (i < 0) for i in perm) != list(range(len(perm))):
            yield fatal(f"perm {list(perm)} does not reorder {len(perm)} axes")
    yield from _movement(n)


@_rule(op.Pack)
def _pack(n: op.Pack) -> Iterator[Fault]:
    if (count := n.extras.get("options", {}).get("values_count", len(n.xs))) != len(n.xs):
        yield wrong("values_count", f"it has {len(n.xs)} inputs, but a values_count of {count}")
    yield from _movement(n)


@_rule(op.Custom)
def _custom(n: op.Custom) -> Iterator[Fault]:
    if not n.custom_code:
        yield wrong("custom code", "it has no custom code to say which operator it is")


@_rule(op.Gather)
def _gather(n: op.Gather) -> Iterator[Fault]:
    shape, indices = n.x.type.shape or (), n.indices.ints if isinstance(n.indices, Const) else None
    size = shape[n.axis] if -len(shape) <= n.axis < len(shape) else None
    if indices and isinstance(size, int) and not 0 <= min(indices) <= max(indices) < size:
        yield odd(f"its indices, {min(indices)} to {max(indices)}, leave an axis of size {size}")
    yield from _movement(n)


@_rule(op.Quantize)
def _quantize(n: op.Quantize) -> Iterator[Fault]:
    yield from _quantized("operand", n.x.type)
    yield from _quantized("result", n.type)


@_rule(op.Dequantize)
def _dequantize(n: op.Dequantize) -> Iterator[Fault]:
    return _quantized("operand", n.x.type)


@_rule(op.Conv2D, op.DepthwiseConv2D, op.TransposeConv, op.Conv3D, op.FullyConnected)
def _weighted(n: Any) -> Iterator[Fault]:
    x, bias = n.x.type, n.bias and n.bias.type
    weights = n.weights.type if isinstance(n, op.FullyConnected) else n.filter.type
    if x.dtype.is_integer and weights.dtype.is_float:
        yield fatal(f"its input is {x.dtype}, but its weights are {weights.dtype}")
    if bias and (x.dtype.is_integer, bias.dtype.is_float) == (True, True):
        yield fatal(f"its input is {x.dtype}, but its bias is {bias.dtype}")
    elif bias and x.dtype.is_float and bias.dtype.is_integer:
        yield wrong("bias type", f"its input is {x.dtype}, but its bias is {bias.dtype}")
    for what, type in (("input", x), ("filter", weights), ("result", n.type)):
        yield from _quantized(what, type)
    if not (shape := weights.shape):
        return
    axis = len(shape) - 1 if isinstance(n, op.DepthwiseConv2D | op.Conv3D) else 0
    count = bias.element_count if bias else None
    if isinstance(count, int) and isinstance(shape[axis], int) and count != shape[axis]:
        yield fatal(f"its bias has {count} values for {shape[axis]} output channels")
    if isinstance(n, op.DepthwiseConv2D) and isinstance(shape[0], int) and shape[0] != 1:
        yield fatal(f"its filter is {weights}, but must start with a size of 1")
    if weights.quantization and weights.quantization.per_axis and weights.quantization.axis != axis:
        reason = f"its filter is quantized along axis {weights.quantization.axis}, not {axis}"
        yield wrong("filter axis", reason)


@_rule(op.Pool)
def _pool(n: op.Pool) -> Iterator[Fault]:
    if min(n.filter_height, n.filter_width) < 1:
        yield fatal(f"its window, {n.filter_height} by {n.filter_width}, is empty")


@_rule(op.InstanceNorm, op.RmsNorm)
def _norm(n: op.InstanceNorm | op.RmsNorm) -> Iterator[Fault]:
    shape = n.x.type.shape or (None,)
    channels = shape[1] if isinstance(n, op.InstanceNorm) and len(shape) == 3 else shape[-1]
    for name in n.operand_names[1:]:
        count = getattr(n, name).type.element_count
        if isinstance(count, int) and isinstance(channels, int) and count not in (1, channels):
            yield fatal(f"its {name} has {count} values for {channels} channels")


def _passing(given: Sequence[Type], taken: Sequence[Type], what: str) -> Iterator[Fault]:
    """Shapes may differ, as runtimes resize what is passed to; the shape rules check the counts."""
    for index, (a, b) in enumerate(zip(given, taken, strict=False)):
        if a.dtype is not b.dtype and DType.NONE not in (a.dtype, b.dtype):
            yield fatal(f"{what} {index} is {a.dtype}, where {b.dtype} is expected")
        elif not a.fits(b):
            yield odd(f"{what} {index} is {a}, where {b} is expected")


def _calling(inputs: Sequence[Node], callee: Graph) -> Iterator[Fault]:
    return _passing([x.type for x in inputs], callee.type.inputs, f"for {callee.name!r}, input")


@_rule(op.If)
def _if(n: op.If) -> Iterator[Fault]:
    yield from _boolean("condition", n.condition.type)
    if isinstance(count := n.condition.type.element_count, int) and count != 1:
        yield fatal(f"its condition is {n.condition.type}, but must be one value")
    for branch in n.subgraphs:
        yield from _calling(n.inputs, branch)
    then, otherwise = (branch.type.outputs for branch in (n.then_subgraph, n.else_subgraph))
    yield from _passing(otherwise, [type.with_shape(None) for type in then], "the else output")


@_rule(op.While)
def _while(n: op.While) -> Iterator[Fault]:
    for callee in n.subgraphs:
        yield from _calling(n.inputs, callee)
    carried = [x.type.with_shape(None) for x in n.inputs]
    yield from _passing(n.body_subgraph.type.outputs, carried, "its body's output")
    match n.cond_subgraph.type.outputs:
        case [verdict]:
            yield from _boolean("condition", verdict)
        case verdicts:
            yield fatal(f"its condition gives {len(verdicts)} outputs, not 1")


@_rule(op.StablehloComposite)
def _composite(n: op.StablehloComposite) -> Iterator[Fault]:
    return _calling(n.inputs, n.decomposition_subgraph)


@_rule(op.CallOnce)
def _call_once(n: op.CallOnce) -> Iterator[Fault]:
    if n.init_subgraph.inputs or n.init_subgraph.outputs:
        yield fatal(f"it calls {n.init_subgraph.name!r}, which must have no inputs or outputs")
