"""The types of a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import GraphProto, ValueInfoProto

from circleopt import nodes as op
from circleopt.builder.eager import CASTABLE, checked
from circleopt.errors import ModelError, UsageError, suggestion
from circleopt.formats.onnx.infinities import is_masked, restored
from circleopt.formats.onnx.order import quoted
from circleopt.formats.onnx.refusals import Failure, StandIn
from circleopt.formats.onnx.table import Value
from circleopt.formats.onnx.tensors import OTHER_TYPE, axis_name, dtype_of, type_name
from circleopt.formats.onnx.unknown_sizes import is_made_up
from circleopt.types import Dim, DType, Expr, Type, dim


def inputs_of(
    graph: GraphProto,
    dims: Mapping[str, int],
    input_shapes: Mapping[str, Sequence[int | str | None]],
    failures: list[Failure],
) -> dict[str, op.Input]:
    """An input that has an initializer is a constant, as old exporters mean it."""
    stored = {tensor.name for tensor in graph.initializer}
    names: dict[str, str] = {}
    types: dict[str, Type] = {}
    for value in graph.input:
        if value.name in types or not value.name or not isinstance(value.name, str):
            raise ModelError(f"the input name {quoted(value.name)} is empty, garbled or repeated")
        if value.name not in stored:
            try:
                types[value.name] = _declared(value, names)
            except ModelError as error:
                reason = ModelError(f"input {quoted(value.name)}: {error}")
                failures.append(Failure("", reason, value.name))
                types[value.name] = Type(DType.FLOAT32)
    sizes: dict[str, Dim] = {}
    for name, shape in input_shapes.items():
        if name not in types:
            raise UsageError(f"the model has no input {name!r}{suggestion(name, types)}")
        before, after = types[name], types[name].with_shape(shape)
        if before.rank not in (None, after.rank):
            raise UsageError(f"input {name!r} is {before}, and cannot become {after}")
        pairs = zip(before.shape or (), after.shape or (), strict=False)
        sizes.update((str(old), new) for old, new in pairs if isinstance(old, Expr))
        types[name] = after
    for name, type in types.items():  # an axis that one input fixes is fixed in the others too
        if name not in input_shapes:
            types[name] = _substituted(type, sizes)
    axes = [n for type in types.values() for size in type.shape or () for n in dim.symbols(size)]
    frozen = {names.get(name, name): size for name, size in dims.items()}
    if unknown := [name for name in frozen if name not in axes and name not in sizes]:
        raise UsageError(f"the model has no axis {unknown[0]!r}{suggestion(unknown[0], axes)}")
    refused = {failure.name for failure in failures}
    return {
        name: (StandIn if name in refused else op.Input)(
            name=name, type=checked(_substituted(type, frozen))
        )
        for name, type in types.items()
    }


def _substituted(type: Type, sizes: Mapping[str, Dim]) -> Type:
    return type.with_shape(type.shape and [dim.substitute(size, sizes) for size in type.shape])


def _declared(value: ValueInfoProto, names: dict[str, str]) -> Type:
    if not value.type.HasField("tensor_type"):
        raise ModelError("only tensors can be inputs; give each element as an input of its own")
    tensor = value.type.tensor_type
    if (dtype := dtype_of(tensor.elem_type)) not in CASTABLE | {DType.UINT64}:
        raise ModelError(
            f"the element type {type_name(tensor.elem_type)} is not supported; {OTHER_TYPE}"
        )
    shape: list[Dim] = []
    for size in tensor.shape.dim:
        if name := axis_name(text := str(size.dim_param)):
            while text not in names and name in names.values():
                name += "_"
            shape.append(dim.symbol(names.setdefault(text, name)))
        else:
            shape.append(
                size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else None
            )
    return checked(Type(dtype, shape if tensor.HasField("shape") else None))


def output_of(declared: ValueInfoProto, x: Value, frozen: bool) -> op.Output:
    """Exporters declare stale sizes, so a declared one only stands in for one that is not known.

    Once inputs are `frozen`, declared sizes and names may be of axes that are gone.
    """
    place = f"output {quoted(declared.name)}"
    if not isinstance(declared.name, str):
        raise ModelError(f"the name of {place} is garbled")
    if not isinstance(x, op.Node) or declared.type.WhichOneof("value") not in (None, "tensor_type"):
        raise ModelError(f"{place}: only tensors can be outputs; return each element on its own")
    tensor = declared.type.tensor_type
    shape = x.type.shape and tuple(None if is_made_up(size) else size for size in x.type.shape)
    if x.type.dtype not in CASTABLE | {DType.UINT64}:
        raise ModelError(
            f"{place}: the element type {x.type.dtype.name.lower()} is not supported; {OTHER_TYPE}"
        )
    if tensor.elem_type and dtype_of(tensor.elem_type) is not x.type.dtype:
        raise ModelError(f"{place} is declared as {type_name(tensor.elem_type)}, but is {x.type}")
    if tensor.HasField("shape") and x.type.rank in (None, len(tensor.shape.dim)) and not frozen:
        sizes = list(shape or [None] * len(tensor.shape.dim))
        for axis, size in enumerate(tensor.shape.dim):
            if not isinstance(sizes[axis], int) and str(size.dim_param).isidentifier():
                sizes[axis] = dim.symbol(size.dim_param)
        shape = tuple(sizes)
    return op.Output(
        restored(x) if is_masked(x) else x, name=declared.name, type=x.type.with_shape(shape)
    )
