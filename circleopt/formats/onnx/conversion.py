"""The state of one import."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from onnx import FunctionProto, ModelProto, NodeProto

from circleopt.builder.eager import F32, I32, OTHER_FLOATS, cast
from circleopt.errors import ModelError
from circleopt.formats.onnx import qlinear
from circleopt.formats.onnx.refusals import Failure, StandIn
from circleopt.formats.onnx.tensors import Store, axis_name, dtype_of
from circleopt.formats.onnx.unknown_sizes import UnknownSizes
from circleopt.nodes import Cast, Encoded, Node
from circleopt.types import DType, Type, dim


class Conversion:
    """What all the scopes of one model share."""

    def __init__(self, model: ModelProto, folder: str | None) -> None:
        self.store = Store(folder)
        self.functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self.names: dict[Node, str] = {}
        self.failures: list[Failure] = []
        self.notes: set[str] = set()
        """Warnings, which are given once the model has converted."""
        self.encoded: dict[bytes, Encoded] = {}
        """Blockwise weights by their digest, so that tied ones are stored once."""
        self.moved_tails = 0
        ports = (port.type.tensor_type for port in (*model.graph.input, *model.graph.output))
        self.unknown_sizes = UnknownSizes(
            axis_name(str(size.dim_param)) for port in ports for size in port.shape.dim
        )
        self.casts: set[Node] = set()
        """The results of the model's own casts to other floats than float32."""
        self._declared = {value.name: value.type.tensor_type for value in model.graph.value_info}
        self._unrounded: dict[Node, Node] = {}

    def declared_as(self, x: Node, dtype: DType) -> Node:
        """A float32 result under the float type that ONNX gives it."""
        if isinstance(result := cast(x, dtype), Cast):
            self._unrounded[result] = x
        return result

    def as_float32(self, x: Node) -> Node:
        """A result of `declared_as` is read as it was computed, without rounding."""
        return self._unrounded.get(x) or cast(x, F32)

    def plain(self, x: Node, keep_quantized: bool) -> Node:
        """An input as most lowerings take it: floats as float32, integers without a scale."""
        if x.type.quantization and not keep_quantized:
            return cast(cast(x, I32), x.type.dtype)
        return self.as_float32(x) if x.type.dtype in OTHER_FLOATS else x

    def note_float64(self) -> None:
        self.notes.add(
            "LiteRT cannot compute in float64, so what the model does in it is done in float32"
        )

    def stand_in(self, name: str, operands: Iterable[object]) -> StandIn:
        """For a tensor that could not be lowered: as declared, or else like the first operand."""
        like = next((x.type for x in operands if isinstance(x, Node)), Type(F32))
        type = Type(like.dtype, like.shape)
        if (declared := self._declared.get(name)) and declared.HasField("shape"):
            axes = {axis for size in like.shape or () for axis in dim.symbols(size)}
            names = (axis_name(str(size.dim_param)) for size in declared.shape.dim)
            sizes = [
                max(size.dim_value, 0) or (axis if axis in axes else None)
                for size, axis in zip(declared.shape.dim, names, strict=True)
            ]
            with suppress(ModelError):
                type = Type(dtype_of(declared.elem_type), sizes)
        return StandIn(type=type)

    def function(self, node: NodeProto) -> FunctionProto | None:
        found = self.functions.get((node.domain, node.op_type, node.overload))
        return found or (qlinear.function_of(node) if node.domain == "com.microsoft" else None)
