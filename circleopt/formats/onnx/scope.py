"""Going through an ONNX graph or function: checking each node, and lowering or expanding it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto, helper

from circleopt.builder.eager import F32, OTHER_FLOATS
from circleopt.errors import ModelError, ShapeError, printable
from circleopt.formats.onnx import operators  # noqa: F401
from circleopt.formats.onnx.conversion import Conversion
from circleopt.formats.onnx.fusions import fused
from circleopt.formats.onnx.order import all_nodes, label, needed, quoted
from circleopt.formats.onnx.refusals import Abandoned, Failure, NotKnown, StandIn, no_lowering
from circleopt.formats.onnx.table import CONTRIB, Call, Definition, Value, definition, plain_value
from circleopt.formats.onnx.tails import with_tail_moved
from circleopt.formats.onnx.tensors import ELEMENT_TYPES, type_name
from circleopt.nodes import Node
from circleopt.types import DType

OLDEST_OPSET = 7
MAX_DEPTH = 64  # of functions and subgraphs within each other

# onnxruntime had these before ONNX did. They are read as ONNX defines them in this opset.
_ADOPTED = {
    ("", "LayerNormalization"): 17,
    ("com.microsoft", "QuantizeLinear"): 21,
    ("com.microsoft", "DequantizeLinear"): 21,
    ("com.microsoft", "Trilu"): 14,
    ("com.microsoft", "GridSample"): 16,
}
_MAX_MOVED_TAILS = 256  # each may double the work


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class Scope(NamedTuple):
    """The values that names stand for, in a graph or in one call of a function."""

    conversion: Conversion
    opsets: Mapping[str, int]
    values: ChainMap[str, Value]
    arguments: Mapping[str, AttributeProto] = {}
    """The attributes that the function was called with."""
    prefix: str = ""
    depth: int = 0

    def graph(self, graph: GraphProto, given: Mapping[str, Value]) -> list[Value]:
        """The outputs of a graph within this scope, if the `given` names have these values."""
        inner = self._replace(values=self.values.new_child(dict(given)), depth=self.depth + 1)
        stored: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        stored.update((tensor.values.name, tensor) for tensor in graph.sparse_initializer)
        for name in stored.keys() - given.keys():
            inner._bind(name, self.conversion.store.constant(stored[name]))
        return inner._run(fused(graph.node), [output.name for output in graph.output])

    def _bind(self, name: str, value: Value) -> None:
        self.values[name] = value
        if isinstance(value, Node):
            self.conversion.names.setdefault(value, f"{self.prefix}{name}")

    def _run(self, nodes: Sequence[NodeProto], outputs: Sequence[str]) -> list[Value]:
        if self.depth > MAX_DEPTH:
            raise ModelError(f"functions and subgraphs are nested more than {MAX_DEPTH} deep")
        steps = needed(nodes, outputs, self.values)
        read = {*outputs, *(name for _, names in steps for name in names)}
        lost = {name for name in read if isinstance(self.values.get(name), StandIn)}
        failures = self.conversion.failures
        for position, (node, names) in enumerate(steps):
            before, doubtful = len(failures), not lost.isdisjoint(names)
            results = self._attempt(node, [name in read for name in node.output])
            if results is not None and not doubtful and self._mixes_ranks(node, results):
                later = [each for each, _ in steps[position + 1 :]]
                if moved := with_tail_moved(node, later, outputs):
                    self.conversion.moved_tails += 1
                    values = self._run(moved, outputs)
                    break
            if doubtful and results is None:
                failures[before:] = [f for f in failures[before:] if not f.depends_on_types]
                self._survey(node)
            if doubtful or results is None:
                lost.update(node.output)
            for index, name in enumerate(node.output):
                if name in read:
                    operands = map(self.values.get, node.input)
                    value = results[index] if results else self.conversion.stand_in(name, operands)
                    self._bind(name, value)
        else:
            values = [self.values[name] for name in outputs]
        if lost:
            raise Abandoned
        return values

    def _attempt(self, node: NodeProto, wanted: list[bool]) -> Sequence[Any] | None:
        """The node's results, or None once the reasons against it are recorded."""
        try:
            results = self._node(node, wanted)
            for index, used in enumerate(wanted):
                if used and (index >= len(results) or results[index] is None):
                    raise ModelError(f"its output {index} is not supported")
            return results
        except Abandoned:
            pass
        except ModelError as error:
            self._fail(node, error)
        except (ArithmeticError, LookupError, ValueError) as error:
            reason = f"its inputs and attributes do not suit each other ({printable(str(error))})"
            self._fail(node, NotKnown(reason))
        return None

    def _mixes_ranks(self, node: NodeProto, results: Sequence[Any]) -> bool:
        mixes = node.op_type == "If" and any(
            isinstance(x, Node) and x.type.rank is None for x in results
        )
        return mixes and self.conversion.moved_tails < _MAX_MOVED_TAILS

    def _fail(self, node: NodeProto, error: ModelError) -> None:
        op_type = ".".join(map(str, filter(None, [_domain(node.domain), node.op_type]))) or "?"
        self.conversion.failures.append(Failure(op_type, error, self.prefix + label(node)))

    def _survey(self, root: NodeProto) -> None:
        """Report missing lowerings, within a node whose inputs are too little known to lower it."""
        for node in all_nodes([root]):
            if function := self.conversion.function(node):
                inner = self._replace(opsets={**self.opsets, **opsets_of(function)})
                for each in function.node:
                    inner._survey(each)
            elif self._definition(node) is None:
                self._fail(node, no_lowering(_domain(node.domain)))

    def _definition(self, node: NodeProto) -> Definition | None:
        domain = _domain(node.domain)
        found = definition(node.op_type, self.opsets.get(domain, 0), domain)
        if (domain, node.op_type) in _ADOPTED and not found:
            found = definition(node.op_type, _ADOPTED[domain, node.op_type], "")
        found = found or CONTRIB.get((domain, node.op_type))
        return found if found and (found.has_body or found.lowering) else None

    def _node(self, node: NodeProto, wanted: list[bool]) -> Sequence[Any]:
        inputs = [self.values[name] if name else None for name in node.input]
        attributes = {
            attribute.name: self.arguments.get(attribute.ref_attr_name, attribute)
            for attribute in node.attribute
            if not attribute.ref_attr_name or attribute.ref_attr_name in self.arguments
        }
        if function := self.conversion.function(node):
            return self._call(function, node, inputs, attributes, wanted)
        if (found := self._definition(node)) is None:
            raise no_lowering(_domain(node.domain))
        _check_attributes(found, attributes)
        dtypes = _check_inputs(found, inputs)
        if not (entry := found.lowering):
            return self._expand(found, node, inputs, attributes, wanted)
        settings = {name: plain_value(a) for name, a in {**found.defaults, **attributes}.items()}
        if not entry.any_type:
            if DType.FLOAT64 in dtypes.values():
                self.conversion.note_float64()
            keep = entry.quantized
            inputs = [self.conversion.plain(x, keep) if isinstance(x, Node) else x for x in inputs]
        made = entry.lower(Call(node, found, inputs, settings, wanted, self))
        results = made if isinstance(made, list) else [made]
        for index, result in enumerate(results):
            if isinstance(result, Node):
                self.conversion.unknown_sizes.name(result)
            dtype = dtypes.get(found.outputs[min(index, len(found.outputs) - 1)].type_str)
            if dtype in OTHER_FLOATS and isinstance(result, Node) and result.type.dtype is F32:
                results[index] = self.conversion.declared_as(result, dtype)
        return results

    def _call(
        self,
        function: FunctionProto,
        node: NodeProto,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, AttributeProto],
        wanted: Sequence[bool],
    ) -> list[Value | None]:
        given = {name: x for name, x in zip(function.input, inputs, strict=False) if x is not None}
        inner = Scope(
            self.conversion,
            {**self.opsets, **opsets_of(function)},
            ChainMap(given),
            {**{default.name: default for default in function.attribute_proto}, **attributes},
            f"{self.prefix}{label(node)}/",
            self.depth + 1,
        )
        body = _without(function.node, set(function.input) - given.keys())
        outputs = [name for name, used in zip(function.output, wanted, strict=False) if used]
        results = dict(zip(outputs, inner._run(body, outputs), strict=True))
        return [results.get(name) for name in function.output]

    def _expand(
        self,
        found: Definition,
        node: NodeProto,
        inputs: Sequence[Value | None],
        attributes: Mapping[str, AttributeProto],
        wanted: Sequence[bool],
    ) -> list[Value | None]:
        """Lower an operator as the function that ONNX defines it by."""
        body = _function_body(found, self.opsets[_domain(node.domain)], node, inputs, attributes)
        failures = self.conversion.failures
        before = len(failures)
        try:
            return self._call(body, node, inputs, {**found.defaults, **attributes}, wanted)
        except Abandoned:
            first = failures[before]
            del failures[before:]
            raise type(first.error)(f"its definition uses {first.op_type}: {first.error}") from None


