"""Records to a Module."""

from __future__ import annotations

from functools import cache
from typing import Any

from circleopt import nodes as op
from circleopt.errors import ModelError, Problem, warn
from circleopt.formats.flatbuffer import own_metadata, trailer
from circleopt.formats.flatbuffer.decode import Decoder, detached
from circleopt.formats.flatbuffer.dialect import DEFAULT_VERSIONS, Dialect, Record, dialect
from circleopt.formats.flatbuffer.index_metadata import INDEXES_OPERATORS, INDEXES_TENSORS
from circleopt.formats.flatbuffer.repair import repairs, unreachable_subgraphs
from circleopt.formats.flatbuffer.tensors import habits_of, plain_key, read_type, tensor_extras
from circleopt.formats.flatbuffer.validator import (
    Validator,
    builtin_code,
    is_plain,
    operator_class,
    stored_options,
)
from circleopt.graph import Graph
from circleopt.module import Format, Metadata, Module, Signature
from circleopt.nodes import Const, Input, Node, Output
from circleopt.types import Blob, StoredTensor, Type


def read(
    data: memoryview,
    format: Format,
    drop_unknown_fields: bool = False,
    found: list[Problem] | None = None,
) -> Module:
    """If `found` is given, faults are added to it, not raised, and faulty parts are left out."""
    decoder = Decoder(data, dialect(format), drop_unknown_fields)
    model = decoder.model()
    if found is None:
        _make_readable(model, dialect(format), len(data))
    else:
        found += Validator(model, dialect(format), len(data), strict=True).problems()
    module = _Reader(model, data, format).module()
    ends = [
        b["offset"] + b.get("size", 0) for b in model.get("buffers", ()) if b.get("offset", 0) > 1
    ]
    has_metadata = any(entry.name == "TFLITE_METADATA" for entry in module.metadata)
    module.archive = trailer.read_archive(data, max([decoder.end, *ends]), expected=has_metadata)
    return module


def _make_readable(model: Record, dialect: Dialect, file_size: int) -> None:
    """Repair what runtimes overlook, with a warning, and refuse the other faults."""
    repaired = list(repairs(model, dialect, file_size))
    problems = list(Validator(model, dialect, file_size, strict=False).problems())
    if faults := [problem for problem in problems if not problem.warning]:
        unreachable = unreachable_subgraphs(model, dialect)
        if any(problem.subgraph not in unreachable for problem in faults):
            raise ModelError.of(*faults)
        for number in {problem.subgraph for problem in faults}:
            model["subgraphs"][number].clear()
        repaired.append(f"{ModelError.of(*faults)}; nothing calls that subgraph, so it is emptied")
    if unsorted := [problem for problem in problems if problem.warning]:
        repaired.append(f"{ModelError.of(*unsorted)}; sorted")
    for message in repaired:
        warn(message)


class _Reader:
    def __init__(self, model: Record, data: memoryview, format: Format) -> None:
        self.model, self.data, self.dialect = model, data, dialect(format)
        self.buffers = model.get("buffers", ())
        self.blobs = [self._blob(buffer) for buffer in self.buffers]
        self.metadata = [
            Metadata(entry.get("name", ""), self.blobs[entry.get("buffer", 0)] or Blob(b""))
            for entry in model.get("metadata", ())
        ]
        self.metadata_names = {entry.name for entry in self.metadata}
        self.habits = habits_of(model)
        self.types: dict[object, tuple[Type, Record]] = {}
        self.external = {e.get("id", 0): e for e in model.get("external_buffers", ())}
        self.opcodes = [
            (operator_class(c, self.dialect), c) for c in model.get("operator_codes", ())
        ]
        # An operator may call a later subgraph, so allocate all graphs before filling any.
        self.graphs = [object.__new__(Graph) for _ in model["subgraphs"]]

    def module(self) -> Module:
        model, format = self.model, self.dialect.format
        infos = own_metadata.read(self.metadata, len(self.graphs))
        for graph, record, info in zip(self.graphs, model["subgraphs"], infos, strict=True):
            _GraphReader(self, record, info).fill(graph)
        module = Module(
            self.graphs,
            format=format,
            signatures=map(self._signature, model.get("signature_defs", ())),
            metadata=[entry for entry in self.metadata if entry.name != own_metadata.NAME],
            description=model.get("description"),
        )
        named = {entry.get("buffer", 0): i for i, entry in enumerate(model.get("metadata", ()))}
        extras = {
            "habits": self.habits,
            "version": ()
            if model.get("version", 0) == DEFAULT_VERSIONS[format]
            else model.get("version", 0),
            "metadata_buffer": tuple(
                self.metadata[named[i]].name if i in named else self.blobs[i] or Blob(b"")
                for i in model.get("metadata_buffer", ())
            ),
            "bytecode": trailer.read_listed_bytecode(self.metadata, self.data) or (),
            "pinned_buffers": self._pinned_buffers(),
        }
        module.extras = {key: value for key, value in extras.items() if value != ()}
        return module

    def _blob(self, buffer: Record) -> Blob | None:
        if (offset := buffer.get("offset", 0)) > 1:
            return Blob(self.data[offset : offset + buffer.get("size", 0)])
        return Blob(buffer["data"]) if "data" in buffer else None

    def _pinned_buffers(self) -> tuple[Blob, ...]:
        """All buffers, if compression metadata refers to them by index; their order must stay."""
        if "COMPRESSION_METADATA" not in self.metadata_names:
            return ()
        return tuple(blob or Blob(b"") for blob in self.blobs)

    def _signature(self, signature: Record) -> Signature:
        number = signature.get("subgraph_index", 0)
        graph, record = self.graphs[number], self.model["subgraphs"][number]
        sides: list[Any] = []
        for side in ("inputs", "outputs"):
            ports = dict(zip(record.get(side, ()), getattr(graph, side), strict=True))
            sides.append(
                {
                    p.get("name", ""): ports[p.get("tensor_index", 0)]
                    for p in signature.get(side, ())
                }
            )
        return Signature(signature.get("signature_key", ""), graph, *sides)


