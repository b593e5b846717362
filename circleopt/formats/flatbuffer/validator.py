"""Finding the faults that keep decoded records from becoming a graph.

A faulty record is removed or replaced by a placeholder, so that `check` can go on to the rest.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence, Sized
from graphlib import CycleError, TopologicalSorter

from circleopt.errors import ModelError, Problem
from circleopt.formats.flatbuffer.dialect import DEFAULT_VERSIONS, Dialect, Record
from circleopt.nodes import Multiple, Node, Opaque
from circleopt.nodes.base import OPERATORS
from circleopt.types import DType, Type
from circleopt.types.limits import MAX_RANK, MAX_TENSOR_BYTES

_MAX_CYCLES = 10  # each needs a search; further cycles are reported as a wrong order
_PLACEHOLDER_OPCODE = {"builtin_code": 1 << 30}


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


class Validator:
    """Unless `strict`, operators out of order are a warning: the reader sorts them."""

    def __init__(self, model: Record, dialect: Dialect, file_size: int, strict: bool) -> None:
        self._model, self._dialect, self._file_size = model, dialect, file_size
        self._strict = strict
        self._buffers = model.get("buffers", ())
        self._graphs = model.get("subgraphs", ())
        codes = model.get("operator_codes", ())
        self._classes = [operator_class(code, dialect) for code in codes]
        self._padded_codes = (*codes, _PLACEHOLDER_OPCODE)
        self._external = {entry.get("id", 0) for entry in model.get("external_buffers", ())}
        self._compressed = any(
            entry.get("name") == "COMPRESSION_METADATA" for entry in model.get("metadata", ())
        )

    def problems(self) -> Iterator[Problem]:
        if not self._graphs:
            raise ModelError("the model has no subgraph")
        for index, buffer in enumerate(self._buffers):
            if "offset" in buffer:
                self._within_file(f"buffer {index}", buffer["offset"], buffer.get("size", 0))
        for reason in self._model_faults():
            yield Problem((reason,))
        if self._strict:
            yield from (Problem((reason,), warning=True) for reason in self._model_warnings())
        for number, graph in enumerate(self._graphs):
            tensors = graph.get("tensors", ())
            for index, tensor in enumerate(tensors):
                if reasons := self._tensor_faults(tensor, len(tensors)):
                    name = tensor.get("name") or f"#{index}"
                    yield Problem(tuple(reasons), number, name=name)
                    _repair_tensor(tensor)
                elif self._strict and (reasons := self._tensor_contradictions(tensor)):
                    yield Problem(tuple(reasons), number, name=tensor.get("name") or f"#{index}")
            for side in ("inputs", "outputs"):
                if reasons := _out_of_range(side[:-1] + " tensor", graph.get(side, ()), tensors):
                    yield Problem(tuple(reasons), number)
                    graph[side] = tuple(i for i in graph[side] if 0 <= i < len(tensors))
            yield from self._operator_problems(graph, number)
        valid = []
        for signature in self._model.get("signature_defs", ()):
            if faults := tuple(self._signature_faults(signature)):
                yield Problem(faults)
            else:
                valid.append(signature)
        self._model["signature_defs"] = valid

    def _within_file(self, what: str, offset: int, size: int) -> None:
        if offset > 1 and offset + size > self._file_size:
            raise ModelError(f"truncated: {what} lies past the end of its {self._file_size} bytes")

    def _model_faults(self) -> Iterator[str]:
        model = self._model
        indices = [entry.get("buffer", 0) for entry in model.get("metadata", ())]
        indices += model.get("metadata_buffer", ())
        if faults := _out_of_range("metadata buffer", indices, self._buffers):
            yield from faults
            model.update(metadata=(), metadata_buffer=())
        groups = model.get("external_buffer_groups", ())
        indices = [entry.get("group", 0) for entry in model.get("external_buffers", ())]
        if faults := _out_of_range("external group", indices, groups):
            yield from faults
            model["external_buffer_groups"] = [{}]
            for entry in model["external_buffers"]:
                entry["group"] = 0
        for path in (group.get("name", "") for group in groups):
            if re.search(r"^([a-zA-Z]:|[/\\])|(^|[/\\])\.\.([/\\]|$)", path):
                yield f"the external data {path!r} lies outside the model's folder"

    def _model_warnings(self) -> Iterator[str]:
        model, dialect = self._model, self._dialect
        if dialect.format == "tflite" and (version := model.get("version", 0)) != (
            usual := DEFAULT_VERSIONS["tflite"]
        ):
            yield f"its schema version is {version}, and LiteRT reads only {usual}"
        if self._buffers and self._buffers[0].get("data"):
            yield "buffer 0 has content, which runtimes ignore"
        for code, cls in zip(model.get("operator_codes", ()), self._classes, strict=True):
            if cls is Opaque:
                yield f"operator code {builtin_code(code, dialect)} is not in {dialect.title}"

    def _signature_faults(self, signature: Record) -> Iterator[str]:
        what = f"signature {signature.get('signature_key', '')!r}"
        if (number := signature.get("subgraph_index", 0)) >= len(self._graphs):
            yield from _out_of_range(f"{what}: subgraph", [number], self._graphs)
            return
        for side in ("inputs", "outputs"):
            ports, entries = set(self._graphs[number].get(side, ())), signature.get(side, ())
            for port in entries:
                if (index := port.get("tensor_index", 0)) not in ports:
                    yield f"{what}: tensor {index} is not among its subgraph's {side}"
            distinct = {(port.get("name", ""), port.get("tensor_index", 0)) for port in entries}
            for name, count in sorted(Counter(name for name, _ in distinct).items()):
                if count > 1:
                    yield f"{what}: several {side} are named {name!r}"

    def _tensor_faults(self, tensor: Record, tensor_count: int) -> list[str]:
        shape, dtype = tensor.get("shape", ()), tensor.get("type", DType.FLOAT32)
        if len(shape) > MAX_RANK:
            return [f"rank {len(shape)} is past the limit of {MAX_RANK}"]
        faults = []
        count = math.prod(shape)
        if abs(count or math.prod(filter(None, shape))) * (dtype.bits or 8) > 8 * MAX_TENSOR_BYTES:
            faults.append(f"{Type(dtype, shape)} is past the limit of {MAX_TENSOR_BYTES} bytes")
        if "quantization" in tensor and (details := tensor["quantization"].get("details")):
            indices = [details.get(key, 0) for key in ("scales", "zero_points")]
            faults += _out_of_range("scale tensor", indices, range(tensor_count), optional=True)
        if (external := tensor.get("external_buffer")) and external not in self._external:
            faults.append(f"there is no external buffer {external}")
        if not (index := tensor.get("buffer", 0)):
            return faults
        if index >= len(self._buffers):
            return faults + _out_of_range("buffer", [index], self._buffers)
        if not (buffer := self._buffers[index]):
            return faults
        size = buffer.get("size", 0) if buffer.get("offset", 0) > 1 else len(buffer.get("data", ""))
        needed = (count * dtype.bits + 7) // 8
        if size and min(shape, default=0) < 0:
            faults.append(f"a constant cannot have the shape {list(shape)}")
        elif 0 < size < needed and is_plain(tensor) and not self._compressed:
            needs = f"{Type(dtype, shape)} needs {needed} bytes"
            faults.append(f"buffer {index} is too short: {needs}, it has {size}")
        return faults

    def _tensor_contradictions(self, tensor: Record) -> list[str]:
        """Inconsistent shape fields, which the reader tolerates by trusting `shape`."""
        shape, signature = tensor.get("shape", ()), tensor.get("shape_signature")
        if min(shape, default=0) < -1:
            return [f"its shape {list(shape)} has a negative size"]
        if signature and (
            len(signature) != len(shape)
            or any(free not in (-1, size) for size, free in zip(shape, signature, strict=True))
        ):
            return [f"its shape {list(shape)} contradicts its shape signature {list(signature)}"]
        return []

    def _operator_problems(self, graph: Record, number: int) -> Iterator[Problem]:
        tensors, operators = graph.get("tensors", ()), graph.get("operators", ())
        writers: dict[int, int] = dict.fromkeys(graph.get("inputs", ()), -1)

        def problem_at(index: int, *reasons: str, repair: bool = True) -> Problem:
            operator = operators[index]
            code, outputs = operator.get("opcode_index", 0), operator.get("outputs", ())
            results = [i for i in outputs if 0 <= i < len(tensors)]
            op = self._classes[code].code if code < len(self._classes) else None
            name = tensors[results[0]].get("name") if results else None
            if repair:
                own = tuple(i for i in dict.fromkeys(results) if writers[i] == index)
                operator.clear()
                operator.update(opcode_index=len(self._classes), outputs=own)
                self._model["operator_codes"] = self._padded_codes
            return Problem(reasons, number, index, op, name, warning=not repair)

        read: set[int] = set()
        in_order = True
        for index, operator in enumerate(operators):
            reasons = self._operator_faults(operator, tensors)
            read.update(operator.get("inputs", ()))
            for result in operator.get("outputs", ()):
                if result in writers:
                    reasons.append(f"it writes tensor {result}, which already has a source")
                writers.setdefault(result, index)
                in_order &= result not in read
            if reasons:
                yield problem_at(index, *reasons[:10])
        if in_order:
            return
        sources = {
            index: [w for i in operator.get("inputs", ()) if (w := writers.get(i, -1)) >= 0]
            for index, operator in enumerate(operators)
        }
        for _ in range(_MAX_CYCLES):
            try:
                TopologicalSorter(sources).prepare()
                break
            except CycleError as error:
                cycle = sorted(set(error.args[1]))
                sources[cycle[0]] = []
                yield problem_at(cycle[0], f"it is in a cycle, of operators {cycle[:10]}")
        for index, needs in sources.items():
            if (last := max(needs, default=-1)) >= index:
                reason = f"it is out of order: it reads the result of operator {last}"
                yield problem_at(index, reason, repair=self._strict)

    def _operator_faults(self, operator: Record, tensors: tuple[Record, ...]) -> list[str]:
        inputs, outputs = operator.get("inputs", ()), operator.get("outputs", ())
        faults = _out_of_range("input tensor", inputs, tensors, optional=True)
        faults += _out_of_range("output tensor", outputs, tensors)
        if "intermediates" in operator:
            faults += _out_of_range("intermediate tensor", operator["intermediates"], tensors)
        if offset := operator.get("large_custom_options_offset", 0):
            size = operator.get("large_custom_options_size", 0)
            self._within_file("an operator's custom options", offset, size)
        if (code := operator.get("opcode_index", 0)) >= len(self._classes):
            return faults + _out_of_range("opcode", [code], self._classes)
        cls = self._classes[code]
        names, least = cls.operand_names, cls.required_operands
        if len(inputs) < least or (len(inputs) > len(names) and not cls.variadic):
            most = f" to {len(names)}" * (least < len(names) and not cls.variadic)
            wanted = f"{'at least ' * cls.variadic}{least}{most}"
            faults.append(f"it has {len(inputs)} inputs, and takes {wanted}")
        elif -1 in (inputs if cls.variadic and not cls.has_effects else inputs[:least]):
            faults.append(f"input {inputs.index(-1)} is left out, but is required")
        if len(outputs) != 1 and not issubclass(cls, Multiple):
            faults.append(f"it has {len(outputs)} outputs, and gives 1")
        for name in cls.subgraph_options:
            options, required = stored_options(operator), name in cls.required_options
            if options.get("table") != cls.options_table:
                return faults + [f"it lacks its {cls.options_table}"] * required
            callees = options.get(name, 0 if required else ())
            callees = callees if isinstance(callees, tuple) else [callees]
            faults += _out_of_range("subgraph", callees, self._graphs)
        return faults


def _repair_tensor(tensor: Record) -> None:
    """Turn a faulty tensor into a variable, which needs neither data nor a producer."""
    shape = tensor.pop("shape", ())
    for key in ("buffer", "external_buffer", "sparsity", "shape_signature", "has_rank"):
        tensor.pop(key, None)
    tensor.get("quantization", {}).pop("details", None)
    tensor["is_variable"] = True
    if len(shape) <= MAX_RANK and 16 * abs(math.prod(filter(None, shape))) <= MAX_TENSOR_BYTES:
        tensor["shape"] = shape


def _out_of_range(
    what: str, indices: Sequence[int], items: Sized, optional: bool = False
) -> list[str]:
    count = len(items)
    stray = [index for index in indices if not -optional <= index < count]
    return [f"{what} {index} is out of range (there are {count})" for index in stray[:10]]
