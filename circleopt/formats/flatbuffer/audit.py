"""The faults that keep decoded records from becoming a graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Sized
from graphlib import CycleError, TopologicalSorter

from circleopt.errors import Problem
from circleopt.formats.flatbuffer.dialect import Dialect, Record
from circleopt.limits import MAX_RANK, MAX_TENSOR_BYTES
from circleopt.nodes import Multiple, Node, Opaque
from circleopt.nodes.base import OPERATORS
from circleopt.types import DType, Type


def builtin_code(opcode: Record, dialect: Dialect) -> int:
    byte, code = opcode.get("deprecated_builtin_code", 0), opcode.get("builtin_code", 0)
    # Old Circle files hold their own operators as a negative byte alone.
    return int(byte if byte < 0 and dialect.format == "circle" else max(byte, code))


def operator_class(opcode: Record, dialect: Dialect) -> type[Node]:
    name = dialect.members("BuiltinOperator").get(builtin_code(opcode, dialect), "")
    return OPERATORS.get(name, Opaque)


def stored_options(operator: Record) -> Record:
    return operator.get("builtin_options") or operator.get("builtin_options2") or {}


def is_plain(tensor: Record) -> bool:
    """Whether a tensor's buffer, if it has one, is simply its elements."""
    return tensor.get("type", DType.FLOAT32).has_arrays and not (
        "sparsity" in tensor
        or tensor.get("compression_type")
        or tensor.get("external_buffer")
        or "details" in tensor.get("quantization", ())
    )