class _GraphReader:
    def __init__(self, file: _Reader, record: Record, info: own_metadata.SubgraphInfo) -> None:
        self.file, self.record, self.info = file, record, info
        self.tensors: tuple[Record, ...] = record.get("tensors", ())
        self.nodes: dict[int, Node] = {}
        self.stored_tensors: dict[int, StoredTensor] = {}
        self.keeps_tensor_slots = bool(file.metadata_names & INDEXES_TENSORS)
        self.keeps_operator_slots = bool(file.metadata_names & INDEXES_OPERATORS)

    def fill(self, graph: Graph) -> None:
        record, operators = self.record, self.record.get("operators", ())
        for index in record.get("inputs", ()):
            self.nodes.setdefault(index, Input(**self._fields(index, constant=False)))
        made = self._operators(operators)
        outputs = [self._output(index) for index in record.get("outputs", ())]
        unread = [i for i in range(len(self.tensors)) if i not in self.nodes]
        for index in unread:  # some may turn out to be the scales of others
            self._value(index)
        leaves = [self.nodes[index] for index in unread if index not in self.stored_tensors]
        Graph.__init__(
            graph,
            [self.nodes[index] for index in record.get("inputs", ())],  # type: ignore[misc]
            outputs,
            name=record.get("name", ""),
            attributes=self.info.attributes,
            keep=[*made.values(), *leaves],
        )
        for key, default in (("data_format", 0), ("debug_metadata_index", -1)):
            if record.get(key, default) != default:
                graph.extras[key] = record[key]
        if self.keeps_operator_slots or self.keeps_tensor_slots:
            graph.extras["slots"] = (len(operators), len(self.tensors))

    def _operators(self, operators: tuple[Record, ...]) -> dict[int, Node]:
        """Build the operators in dependency order. The result is keyed by index in the file."""
        writers = {
            t: i for i, operator in enumerate(operators) for t in operator.get("outputs", ())
        }
        made: dict[int, Node] = {}
        stack = list(reversed(range(len(operators))))
        while stack:
            index = stack[-1]
            inputs = operators[index].get("inputs", ())
            if waiting := [writers[t] for t in inputs if t in writers and t not in self.nodes]:
                stack += waiting
            elif stack.pop() not in made:
                made[index] = self._operator(operators[index], index)
        return made

    def _operator(self, operator: Record, index: int) -> Node:
        cls, opcode = self.file.opcodes[operator.get("opcode_index", 0)]
        inputs, outputs = operator.get("inputs", ()), operator.get("outputs", ())
        operands = [None if i < 0 else self.nodes.get(i) or self._value(i) for i in inputs]
        extras = self._operator_extras(operator, index)
        extras["version"] = opcode.get("version", 1)
        if (-1 in inputs[-1:] or len(inputs) < cls.stored_operands) and not cls.variadic:
            extras["operand_count"] = len(inputs)
        stored = stored_options(operator)
        fields = self._options(cls, stored)
        if stored.get("table") != cls.options_table:
            extras["options"] = detached(stored)
        custom = trailer.read_custom_options(operator, self.file.data, extras)
        if cls is op.Custom:
            fields.update(custom_code=opcode.get("custom_code", ""), custom_options=custom)
            if bytecode := trailer.read_dispatch_bytecode(
                fields["custom_code"], custom, self.file.data
            ):
                extras["bytecode"] = bytecode
        elif custom is not None:
            extras["custom_options"] = custom
        if cls is op.Opaque:
            fields["builtin_code"] = builtin_code(opcode, self.file.dialect)
        if not issubclass(cls, op.Multiple):
            fields.update(self._fields(outputs[0], constant=False))
            extras.update(fields["extras"])
        elif issubclass(cls, op.Foreign):
            fields["result_count"] = len(outputs)
        fields["extras"] = extras
        node = cls.from_operands(operands, **fields)
        if isinstance(node, op.Multiple):
            for out, tensor in zip(node.make_results(len(outputs)), outputs, strict=True):
                vars(out).update(
                    self._fields(tensor, constant=False, ranked=not isinstance(node, op.Foreign))
                )
        elif (
            cls.stored_options is not Node.stored_options and node.stored_options() != node.options
        ):
            extras["options"] = detached(stored)
        self.nodes.update(zip(outputs, node.results, strict=True))
        return node

    def _options(self, cls: type[Node], stored: Record) -> Record:
        if not self.file.dialect.tables.get(cls.options_table):
            return {}
        present = stored.get("table") == cls.options_table
        options = _default_options(self.file.dialect, cls.options_table, present).copy()
        if present:
            options.update(detached(stored))
            del options["table"]
        for name in cls.subgraph_options:
            callee = options.get(name, ())
            graphs = self.file.graphs
            options[name] = (
                [graphs[i] for i in callee] if isinstance(callee, tuple) else graphs[callee]
            )
        return options

    def _operator_extras(self, operator: Record, index: int) -> Record:
        extras: Record = {}
        if self.keeps_operator_slots:
            extras["operator_slot"] = index
        if operator.get("debug_metadata_index", -1) != -1:
            extras["debug_metadata_index"] = operator["debug_metadata_index"]
        for key in ("mutating_variable_inputs", "custom_options_format"):
            if operator.get(key):
                extras[key] = operator[key]
        if intermediates := operator.get("intermediates"):
            extras["intermediates"] = tuple(map(self._stored_tensor, intermediates))
        return extras

    def _output(self, index: int) -> Output:
        node = self.nodes.get(index) or self._value(index)
        kept = {key: node.extras[key] for key in ("stored_shape",) if key in node.extras}
        return Output(node, name=node.name, type=node.type, extras=kept)

    def _value(self, index: int) -> Node:
        """The leaf for a tensor that is neither an input nor an operator's result."""
        tensor, blob = self.tensors[index], self._data(index)
        node: Node
        if tensor.get("is_variable"):
            node = op.Variable(**self._fields(index, constant=False))
        elif not (blob and blob.size) and not tensor.get("external_buffer"):
            fields = self._fields(index, constant=False)
            empty = (
                0 in tensor.get("shape", ()) and fields["type"].static_shape and is_plain(tensor)
            )
            node = Const(blob or Blob(b""), **fields) if empty else op.Scratch(**fields)
        else:
            fields = self._fields(index, constant=True)
            whole = blob is not None and blob.size >= fields["type"].byte_count()
            node = (
                Const(blob, **fields)
                if blob and whole and is_plain(tensor)
                else op.Encoded(data=blob, **fields)
            )
        self.nodes[index] = node
        return node

    def _data(self, index: int) -> Blob | None:
        buffer = self.tensors[index].get("buffer", 0)
        return self.file.blobs[buffer] if buffer else None

    def _stored_tensor(self, index: int) -> StoredTensor:
        if index not in self.stored_tensors:
            fields = self._fields(index, constant=True, details=False)
            self.stored_tensors[index] = StoredTensor(data=self._data(index), **fields)
        return self.stored_tensors[index]

    def _fields(
        self, index: int, constant: bool, ranked: bool = True, details: bool = True
    ) -> Record:
        tensor, file = self.tensors[index], self.file
        name = tensor.get("name", "")
        key = plain_key(tensor)
        if not key or (known := file.types.get((key, constant, ranked))) is None:
            type = read_type(tensor, constant, ranked, self._stored_tensor if details else None)
            known = file.types[key, constant, ranked] = (
                type,
                tensor_extras(tensor, type, file.habits),
            )
        type, extras = known[0], known[1].copy()
        if self.info.axes:
            type = self.info.with_axis_names(index, name, type)
        if (buffer := tensor.get("buffer")) and (blob := file.blobs[buffer]) and blob.size:
            if not constant:
                extras["data"] = blob
            if file.buffers[buffer].get("offset", 0) > 1:
                extras["offset"] = True
        if external := tensor.get("external_buffer"):
            entry = file.external[external]
            group = file.model["external_buffer_groups"][entry.get("group", 0)]
            extras["external"] = {**entry, "group": group.get("name", "")}
        if self.keeps_tensor_slots:
            extras["tensor_slot"] = index
        return {"name": name, "type": type, "extras": extras}


@cache
def _default_options(dialect: Dialect, table: str, present: bool) -> Record:
    """The schema's defaults if the table is `present`; if it is not, runtimes use zeros."""
    return {
        name: field.default if present or not field.default else type(field.default)(0)
        for name, field in dialect.fields(table).items()
        if field.default is not None and (present or field.enum is None)
    }
