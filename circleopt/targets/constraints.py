"""Constraints that several devices have, each with limits of its own."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from functools import cache
from typing import Any, TypeAlias

from circleopt import nodes as op
from circleopt.analysis.constants import ints
from circleopt.analysis.windows import group_count
from circleopt.nodes import Act, Node
from circleopt.targets.target import Constraint
from circleopt.types import DType, dim

Reasons: TypeAlias = Iterator[str | None]

_NO_DATA = ("indices", "parameters", "resource", "start", "state")
_PARAMETERS = {*op.SETTING_OPERANDS, *op.WEIGHT_OPERANDS, *_NO_DATA}


def sometimes(constraint: Constraint) -> Constraint:
    """Mark a constraint that many models break and get away with."""
    vars(constraint)["sometimes"] = True
    return constraint


def silent(constraint: Constraint) -> Constraint:
    """Mark a constraint that an accelerator does not know of: it takes the operator, and errs."""
    vars(constraint)["silent"] = True
    return constraint


def data_inputs(n: Node) -> list[Node]:
    found: list[Node | None] = []
    for name in n.operand_names:
        if name not in _PARAMETERS:
            operand = getattr(n, name)
            found += operand if isinstance(operand, tuple) else [operand]
    return [operand for operand in found if operand is not None]


def feature_maps(n: Node) -> list[Node]:
    return [*data_inputs(n), *n.results]


def tensors(n: Node) -> list[Node]:
    return [tensor for tensor in (*n.operands, *n.results) if tensor is not None]


def highest_rank(n: Node) -> int:
    return max([len(x.type.shape or ()) for x in (*n.operands, *n.results) if x], default=0)


def sizes(tensor: Node) -> tuple[int, ...]:
    """The shape, with each dynamic axis at 1, which is how files store one."""
    return tensor.type.declared_sizes()


def nhwc(tensor: Node) -> tuple[int, ...]:
    """The last four sizes, counting a missing axis as 1."""
    return (1, 1, 1, 1, *sizes(tensor))[-4:]


def scale(tensor: Node) -> float | None:
    quantization = tensor.type.quantization
    return quantization.scales[0] if quantization and quantization.scales else None


def is_constant(tensor: Node) -> bool:
    return isinstance(tensor, op.Const | op.Encoded)


def is_dynamic(tensor: Node) -> bool:
    return None in map(dim.declared, tensor.type.shape or ())


def is_output(tensor: Node) -> bool:
    return any(type(reader) is op.Output for reader, _ in tensor.uses)


def one_of(choices: Iterable[object], word: str = "or") -> str:
    *most, last = [c.name.lower() if isinstance(c, DType) else str(c) for c in choices]
    return f"{', '.join(most)} {word} {last}" if most else last


def within(what: str, value: object, allowed: Collection[object]) -> str | None:
    if value in allowed:
        return None
    return f"its {what} is {one_of([value])}; it must be {one_of(allowed)}"


def at_most(what: str, value: int, limit: int) -> str | None:
    return None if value <= limit else f"its {what} is {value}; the limit is {limit}"


def dtype_list(names: str) -> list[DType]:
    return [DType(name) for name in names.split()]


def wrong_dtypes(found: Iterable[Node], allowed: Collection[DType]) -> str | None:
    wrong = dict.fromkeys(t.type.dtype for t in found if t.type.dtype not in allowed)
    if not wrong:
        return None
    return f"it has {one_of(wrong, 'and')} tensors; they must be {one_of(allowed)}"


# These are cached so that one limit is one constraint, whichever operators share it.


@cache
def dtypes(names: str) -> Constraint:
    allowed = dtype_list(names)
    return lambda n: wrong_dtypes(feature_maps(n), allowed)


@cache
def dtype_of(operand: str, names: str) -> Constraint:
    """`operand` may be "result"."""
    allowed = dtype_list(names)
    what = {"x": "input", "y": "second input", "weights": "weight"}.get(operand, operand)

    def constraint(n: Node) -> str | None:
        tensor = n if operand == "result" else getattr(n, operand)
        return within(f"{what} type", tensor.type.dtype, allowed) if tensor else None

    return constraint


@cache
def max_rank(limit: int) -> Constraint:
    return lambda n: at_most("rank", highest_rank(n), limit)


@cache
def min_rank(limit: int) -> Constraint:
    def constraint(n: Any) -> str | None:
        rank = len(sizes(n.x))
        return None if rank >= limit else f"its input rank is {rank}; it must be at least {limit}"

    return constraint


@cache
def constant(*operands: str) -> Constraint:
    """Those of these operands that a node has must be constants."""

    def constraint(n: Node) -> Iterator[str]:
        for name in operands:
            if isinstance(tensor := getattr(n, name, None), Node) and not is_constant(tensor):
                yield f"its {name} operand is computed at run time; it must be a constant"

    return constraint


@cache
def option(name: str, *allowed: object) -> Constraint:
    return lambda n: within(name, getattr(n, name), allowed)


@cache
def activations(*allowed: Act) -> Constraint:
    names = ["NONE", *(each.name for each in allowed)]
    return lambda n: within(
        "fused activation", getattr(n, "fused_activation_function", Act.NONE).name, names
    )


clamps_only = activations(Act.RELU, Act.RELU6, Act.RELU_N1_TO_1)
NO_IMPLIED_AXES = (option("ellipsis_mask", 0), option("new_axis_mask", 0))


def static(n: Node) -> str | None:
    return "its result has a dynamic axis; it must be static" if is_dynamic(n) else None


def static_past_batch(n: Node) -> str | None:
    for tensor in feature_maps(n):
        if tensor.type.shape is None and tensor.type.dtype is not DType.RESOURCE:
            return "a tensor's rank is unknown; shapes must be fixed"
        for axis, size in enumerate((tensor.type.shape or ())[1:], 1):
            if dim.declared(size) is None:
                return f"axis {axis} is dynamic; only axis 0 may be (see --input-shape)"
    return None


def quantized(n: Node) -> str | None:
    weights = getattr(n, "filter", None) or getattr(n, "weights", None)
    for tensor in (*feature_maps(n), *([weights] if weights else ())):
        if (found := scale(tensor)) is not None and not found > 0:
            return f"a quantization scale is {found:g}; it must be above 0"
        # Other types are turned down for their type, or need no scale.
        if found is None and tensor.type.dtype in ("i8", "u8", "i16"):
            return f"it has {one_of([tensor.type.dtype])} tensors without a quantization scale"
    return None


def per_tensor(n: Node) -> str | None:
    for tensor in feature_maps(n):
        if (found := tensor.type.quantization) and found.per_axis:
            return f"a tensor has {len(found.scales)} scales; only weights may have more than one"
    return None


def same_quantization(n: Node) -> str | None:
    expected = n.results[0].type.quantization
    for tensor in data_inputs(n):
        if (found := tensor.type.quantization) != expected:
            return f"its input is quantized as {found}, its result as {expected}; they must match"
    return None


def plain_weights(n: Node) -> str | None:
    for tensor in tensors(n):
        quantization = tensor.type.quantization
        if "sparsity" in tensor.extras or (quantization and quantization.details):
            return "it reads a sparse or blockwise tensor; only dense ones are supported"
    return None


def ungrouped(n: op.Conv2D) -> str | None:
    return within("number of groups", group_count(n) or 1, [1])


def channel_multiplier(n: op.DepthwiseConv2D) -> int:
    return nhwc(n.filter)[3] // max(1, nhwc(n.x)[3])


def stated_multiplier(n: op.DepthwiseConv2D) -> str | None:
    """LiteRT's own kernel goes by the shapes, so files with a wrong one exist."""
    return within("depth_multiplier", n.depth_multiplier, [channel_multiplier(n)])


