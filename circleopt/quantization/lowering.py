"""The quantized copy of a module, for one plan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter

from circleopt import nodes as op
from circleopt.analysis.activations import Range
from circleopt.module import Module
from circleopt.nodes import Node
from circleopt.quantization.copying import Copier
from circleopt.quantization.float_kernels import weight_operands, with_narrow_weights
from circleopt.quantization.integer_kernels import IntegerKernels
from circleopt.quantization.layers import is_float, is_lookup
from circleopt.quantization.modes import Precision
from circleopt.quantization.plan import Plan
from circleopt.quantization.specification import INDEXING, PICKING, activations_of
from circleopt.quantization.support import Support
from circleopt.quantization.weights import Weights
from circleopt.targets.litert_kernels import takes
from circleopt.types import DType

_BITS = attrgetter("bits")


class Lowering(Copier):
    """An operator takes the first precision, from the planned one up, that the target allows.

    An integer result stands in the copy behind a Dequantize, which integer readers look through.
    """

    def __init__(
        self,
        module: Module,
        plan: Plan,
        support: Support,
        weights: Weights,
        ranges: Mapping[DType, Mapping[Node, Range]],
        io_type: DType | None = None,
    ) -> None:
        super().__init__(module)
        self._plan, self._support, self._weights = plan, support, weights
        self._integers = IntegerKernels(self.nodes, ranges, weights)
        self._io_type = io_type or DType.FLOAT32
        entries = module.entry_graphs() if io_type else []
        self._quantized_ports = {
            port for graph in entries for port in (*graph.inputs, *graph.outputs)
        }
        self._read_as = self._widest_readers()
        self.layers: dict[Node, Precision] = {}
        """What each operator with float weights has become, once the copy is made."""

    def stored(self, x: Node) -> Node:
        """The tensor of the copy that holds the values of `x`."""
        return self._integers.source(x) or self.nodes[x]

    def visit(self, node: Node) -> Sequence[Node]:
        if node in self._quantized_ports and (port := self._quantized_port(node)):
            return [port]
        if node in self._plan:
            for precision in self._plan[node].and_wider():
                if weight_operands(node):
                    self.layers[node] = precision
                for new in self._forms(node, precision):
                    if self._support.allows(node, new, precision):
                        return _as_floats(node, new)
        elif (following := self._following(node)) and self._support.runs(node, following):
            return _as_floats(node, following)
        return super().visit(node)

    def _forms(self, n: Node, precision: Precision) -> Iterator[Node]:
        operands = [self.nodes[x] for x in n.operands]
        if not precision.activations.is_integer:
            yield from with_narrow_weights(n, operands, precision, self._weights)
            return
        if is_lookup(n):  # a scale for each row is far more exact than one for the table
            yield from with_narrow_weights(n, operands, Precision.DYNAMIC_INT8, self._weights)
        if new := self._integers.operator(n, precision.activations):
            yield new

    def _following(self, n: Node) -> Node | None:
        """An operator that only picks is as narrow as its operands, or as its readers."""
        if not isinstance(n, PICKING + INDEXING) or not any(map(is_float, n.operands)):
            return None
        sources = [self._integers.source(x) for x in activations_of(n)]
        if isinstance(n, INDEXING):
            source = next(iter(sources), None)
            fits = source and takes(type(n), source.type)
            return (
                n.with_operands([source, *map(self.nodes.get, n.operands[1:])], type=n.type)
                if fits
                else None
            )
        given = [x.type.dtype if x else DType.FLOAT32 for x in sources]
        dtype = max(given, key=_BITS, default=DType.FLOAT32)
        if not n.stateful:  # a check of an input's size has to read that very input
            dtype = min(dtype, self._read_as[n], key=_BITS)
        dtype = DType.INT8 if dtype is DType.UINT8 else dtype
        return self._integers.operator(n, dtype) if dtype.is_integer else None

    def _widest_readers(self) -> dict[Node, DType]:
        """For each node, the widest type that it is read as, looking past those that only pick."""
        found: dict[Node, DType] = {}

        def reads(user: Node) -> DType:
            if user in self._plan:
                return self._plan[user].activations
            if isinstance(user, (*PICKING, op.Out)):
                return found[user]
            return self._io_type if user in self._quantized_ports else DType.FLOAT32

        for graph in self.module.graphs:
            for n in reversed(graph.ordered()):
                users = [user for user in n.users if not isinstance(user, op.Shape)]
                found[n] = max(map(reads, users), key=_BITS, default=DType.FLOAT32)
        return found

    def _quantized_port(self, n: Node) -> Node | None:
        x = n.x if isinstance(n, op.Output) else n
        if not is_float(x) or not self._integers.has_range(x):
            return None
        if isinstance(n, op.Output):
            stored = self._integers.tensor(x, self._io_type)
            type = n.type.with_dtype(self._io_type, stored.type.quantization)
            return n.with_fields(x=stored, type=type)
        return op.Dequantize(
            n.with_fields(type=self._integers.own_type(n, self._io_type)), type=n.type
        )


def _as_floats(old: Node, new: Node) -> list[Node]:
    floats: list[Node] = []
    for before, after in zip(old.results, new.results, strict=True):
        if after.type.dtype is not before.type.dtype:
            if any(isinstance(user, op.Output) for user in before.users):
                vars(after)["name"] = ""  # the output has that name
            after = op.Dequantize(after, type=before.type)
        floats.append(after)
    return floats
