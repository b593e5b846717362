"""A Module to a file: the tables first, then each payload, streamed without a copy."""

from __future__ import annotations

import builtins
import struct
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from circleopt.analysis.shapes import placeholders
from circleopt.errors import ModelError
from circleopt.formats.flatbuffer import index_metadata, own_metadata, trailer
from circleopt.formats.flatbuffer.dialect import DEFAULT_VERSIONS, Record, dialect
from circleopt.formats.flatbuffer.encode import ALIGNMENT, DeferredVector, encode
from circleopt.formats.flatbuffer.tensors import TENSOR_EXTRAS, TENSOR_REFERENCES, tensor_record
from circleopt.graph import Graph
from circleopt.module import Metadata, Module
from circleopt.nodes import Const, Custom, Encoded, Leaf, Node, Opaque, Output
from circleopt.targets.versions import required_version
from circleopt.types import Blob, DType, StoredTensor

MAX_INLINE_BYTES = (1 << 31) - (128 << 20)  # a flatbuffer ends at 2 GiB; the rest is for tables
SMALL_BUFFER_BYTES = 1024  # always inline: runtimes read shapes and axes while parsing
_WITH_DATA = (Const, Encoded, StoredTensor)
_OPERATOR_EXTRAS = (
    "custom_options", "custom_options_format", "mutating_variable_inputs", "debug_metadata_index",
)  # fmt: skip


def write(module: Module) -> Iterator[bytes | memoryview]:
    """The file, piece by piece. Every output must have a tensor to itself, or share its name."""
    writer = _Writer(module, tables_size=ALIGNMENT)
    if writer.payload_size > MAX_INLINE_BYTES:
        writer = _Writer(module, ALIGNMENT, oversized=True)
    # A model whose tensors have no names was stripped to be small, and should stay so.
    compact = 2 * sum("unnamed" in n.extras for n in module.main.nodes) > len(module.main.nodes)
    tables = encode(writer.model, writer.dialect, compact)
    if writer.has_file_positions:  # they depend on the tables' size, so encode a second time
        writer = _Writer(module, len(tables), writer.oversized)
        tables = encode(writer.model, writer.dialect, compact)
    yield tables
    end = 0
    for blob, start in writer.payloads:
        yield struct.pack("<I", blob.size & 0xFFFFFFFF).rjust(start - end, b"\0")
        yield from blob.chunks()
        end = start + blob.size
    if module.archive is not None:
        yield trailer.relocated_archive(module.archive, len(tables) + end)