def _check_attributes(found: Definition, attributes: Mapping[str, AttributeProto]) -> None:
    for name, attribute in attributes.items():
        if name not in found.attributes:
            raise ModelError(f"version {found.version} of it has no attribute {quoted(name)}")
        if attribute.type != int(found.attributes[name].type):
            raise ModelError(
                f"its attribute {name!r} must be of type {found.attributes[name].type.name}"
            )
    for name, formal in found.attributes.items():
        if formal.required and name not in attributes:
            raise ModelError(f"its attribute {name!r} is missing")


def _check_inputs(found: Definition, inputs: Sequence[Value | None]) -> dict[str, DType]:
    """Returns the dtype that each of the definition's type variables stands for."""
    if not found.schema.min_input <= len(inputs) <= found.schema.max_input:
        raise ModelError(f"it cannot have {len(inputs)} inputs")
    dtypes: dict[str, DType] = {}
    for index, value in enumerate(inputs):
        position = min(index, len(found.inputs) - 1)
        formal = found.inputs[position]
        if value is None and formal.option.name == "Single":
            raise ModelError(f"its input {formal.name!r} is missing")
        if isinstance(value, Node) and formal.is_homogeneous:
            dtype = value.type.dtype
            name = type_name(ELEMENT_TYPES[dtype])
            if f"tensor({name})" not in found.types[position]:
                raise ShapeError(f"its input {formal.name!r} cannot be of type {name}")
            if dtypes.setdefault(formal.type_str, dtype) is not dtype:
                raise ShapeError(f"its inputs are {dtypes[formal.type_str]} and {dtype} at once")
    return dtypes