def one_alignment(n: op.ResizeBilinear | op.ResizeNearestNeighbor) -> str | None:
    if n.align_corners and n.half_pixel_centers:
        return "it sets both align_corners and half_pixel_centers; only one may be set"
    return None


def unsigned_perm(n: op.Transpose) -> str | None:
    perm = list(ints(n.perm) or ())
    return f"its perm is {perm}; no axis may be negative" if min(perm, default=0) < 0 else None


def no_scalar(n: Node) -> str | None:
    return "its result has rank 0; it must be at least 1" if n.type.rank == 0 else None


def one_axis(n: op.ReverseV2) -> str | None:
    return within("number of axes", nhwc(n.axis)[3], [1])


def some_axis(n: op.Reduce) -> str | None:
    return "it reduces no axis" if ints(n.axes) == () else None


def all_bounds(n: op.StridedSlice) -> str | None:
    return within("number of bounds", nhwc(n.begin)[3], [len(sizes(n.x))])


def whole_rows(n: op.FullyConnected) -> str | None:
    return within("input's last axis", nhwc(n.x)[3], [nhwc(n.weights)[3]])


def custom(*known: str) -> Constraint:
    def constraint(n: op.Custom) -> str | None:
        return None if n.custom_code in known else f"the target has no custom {n.custom_code!r}"

    return constraint


def pair(n: Any, pattern: str) -> tuple[int, int]:
    """Two options by height and width, as in pair(n, "stride_{}")."""
    return getattr(n, pattern.format("h"), 1), getattr(n, pattern.format("w"), 1)


def by(extent: Iterable[object]) -> str:
    return "x".join(map(str, extent))
