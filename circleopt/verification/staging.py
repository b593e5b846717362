"""Getting a model ready for a child process, which is only ever told a path."""

from __future__ import annotations

import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, Self, TypeAlias, TypeVar

from circleopt import files
from circleopt import nodes as op
from circleopt.errors import ModelError
from circleopt.graph import Graph
from circleopt.module import Format, Module, Signature
from circleopt.nodes import Const, Input, Output
from circleopt.types.blob import map_file
from circleopt.types.dtype import Array
from circleopt.types.limits import MAX_RUN_TENSOR_BYTES
from circleopt.verification import engines
from circleopt.verification.child import Child, RunError
from circleopt.verification.engines import Call, Runtime

Source: TypeAlias = Module | files.Path
Random: TypeAlias = op.RandomUniform | op.RandomStandardNormal | op.Multinomial
Result = TypeVar("Result")

BASE_SECONDS = 120
BYTES_PER_SECOND = 5e6  # a large model gets more time


class Entry(NamedTuple):
    """A way to call a model: its main graph by position, or a signature by name."""

    signature: str | None
    graph: Graph
    inputs: list[tuple[str, Input]]
    outputs: list[tuple[str, Output]]

    @classmethod
    def main(cls, module: Module) -> Entry:
        graph = module.main
        inputs = [(node.name, node) for node in graph.inputs]
        return cls(None, graph, inputs, [(node.name, node) for node in graph.outputs])

    @classmethod
    def of(cls, signature: Signature) -> Entry:
        key, graph, inputs, outputs = signature
        return cls(key, graph, sorted(inputs.items()), sorted(outputs.items()))

    @property
    def title(self) -> str:
        return "the main graph" if self.signature is None else f"signature {self.signature!r}"

    def call(self, inputs: Sequence[Array]) -> Call:
        names = ([name for name, _ in side] for side in (self.inputs, self.outputs))
        return Call(inputs, self.signature, *names)


class Model:
    """A module, and the files that runtimes are given for it. An ONNX file has no module."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.module: Module | None = None
        self.path: str | None = None
        """The user's own file, if runtimes can be given that."""
        self.runtime = engines.BUILTIN
        self.onnx_operators: set[str] = set()
        self.onnx_in_float16 = False
        self.draws = True
        """Whether random operators draw numbers; against an ONNX file they give a constant."""
        if isinstance(source, Module):
            source.gather_graphs()
            self.module = source
        elif (format := files.format_of(source)) == "onnx":
            self._read_onnx(source)
            self.path, self.runtime = os.path.abspath(source), engines.ONNX
        else:
            self.module = files.load(source)
            # A file's own bytes, so that a fault of our reader or writer cannot hide on both sides.
            if format == "tflite" and not _random_operators(self.module):
                self.path = os.path.abspath(source)

    def _read_onnx(self, path: files.Path) -> None:
        from onnx import TensorProto

        from circleopt.formats.onnx.model import parse
        from circleopt.formats.onnx.order import all_nodes

        with files.blaming(path):
            graph = parse(map_file(path)).graph  # a broken file is bad input
        nodes = list(all_nodes(graph.node))
        self.onnx_operators = {node.op_type for node in nodes}
        self.onnx_in_float16 = TensorProto.FLOAT16 in {
            *(port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)),
            *(each.i for node in nodes for each in node.attribute if each.name == "to"),
        }

    @cached_property
    def size(self) -> int:
        if isinstance(self.source, Module):
            nodes = (node for graph in self.source.graphs for node in graph.nodes)
            return sum(node.data.size for node in nodes if isinstance(node, Const))
        return files.stored_size(self.source)


