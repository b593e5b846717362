"""Getting a model ready for the child process, which is only ever told a path."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeAlias, TypeVar

from circleopt import files
from circleopt import nodes as op
from circleopt.errors import ModelError
from circleopt.graph import Graph
from circleopt.module import Module, Signature
from circleopt.nodes import Const, Input, Node, Output
from circleopt.types.blob import map_file
from circleopt.types.dtype import Array
from circleopt.types.limits import MAX_RUN_TENSOR_BYTES
from circleopt.verification import engines
from circleopt.verification.child import Child, RunError
from circleopt.verification.engines import Call

Source: TypeAlias = Module | files.Path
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
    """A module, and the file that a runtime is given for it. An ONNX file has no module."""

    def __init__(self, source: Source) -> None:
        self.module: Module | None = None
        self.path: str | None = None
        self.unshared = False
        """Whether to give each tensor memory of its own, which a large model may not have."""
        if isinstance(source, Module):
            source.gather_graphs()
            self.module = source
            return
        if (format := files.format_of(source)) == "onnx":
            from circleopt.formats.onnx.model import parse

            with files.blaming(source):
                parse(map_file(source))  # a broken file is bad input, not a model that won't run
        else:
            self.module = files.load(source)
        # A file's own bytes, so that a fault of our reader or writer cannot hide on both sides.
        if self.module is None or (format == "tflite" and not _unseeded(self.module)):
            self.path = os.path.abspath(source)


class Stage:
    """A child process, and a folder for the files that it runs."""

    def __init__(self) -> None:
        self._child = Child()
        self._folder = tempfile.TemporaryDirectory(prefix="circleopt-")

    def path(self, model: Model) -> str:
        if model.path is None:
            assert model.module is not None
            try:
                pieces = files.serialize(_seeded(model.module), "tflite")
                handle, path = tempfile.mkstemp(".tflite", dir=self._folder.name)
                with files.blaming(self._folder.name), open(handle, "wb") as file:
                    file.writelines(pieces)
            except ModelError as error:
                raise RunError(f"it has no TFLite form: {error}") from None
            model.path = path
        return model.path

    def discard(self, model: Model) -> None:
        """Remove the file that was written for a model, if one was."""
        if model.path and os.path.dirname(model.path) == self._folder.name:
            os.unlink(model.path)
            model.path = None

    def run(self, model: Model, calls: Sequence[Call]) -> list[list[Array]]:
        if model.module is None:
            return self.call([model], engines.run_onnx, self.path(model), calls)
        return self.call([model], engines.run_litert, self.path(model), calls, model.unshared)

    def call(
        self,
        models: Sequence[Model],
        function: Callable[..., Result],
        *arguments: object,
        extra_seconds: float = 0,
    ) -> Result:
        """Call a function in the child, with a time limit that suits the models it runs."""
        for model in models:
            _require_room(model.module.graphs if model.module else ())
        size = sum(os.path.getsize(self.path(model)) for model in models)
        limit = round(BASE_SECONDS + size / BYTES_PER_SECOND + extra_seconds)
        return self._child.call(function, *arguments, seconds=limit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.__exit__()
        self._folder.cleanup()


def _require_room(graphs: Sequence[Graph]) -> None:
    for node in (node for graph in graphs for node in graph.nodes):
        stored = isinstance(node, Const | op.Encoded)
        if not stored and node.type.byte_count() > MAX_RUN_TENSOR_BYTES:
            limit = f"{MAX_RUN_TENSOR_BYTES >> 30} GiB"
            raise RunError(f"a tensor of {node.type} is past the limit of {limit} for running")


def _unseeded(module: Module) -> list[Node]:
    return [
        node
        for graph in module.graphs
        for node in graph.nodes
        if isinstance(node, op.RandomUniform | op.RandomStandardNormal | op.Multinomial)
        and node.seed == node.seed2 == 0
    ]


def _seeded(module: Module) -> Module:
    """The module with seeds for the random operators that would draw their own on each run."""
    if not _unseeded(module):
        return module
    module = module.copy()  # which also lists the nodes in execution order
    for seed, node in enumerate(_unseeded(module), 1):
        assert node.graph is not None
        node.graph.replace(node, node.with_fields(seed=seed, type=node.type))
    return module