def _without(nodes: Iterable[NodeProto], absent: set[str]) -> list[NodeProto]:
    """A function's nodes, for a call that leaves out some inputs."""
    if not absent:
        return list(nodes)
    copies = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
    for node in all_nodes(copies):
        node.input[:] = ["" if name in absent else name for name in node.input]
    return copies


def _function_body(
    found: Definition,
    opset: int,
    node: NodeProto,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, AttributeProto],
) -> FunctionProto:
    def nearest(versions: list[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    schema, function = found.schema, FunctionProto()
    if schema.has_function:
        version = nearest(schema.function_opset_versions)
        function.ParseFromString(schema.get_function_with_opset_version(version))
        return function
    resolved = NodeProto(op_type=node.op_type, input=node.input, output=node.output)
    for name, attribute in attributes.items():
        resolved.attribute.append(attribute)
        resolved.attribute[-1].name = name
    try:
        body = schema.get_context_dependent_function_with_opset_version(
            nearest(schema.context_dependent_function_opset_versions),
            resolved.SerializeToString(),
            [_type_proto(value).SerializeToString() for value in inputs],
        )
    except Exception as error:  # of whatever class the C++ binding has for it
        raise ModelError(f"ONNX does not define it so: {printable(str(error))}") from None
    if not body:
        raise ModelError("ONNX does not define it for these inputs and attributes")
    function.ParseFromString(body)
    return function


def _type_proto(value: Value | None) -> TypeProto:
    if not isinstance(value, Node):
        return TypeProto()
    sizes = value.type.shape
    shape = None if sizes is None else [size if isinstance(size, int) else None for size in sizes]
    return helper.make_tensor_type_proto(ELEMENT_TYPES[value.type.dtype], shape)