class Stage:
    """Child processes, and a folder for the files that they run."""

    def __init__(self) -> None:
        self.deadline: float | None = None
        """When a run is cut short, by `time.monotonic`. Without one, each run has its own."""
        self._children: defaultdict[str, Child] = defaultdict(Child)
        self._folder = tempfile.TemporaryDirectory(prefix="circleopt-")
        self._written: dict[Model, dict[tuple[Format, bool], str]] = {}

    def path(self, model: Model, runtime: Runtime = engines.BUILTIN) -> str:
        # onert goes by a file's extension, and the GPU's buffers by a signature's order.
        if model.path and runtime not in (engines.ONERT, engines.GPU):
            return model.path
        assert model.module is not None
        format = model.module.format if runtime == engines.ONERT else "tflite"
        unsigned, written = runtime == engines.GPU, self._written.setdefault(model, {})
        if (format, unsigned) not in written:
            _require_room(model.module.graphs)
            module = _repeatable(model.module, model.draws)
            if unsigned:
                module = module.copy()
                module.signatures.clear()
            try:
                pieces = files.serialize(module, format)
                handle, path = tempfile.mkstemp(f".{format}", dir=self._folder.name)
                with files.blaming(self._folder.name), open(handle, "wb") as file:
                    file.writelines(pieces)
            except ModelError as error:
                raise RunError(f"it has no TFLite form: {error}") from None
            written[format, unsigned] = path
        return written[format, unsigned]

    def discard(self, model: Model) -> None:
        """Remove the files that were written for a model."""
        for path in self._written.pop(model, {}).values():
            os.unlink(path)

    def run(
        self, model: Model, calls: Sequence[Call], runtime: Runtime | None = None
    ) -> list[list[Array]]:
        return self._drive(engines.run, model, calls, runtime or model.runtime)

    def attempt(self, model: Model, calls: Sequence[Call]) -> list[list[Array] | str]:
        """As `run`, but a call that fails gives the runtime's message."""
        return self._drive(engines.attempt, model, calls, model.runtime)

    def _drive(
        self, function: Callable[..., Result], model: Model, calls: Sequence[Call], runtime: Runtime
    ) -> Result:
        if model.path and model.module:
            _require_room(model.module.graphs)
        path = self.path(model, runtime)
        return self.call([path], function, runtime, path, calls, runtime=runtime)

    def call(
        self,
        paths: Sequence[str],
        function: Callable[..., Result],
        *arguments: object,
        runtime: Runtime = engines.BUILTIN,
        extra_seconds: float = 0,
    ) -> Result:
        """Call a function in a runtime's child, with a time limit that suits the files it runs."""
        runtime.require()
        self.require_time()
        limit = time_limit(sum(map(os.path.getsize, paths))) + extra_seconds
        limit = limit if self.deadline is None else self.deadline - time.monotonic()
        # Runtimes of other makers get a process each, so that they cannot harm one another.
        return self._children[runtime.package].call(function, *arguments, seconds=limit)

    def require_time(self) -> None:
        if self.deadline is not None and time.monotonic() >= self.deadline:
            raise RunError("no time was left", timed_out=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children.values():
            child.__exit__()
        self._folder.cleanup()


def time_limit(model_bytes: int) -> int:
    return round(BASE_SECONDS + model_bytes / BYTES_PER_SECOND)


def _require_room(graphs: Sequence[Graph]) -> None:
    for node in (node for graph in graphs for node in graph.nodes):
        stored = isinstance(node, Const | op.Encoded)
        if not stored and node.type.byte_count() > MAX_RUN_TENSOR_BYTES:
            limit = f"{MAX_RUN_TENSOR_BYTES >> 30} GiB"
            raise RunError(f"a tensor of {node.type} is past the limit of {limit} for running")


def _random_operators(module: Module) -> list[Random]:
    return [node for graph in module.graphs for node in graph.nodes if isinstance(node, Random)]


def _repeatable(module: Module, draws: bool) -> Module:
    """The module with a seed, or a constant, for each random operator that has neither."""
    if all(draws and (node.seed or node.seed2) for node in _random_operators(module)):
        return module
    module = module.copy()  # which also lists the nodes in execution order
    for seed, node in enumerate(_random_operators(module), 1):
        assert node.graph is not None
        if not draws and isinstance(node, op.RandomStandardNormal):
            node.graph.replace(node, op.Fill(node.shape, Const(engines.STAND_IN), type=node.type))
        elif node.seed == node.seed2 == 0:
            node.graph.replace(node, node.with_fields(seed=seed, type=node.type))
    return module