class _Writer:
    def __init__(self, module: Module, tables_size: int, oversized: bool = False) -> None:
        self.module, self.dialect = module, dialect(module.format)
        self.tables_size, self.oversized = tables_size, oversized
        self.has_file_positions = False
        self.payloads: list[tuple[Blob, int]] = []
        self.payload_size = 0
        self.buffers: list[tuple[Blob | None, bool]] = [(None, False)]
        self.buffer_indices: dict[Blob, int] = {}
        for index, blob in enumerate(module.extras.get("pinned_buffers", ())[1:], 1):
            self.buffers.append((blob if blob.size else None, False))
            self.buffer_indices[blob] = index
        self.opcodes: dict[tuple[int, str | None, int], int] = {}
        self.new_operators: set[tuple[str, int]] = set()
        self.graph_indices = {graph: index for index, graph in enumerate(module.graphs)}
        self.external: dict[int, Mapping[str, Any]] = {}
        self.needs_relocation: list[tuple[Record, Node]] = []
        self.model = self._model()

    def buffer(self, blob: Blob | None, by_offset: bool = False) -> int:
        if blob is None or not blob.size:
            return 0
        if blob not in self.buffer_indices:
            self.buffer_indices[blob] = len(self.buffers)
            outside = blob.size > SMALL_BUFFER_BYTES if self.oversized else by_offset
            self.buffers.append((blob, outside))
        return self.buffer_indices[blob]

    def new_version(self, node: Node) -> int:
        """The version a new operator needs, or the lower one that equal loaded operators state."""
        needed = required_version(node)
        if needed > 1 and self.module.format == "tflite":
            lower = self._stated_versions.get((node.code, needed))
            if lower is not None:
                return lower
        self.new_operators.add((node.code, needed))
        return needed

    @cached_property
    def _stated_versions(self) -> dict[tuple[str, int], int]:
        """By code and needed version, the lower version that an old converter wrote instead."""
        kept = (n for graph in self.module.graphs for n in graph.nodes if "version" in n.extras)
        versions = ((n.code, required_version(n), n.extras["version"]) for n in kept)
        return {(code, needed): stated for code, needed, stated in versions if stated < needed}

    def _append(self, blob: Blob) -> int:
        """Queue a payload, with room before it for a length; gives its distance from the tables."""
        start = -(-(self.payload_size + 4) // ALIGNMENT) * ALIGNMENT
        self.payloads.append((blob, start))
        self.payload_size = start + blob.size
        return start

    def _position(self, blob: Blob) -> int:
        self.has_file_positions = True
        return self.tables_size + self._append(blob)

    def _model(self) -> Record:
        module = self.module
        graphs = [_GraphWriter(self, graph) for graph in module.graphs]
        metadata = list(index_metadata.updated(module.metadata, [g.renumbering for g in graphs]))
        for index, entry in enumerate(metadata):
            if entry.name == "min_runtime_version" and self.new_operators:
                from circleopt.formats.flatbuffer.runtime_version import raised

                metadata[index] = raised(entry, self.new_operators)
        metadata += own_metadata.write([graph.info for graph in graphs])
        if not any(outside for _, outside in self.buffers):
            metadata = [entry for entry in metadata if entry.name != "buffer_location"]
        elif self.oversized and all(entry.name != "buffer_location" for entry in metadata):
            metadata.append(Metadata("buffer_location", Blob(b"outside flatbuffers")))
        entries = [{"name": name, "buffer": self.buffer(data)} for name, data in metadata]
        named = {entry["name"]: entry["buffer"] for entry in entries}
        listed = [
            self.buffer(item) if isinstance(item, Blob) else named[item]
            for item in module.extras.get("metadata_buffer", ())
            if isinstance(item, Blob) or item in named
        ]
        usual = DEFAULT_VERSIONS[self.dialect.format]
        groups = list(dict.fromkeys(entry["group"] for entry in self.external.values()))
        return {
            "version": module.extras.get("version", usual),
            "operator_codes": [
                {
                    "deprecated_builtin_code": min(code, 127),
                    "custom_code": custom,
                    "version": version,
                    "builtin_code": code,
                }
                for code, custom, version in self.opcodes
            ],
            "subgraphs": [graph.record for graph in graphs],
            "description": module.description,
            "buffers": self._buffers(named.get("NPU_BYTE_CODE")),
            "metadata_buffer": listed or None,
            "metadata": entries or None,
            "signature_defs": [
                {
                    "inputs": graphs[self.graph_indices[graph]].ports(inputs),
                    "outputs": graphs[self.graph_indices[graph]].ports(outputs),
                    "signature_key": key,
                    "subgraph_index": self.graph_indices[graph],
                }
                for key, graph, inputs, outputs in module.signatures
            ]
            or None,
            "external_buffer_groups": [{"name": name} for name in groups] or None,
            "external_buffers": [
                {**e, "group": groups.index(e["group"])} for e in self.external.values()
            ]
            or None,
        }

    def _buffers(self, listing: Any) -> list[Record]:
        """Lay out the payloads. Inline buffers go first, as 32-bit offsets must reach them."""
        records: list[Record] = [{} for _ in self.buffers]
        places = {}
        for index, (blob, outside) in enumerate(self.buffers):
            if blob is not None and not outside:
                places[index] = len(self.payloads)
                records[index]["data"] = DeferredVector(self._append(blob) - 4)
        for record, (blob, outside) in zip(records, self.buffers, strict=True):
            if blob is not None and outside:
                record.update(offset=self._position(blob), size=blob.size)
        for record, node in self.needs_relocation:
            options = record.pop("custom_options")
            if bytecode := node.extras.get("bytecode"):
                options = trailer.relocated_dispatch_options(options, self._position(bytecode))
            if node.extras.get("large_custom_options"):
                record["large_custom_options_offset"] = self._position(Blob(options))
                record["large_custom_options_size"] = len(options)
            else:
                record["custom_options"] = options
        if listing and (bytecode := self.module.extras.get("bytecode")):
            text, start = self.payloads[places[listing]]
            self.payloads[places[listing]] = (
                trailer.relocated_listing(text, self._position(bytecode)),
                start,
            )
        return records


class _GraphWriter:
    def __init__(self, file: _Writer, graph: Graph) -> None:
        self.file, self.graph = file, graph
        self.habits = file.module.extras.get("habits", ())
        self.axis_sizes = placeholders(graph.inputs)
        self.info = own_metadata.SubgraphInfo(graph.attributes, {})
        self.plain_records: dict[object, tuple[Record, bool]] = {}
        order = graph.ordered()
        operators = [node for node in order if node.code]
        tensors = self._number_tensors(order)
        sources = [node.extras.get("operator_slot") for node in operators]
        slots = [subject.extras.get("tensor_slot") for subject in tensors]
        counts = graph.extras.get("slots", (-1, -1))
        self.renumbering = index_metadata.Renumbering(
            sources,
            untouched=sources == list(range(counts[0]))
            and all("version" in node.extras for node in operators)
            and (slots == list(range(counts[1])) or not any(slots)),
        )
        public = {self.indices[output]: output for output in reversed(graph.outputs)}
        self.record: Record = {
            "tensors": [self._tensor(s, i, public.get(i)) for i, s in enumerate(tensors)],
            "inputs": [self.indices[node] for node in graph.inputs],
            "outputs": [self.indices[node] for node in graph.outputs],
            "operators": [self._operator(node) for node in operators],
            "name": graph.name or None,
            "debug_metadata_index": graph.extras.get("debug_metadata_index"),
            "data_format": graph.extras.get("data_format"),
        }

    def ports(self, nodes: Mapping[str, Node]) -> list[Record]:
        return [{"name": name, "tensor_index": self.indices[node]} for name, node in nodes.items()]

    def _number_tensors(self, order: list[Node]) -> list[Node | StoredTensor]:
        """Number tensors by first use, so that the same graph always gives the same file."""
        found: dict[int, Node | StoredTensor] = {}
        needed = [o for node in order if node.code for o in (*node.operands, *node.results)]
        unread = [node for node in order if isinstance(node, Leaf)]
        for node in (*self.graph.inputs, *needed, *(o.x for o in self.graph.outputs), *unread):
            if node is not None:
                found[id(node)] = node
        for node in order:
            details = node.type.quantization and node.type.quantization.details
            if details or "intermediates" in node.extras:
                scales = map((details or {}).get, TENSOR_REFERENCES)
                for stored in (*node.extras.get("intermediates", ()), *scales):
                    if stored is not None:
                        found[id(stored)] = stored
        tensors = list(found.values())
        if all("tensor_slot" in subject.extras for subject in tensors):
            tensors.sort(key=lambda subject: subject.extras["tensor_slot"])
        self.stored_indices = {id(subject): index for index, subject in enumerate(tensors)}
        self.indices: dict[Node | None, int] = {None: -1}
        self.indices.update((s, i) for i, s in enumerate(tensors) if isinstance(s, Node))
        self.indices.update((output, self.indices[output.x]) for output in self.graph.outputs)
        return tensors

    def _tensor(self, subject: Node | StoredTensor, index: int, output: Output | None) -> Record:
        name, type, extras = subject.name, subject.type, subject.extras
        data = subject.data if isinstance(subject, _WITH_DATA) else extras.get("data")
        if output is not None and subject not in self.graph.inputs:
            name = output.name or name
            if output.type.dtype is not DType.NONE and (data is None or output.type.static_shape):
                type, extras = output.type, {**extras, "stored_shape": None, **output.extras}
        if not name and not isinstance(subject, StoredTensor) and "unnamed" not in extras:
            name = f"{builtins.type(subject).__name__.lower()}_{index}"
        plain = type.quantization is None and TENSOR_EXTRAS.isdisjoint(extras)
        key = (type.dtype, type.shape) if plain else None
        if key is None or (known := self.plain_records.get(key)) is None:
            record = tensor_record(type, extras, self.habits, self.axis_sizes)
            known = self.plain_records[key] = record, type.static_shape is None
        buffer = self.file.buffer(data, "offset" in extras) if data else None
        record = {**known[0], "name": name or None, "buffer": buffer}
        if known[1]:
            self.info.add(index, name, type)
        if type.quantization and (details := record["quantization"]["details"]):
            for field in TENSOR_REFERENCES:
                if field in details:
                    details[field] = self.stored_indices.get(id(details[field]), -1)
        if external := extras.get("external"):
            self.file.external[external["id"]] = external
            record["external_buffer"] = external["id"]
        return record

    def _operator(self, node: Node) -> Record:
        file, extras = self.file, node.extras
        codes = file.dialect.enums["BuiltinOperator"]
        code = node.builtin_code if isinstance(node, Opaque) else codes.get(node.code)
        if code is None or (code < 0 and file.dialect.format != "circle"):
            raise ModelError.of(
                self.graph.problem(node, f"{file.dialect.title} has no such operator")
            )
        if (version := extras.get("version")) is None:
            version = file.new_version(node)
        opcode = code, node.custom_code if isinstance(node, Custom) else None, version
        inputs = [self.indices[operand] for operand in node.operands]
        least = extras.get("operand_count", node.stored_operands)
        while len(inputs) > least and inputs[-1] < 0 and not node.variadic:
            inputs.pop()
        record: Record = {
            "opcode_index": file.opcodes.setdefault(opcode, len(file.opcodes)),
            "inputs": inputs,
            "outputs": [self.indices[result] for result in node.results],
        }
        for key in _OPERATOR_EXTRAS:
            if key in extras:
                record[key] = extras[key]
        if isinstance(node, Custom):
            record["custom_options"] = node.custom_options
        if "intermediates" in extras:
            record["intermediates"] = [self.stored_indices[id(s)] for s in extras["intermediates"]]
        if options := extras["options"] if "options" in extras else self._options(node):
            second = options["table"] in file.dialect.enums["BuiltinOptions2"]
            record["builtin_options2" if second else "builtin_options"] = options
        if "bytecode" in extras or "large_custom_options" in extras:
            file.needs_relocation.append((record, node))
        return record

    def _options(self, node: Node) -> Record:
        if node.options_table not in self.file.dialect.tables:
            return {}
        options = {"table": node.options_table, **node.stored_options()}
        options.pop("result_count", None)
        indices = self.file.graph_indices
        for name in node.subgraph_options:
            callee = getattr(node, name)
            options[name] = (
                [indices[g] for g in callee] if isinstance(callee, tuple) else indices[callee]
            )
        return options