class Audit:
    def __init__(self, model: Record, dialect: Dialect, file_size: int) -> None:
        self._model, self._dialect, self._file_size = model, dialect, file_size
        self._buffers = model.get("buffers", ())
        self._graphs = model.get("subgraphs", ())
        self._classes = [operator_class(code, dialect) for code in model.get("operator_codes", ())]
        self._external = {entry.get("id", 0) for entry in model.get("external_buffers", ())}
        self._compressed = any(
            entry.get("name") == "COMPRESSION_METADATA" for entry in model.get("metadata", ())
        )

    def problems(self) -> Iterator[Problem]:
        for reason in self._model_faults():
            yield Problem((reason,))
        for number, graph in enumerate(self._graphs):
            tensors = graph.get("tensors", ())
            for index, tensor in enumerate(tensors):
                if reasons := tuple(self._tensor_faults(tensor, len(tensors))):
                    yield Problem(reasons, number, name=tensor.get("name") or f"#{index}")
            for side in ("inputs", "outputs"):
                for reason in _out_of_range(side[:-1] + " tensor", graph.get(side, ()), tensors):
                    yield Problem((reason,), number)
            yield from self._operator_problems(graph, number)

    def _model_faults(self) -> Iterator[str]:
        model = self._model
        if not self._graphs:
            yield "the model has no subgraph"
        for index, buffer in enumerate(self._buffers):
            if self._past_end(buffer.get("offset", 0), buffer.get("size", 0)):
                yield f"truncated: buffer {index} lies past the end of the file"
        indices = [entry.get("buffer", 0) for entry in model.get("metadata", ())]
        indices += model.get("metadata_buffer", ())
        yield from _out_of_range("metadata buffer", indices, self._buffers)
        groups = [entry.get("group", 0) for entry in model.get("external_buffers", ())]
        yield from _out_of_range("external group", groups, model.get("external_buffer_groups", ()))
        for signature in model.get("signature_defs", ()):
            what = f"signature {signature.get('signature_key', '')!r}"
            if (number := signature.get("subgraph_index", 0)) >= len(self._graphs):
                yield from _out_of_range(f"{what}: subgraph", [number], self._graphs)
                continue
            for side in ("inputs", "outputs"):
                ports = set(self._graphs[number].get(side, ()))
                for port in signature.get(side, ()):
                    if (index := port.get("tensor_index", 0)) not in ports:
                        yield f"{what}: tensor {index} is not among its subgraph's {side}"

    def _past_end(self, offset: int, size: int) -> bool:
        return offset > 1 and offset + size > self._file_size

    def _tensor_faults(self, tensor: Record, tensor_count: int) -> Iterator[str]:
        shape = tensor.get("shape", ())
        if len(shape) > MAX_RANK:
            yield f"rank {len(shape)} is past the limit of {MAX_RANK}"
            return
        dtype = tensor.get("type", DType.FLOAT32)
        type = Type(dtype, shape)
        if (needed := type.byte_count()) > MAX_TENSOR_BYTES and min(shape) > 0:
            yield f"{type} is past the limit of {MAX_TENSOR_BYTES} bytes"
        if details := tensor.get("quantization", {}).get("details"):
            indices = [details.get(key, 0) for key in ("scales", "zero_points")]
            yield from _out_of_range("scale tensor", indices, range(tensor_count), optional=True)
        if (external := tensor.get("external_buffer")) and external not in self._external:
            yield f"there is no external buffer {external}"
        if not (index := tensor.get("buffer", 0)):
            return
        if index >= len(self._buffers):
            yield from _out_of_range("buffer", [index], self._buffers)
            return
        buffer = self._buffers[index]
        size = buffer.get("size", 0) if buffer.get("offset", 0) > 1 else len(buffer.get("data", ""))
        if size and min(shape, default=0) < 0:
            yield f"a constant cannot have the shape {list(shape)}"
        elif 0 < size < needed and is_plain(tensor) and not self._compressed:
            yield f"buffer {index} is too short: {type} needs {needed} bytes, it has {size}"

    def _operator_problems(self, graph: Record, number: int) -> Iterator[Problem]:
        tensors, operators = graph.get("tensors", ()), graph.get("operators", ())

        def placed(index: int, *reasons: str) -> Problem:
            code = operators[index].get("opcode_index", 0)
            results = [i for i in operators[index].get("outputs", ()) if 0 <= i < len(tensors)]
            op = self._classes[code].code if code < len(self._classes) else None
            name = tensors[results[0]].get("name") if results else None
            return Problem(reasons, number, index, op, name)

        writers: dict[int, int | None] = dict.fromkeys(graph.get("inputs", ()))
        for index, operator in enumerate(operators):
            reasons = list(self._operator_faults(operator, tensors))
            for result in operator.get("outputs", ()):
                if result in writers:
                    reasons.append(f"it writes tensor {result}, which already has a source")
                writers[result] = index
            if reasons:
                yield placed(index, *reasons)
        sources = {
            index: [w for i in operator.get("inputs", ()) if (w := writers.get(i)) is not None]
            for index, operator in enumerate(operators)
        }
        if any(max(needs, default=-1) >= index for index, needs in sources.items()):
            try:
                TopologicalSorter(sources).prepare()
            except CycleError as error:
                cycle = sorted(set(error.args[1]))
                yield placed(cycle[0], f"it is in a cycle, of operators {cycle[:10]}")

    def _operator_faults(self, operator: Record, tensors: tuple[Record, ...]) -> Iterator[str]:
        inputs, outputs = operator.get("inputs", ()), operator.get("outputs", ())
        yield from _out_of_range("input tensor", inputs, tensors, optional=True)
        yield from _out_of_range(
            "output tensor", outputs + operator.get("intermediates", ()), tensors
        )
        offset = operator.get("large_custom_options_offset", 0)
        if self._past_end(offset, operator.get("large_custom_options_size", 0)):
            yield "truncated: its custom options lie past the end of the file"
        if (code := operator.get("opcode_index", 0)) >= len(self._classes):
            yield from _out_of_range("opcode", [code], self._classes)
            return
        cls = self._classes[code]
        names, least = cls.operand_names, cls.required_operands
        if len(inputs) < least or (len(inputs) > len(names) and not cls.variadic):
            wanted = (
                "at least " * cls.variadic + str(least) + f" to {len(names)}" * (least < len(names))
            )
            yield f"it has {len(inputs)} inputs, and takes {wanted}"
        elif -1 in (inputs if cls.variadic and not cls.has_effects else inputs[:least]):
            yield f"input {inputs.index(-1)} is left out, but is required"
        if len(outputs) != 1 and not issubclass(cls, Multiple):
            yield f"it has {len(outputs)} outputs, and gives 1"
        options = stored_options(operator)
        if (
            cls.required_options & set(cls.subgraph_options)
            and options.get("table") != cls.options_table
        ):
            yield f"it lacks its {cls.options_table}"
        for name in cls.subgraph_options:
            default = 0 if name in cls.required_options else ()
            callees = options.get(name, default)
            callees = callees if isinstance(callees, tuple) else [callees]
            yield from _out_of_range("subgraph", callees, self._graphs)


def _out_of_range(
    what: str, indices: Sequence[int], items: Sized, optional: bool = False
) -> list[str]:
    count = len(items)
    return [
        f"{what} {index} is out of range (there are {count})"
        for index in indices
        if not -optional <= index < count
    ]
