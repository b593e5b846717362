"""A Graph is the only thing that changes a node."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from circleopt.errors import ModelError, Problem, UsageError, suggestion
from circleopt.nodes import Const, Input, Multiple, Node, Out, Output
from circleopt.nodes.base import unattached
from circleopt.types import Blob, Dim, DType, Type

PROTECTING_ATTRIBUTES = ("compiler", "external_symbol", "skip_optimization")

STEM_LENGTH = 32  # for naming new tensors; converters write names of hundreds of bytes


class FunctionType(NamedTuple):
    inputs: tuple[Type, ...]
    outputs: tuple[Type, ...]


class Graph:
    """A function from inputs to outputs.

    It holds all that the outputs need, and the nodes in `keep`: statements such as
    AssignVariable, which nothing reads. Operators run in the order of `keep`, if given.
    """

    def __init__(
        self,
        inputs: Iterable[Input],
        outputs: Iterable[Node],
        *,
        name: str = "main",
        attributes: Mapping[str, Any] | None = None,
        keep: Iterable[Node] = (),
    ) -> None:
        self.name = name
        self.attributes = dict(attributes or {})
        self.extras: dict[str, Any] = {}
        self.module: Any = None  # the Module that lists it, if any
        self.inputs = tuple(inputs)
        self.outputs = tuple(
            node if isinstance(node, Output) else Output(node, name=node.name) for node in outputs
        )
        self.nodes: dict[Node, None] = {}
        self.constants: dict[Blob, list[Const]] = {}
        """The constants that hold each buffer."""
        self._journals: list[list[Node]] = []
        self._names: set[str] | None = None
        self._last_suffix = 0
        self._order: list[Node] | None = None
        roots = [*self.inputs, *keep, *self.outputs]
        if taken := [node for node in roots if node.graph is not None]:
            raise UsageError(f"{taken[0]} is in another graph; copy that with with_fields()")
        for position, node in enumerate(list(unattached(roots))):
            self._attach(node, position)
        declared = set(self.inputs)
        if stray := [n for n in self.nodes if isinstance(n, Input) and n not in declared]:
            raise UsageError(f"{stray[0]} is not among the inputs of graph {name!r}")

    @property
    def type(self) -> FunctionType:
        return FunctionType(
            tuple(node.type for node in self.inputs),
            tuple(n.x.type if n.type.dtype is DType.NONE else n.type for n in self.outputs),
        )

    @property
    def protected(self) -> bool:
        """Whether an attribute tells passes to leave this graph alone."""
        return any(self.attributes.get(key) not in (None, False) for key in PROTECTING_ATTRIBUTES)

    @property
    def callees(self) -> list[Graph]:
        return [callee for n in self.nodes if n.subgraph_options for callee in n.subgraphs]

    @property
    def has_effects(self) -> bool:
        for graph in reachable_graphs([self]):
            for node in graph.nodes:
                if node.has_effects or "is_variable" in node.extras:
                    return True
        return False

    def ordered(self) -> list[Node]:
        """Every node after its operands, and otherwise by position."""
        if self._order is None:
            self._order = self._sorted()
        return list(self._order)

    def _sorted(self) -> list[Node]:
        by_position = sorted(self.nodes, key=attrgetter("position"))
        stateful = [node for node in by_position if node.code and node.stateful]
        previous = {later: earlier for earlier, later in pairwise(stateful)}
        order: list[Node] = []
        placed: set[Node | None] = {None}
        entered: set[Node] = set()
        stack = by_position[::-1]
        while stack:
            node = stack.pop()
            if node in placed:
                continue
            if placed.issuperset(node.operands) and previous.get(node) in placed:
                placed.add(node)
                order.append(node)
            elif node in entered:
                raise ModelError.of(self.problem(node, "it depends on its own result"))
            else:
                entered.add(node)
                stack += [x for x in (node, *node.operands[::-1], previous.get(node)) if x]
        return order

    def operators(self) -> list[Node]:
        """The operators in the order in which they run."""
        return [node for node in self.ordered() if node.code]

    def with_fields(self, **changes: Any) -> Graph:
        """This graph if nothing differs; otherwise a copy that shares only the weights.

        The fields are `name`, `attributes`, `inputs` and `outputs`.
        """
        fields = {key: getattr(self, key) for key in ("name", "attributes", "inputs", "outputs")}
        if unknown := changes.keys() - fields.keys():
            key = min(unknown)
            raise UsageError(f"Graph has no field {key!r}{suggestion(key, fields)}")
        changed = {**fields, **changes}
        changed.update(inputs=tuple(changed["inputs"]), outputs=tuple(changed["outputs"]))
        return self if changed == fields else self._copy(object.__new__(Graph), {}, **changed)

    def copy(self, twins: Mapping[Graph, Graph] | None = None) -> Graph:
        """A copy that shares only the weights.

        `twins` has a blank Graph to stand for this one, and one for each of its callees.
        """
        twin = twins[self] if twins else object.__new__(Graph)
        return self._copy(twin, twins or {}, self.name, self.attributes, self.inputs, self.outputs)

    def problem(self, node: Node, *reasons: str) -> Problem:
        """`reasons`, placed at `node`. This sorts the graph; `locator` does so once for many."""
        return self.locator()(node, reasons)

    def locator(self) -> Callable[[Node, Iterable[str]], Problem]:
        graphs = self.module.graphs if self.module else []
        subgraph = graphs.index(self) if self in graphs else None
        by_position = sorted((n for n in self.nodes if n.code), key=attrgetter("position"))
        indices = {node: index for index, node in enumerate(by_position)}

        def locate(node: Node, reasons: Iterable[str]) -> Problem:
            op = node.op if isinstance(node, Out) else node
            name = next((n.name for n in (node, *node.results) if n.name), None)
            return Problem(tuple(reasons), subgraph, indices.get(op), op.code or None, name)

        return locate

    # Changing the graph

    def add(self, *roots: Node, position: int, stem: str = "") -> list[Node]:
        """Take in `roots` and what they need; with a `stem`, name the new tensors apart."""
        added = list(unattached(roots))
        for node in added:
            if stem and not isinstance(node, Multiple):
                vars(node)["name"] = self._fresh_name(node.name or stem)
            self._attach(node, position)
        return added

    def replace(self, old: Node, *new: Node) -> None:
        """Let all that read the results of `old` read `new`, and erase what that leaves dead.

        A new node takes over the name and provenance of the result that it stands for.
        """
        pairs = list(zip(old.results, new, strict=True))
        readers = [list(result.uses) for result, _ in pairs]
        replacements = {
            replacement: result
            for result, replacement in reversed(pairs)
            if replacement.graph is None
        }
        stem = next((result.name for result in old.results if result.name), old.code.lower())
        added = self.add(*new, position=old.position, stem=stem[-STEM_LENGTH:])
        if provenance := {k: v for k, v in old.extras.items() if k == "operator_slot"}:
            for node in added:
                if node.code:
                    vars(node)["extras"] = {**node.extras, **provenance}
        still_read = {operand for node in added for operand in node.operands}
        for replacement, result in replacements.items():
            if result not in still_read:
                ranges = {k: v for k, v in result.extras.items() if k in ("min", "max")}
                vars(replacement)["name"] = result.name or replacement.name
                vars(replacement)["extras"] = (
                    {**replacement.extras, **ranges} if ranges else replacement.extras
                )
        for (_, replacement), uses in zip(pairs, readers, strict=True):
            for user, index in uses:
                self.set_operand(user, index, replacement)
        if not any(result.uses for result in old.results) and not isinstance(old, Input | Out):
            self.erase(old)
        self.erase_dead([old, *new])

    def replace_all_uses(self, old: Node, new: Node) -> None:
        """Let all that read `old` read `new`, which may itself read `old`. Nothing is erased."""
        uses = list(old.uses)
        self.add(new, position=old.position)
        for user, index in uses:
            if user is not new:
                self.set_operand(user, index, new)

    def set_operand(self, node: Node, index: int, operand: Node | None) -> None:
        previous = node.operands[index]
        if operand is previous:
            return
        if operand is not None:
            if operand.graph is not self:
                self.add(operand, position=node.position)
                self._own(operand)
            operand.uses[node, index] = None
        if previous is not None:
            del previous.uses[node, index]
            self._note_lost_use(previous)
        self._order = None
        _set_operands(node, (*node.operands[:index], operand, *node.operands[index + 1 :]))
        self._note(node, *([operand] if operand else ()))

    def set_type(self, node: Node, type: Type, content: tuple[Dim, ...] | None = None) -> bool:
        """Set the type of `node`; returns whether it changed."""
        if type == node.type and content == node.content:
            return False
        vars(node).update(type=type, content=content)
        self._note(node, *node.users)
        return True

    def describe(self, node: Node, **fields: Any) -> None:
        """Set a node's `name` or `extras`, neither of which changes what it computes."""
        if unknown := fields.keys() - {"name", "extras"}:
            raise UsageError(f"describe() cannot set {min(unknown)!r}")
        vars(node).update(fields)
        self._names = None

    def reorder(self, operators: Sequence[Node]) -> None:
        """Run the operators in this order, which has them all, each after its operands."""
        for node in self.nodes:
            node.position = len(operators) if isinstance(node, Output) else -1
        for position, operator in enumerate(operators):
            for node in (operator, *operator.results):
                node.position = position
        self._order = None

    def set_interface(self, inputs: Iterable[Input], outputs: Iterable[Output]) -> None:
        """Change what the graph takes and gives. Old inputs go once nothing reads them."""
        before = (*self.outputs, *self.inputs)
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.add(*self.inputs, position=-1)
        self.add(*self.outputs, position=max((n.position for n in self.nodes), default=0))
        for node in before:
            if node not in self.inputs and node not in self.outputs and not node.uses:
                self.erase(node)

    def erase(self, node: Node) -> None:
        """Remove a node that nothing reads, stateful or not, and what only it needed."""
        self.erase_dead(self._detach(node))

    def erase_dead(self, candidates: Iterable[Node] | None = None) -> bool:
        """Remove the nodes, among `candidates` or all, that neither matter nor are read."""
        size = len(self.nodes)
        stack = list(self.nodes if candidates is None else candidates)
        while stack:
            if (node := stack.pop()).uses and not isinstance(node, Multiple):
                continue
            node = node.op if isinstance(node, Out) else node
            if node.graph is not self or isinstance(node, Input | Output):
                continue
            if not any(result.uses for result in node.results) and not (
                node.code and node.stateful
            ):
                stack += self._detach(node)
        return len(self.nodes) < size

    def checkpoint(self) -> Callable[[], None]:
        """A function that puts the graph and its very nodes back as they are now."""
        nodes = {node: (dict(vars(node)), dict(node.uses)) for node in self.nodes}
        fields = self.inputs, self.outputs, self._last_suffix

        def restore() -> None:
            for node in self.nodes:
                node.graph = None
            self.inputs, self.outputs, self._last_suffix = fields
            self.nodes, self.constants = dict.fromkeys(nodes), {}
            self._names = self._order = None
            for node, (state, uses) in nodes.items():
                vars(node).clear()
                vars(node).update(state, uses=dict(uses))
                if isinstance(node, Const):
                    self.constants.setdefault(node.data, []).append(node)

        return restore

    @contextmanager
    def journal(self) -> Iterator[list[Node]]:
        """A list to which every node is appended that a change may have given work."""
        entries: list[Node] = []
        self._journals.append(entries)
        try:
            yield entries
        finally:
            self._journals.pop()

    def _note(self, *nodes: Node) -> None:
        for journal in self._journals:
            journal += nodes

    def _note_lost_use(self, node: Node) -> None:
        if len(node.uses) == 1:  # many rewrites wait for an operand to have one reader
            self._note(node, next(iter(node.uses))[0])

    def _own(self, node: Node) -> None:
        if node.graph is not self:
            raise UsageError(f"{node} belongs to another graph")

    def _attach(self, node: Node, position: int) -> None:
        node.graph, node.position, self._order = self, position, None
        self.nodes[node] = None
        if isinstance(node, Const):
            self.constants.setdefault(node.data, []).append(node)
        for index, operand in enumerate(node.operands):
            if operand is not None:
                self._own(operand)
                operand.uses[node, index] = None
        self._note(node)

    def _detach(self, node: Node) -> list[Node]:
        self._order = None
        for gone in (*node.results, node) if isinstance(node, Multiple) else (node,):
            gone.graph = None
            del self.nodes[gone]
        if isinstance(node, Const):
            self.constants[node.data].remove(node)
            if not self.constants[node.data]:
                del self.constants[node.data]
        operands = []
        for index, operand in enumerate(node.operands):
            if operand is not None:
                del operand.uses[node, index]
                self._note_lost_use(operand)
                operands.append(operand)
        self._note(node)
        return operands

    def _fresh_name(self, like: str) -> str:
        if self._names is None:
            self._names = {node.name for node in self.nodes}
        stem, _, suffix = like.rpartition("~")
        stem, name = stem if suffix.isdigit() and stem else like, like
        while name in self._names:
            self._last_suffix += 1
            name = f"{stem}~{self._last_suffix}"
        self._names.add(name)
        return name

    def _copy(
        self,
        graph: Graph,
        subgraphs: Mapping[Graph, Graph],
        name: str,
        attributes: Mapping[str, Any],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
    ) -> Graph:
        """Make `graph` a copy of what lies between these nodes, calling the given `subgraphs`."""
        copies: dict[Node | None, Any] = {None: None}
        for node in inputs:
            copies[node] = Input(name=node.name, type=node.type, extras=node.extras)
        originals = [*self.ordered(), *unattached(outputs)]
        if (tuple(inputs), tuple(outputs)) != (self.inputs, self.outputs):
            needed = _needed([*outputs, *(n for n in self.nodes if n.code and n.stateful)], inputs)
            originals = [node for node in originals if node in needed]
        for node in originals:
            if node not in copies:
                copies[node] = copy_node(node, copies, subgraphs)
        Graph.__init__(
            graph,
            [copies[node] for node in inputs],
            [copies[node] for node in outputs],
            name=name,
            attributes=attributes,
            keep=[copies[node] for node in originals],
        )
        graph.extras = dict(self.extras)
        return graph

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {sum(bool(n.code) for n in self.nodes)} operators>"


def reachable_graphs(roots: Iterable[Graph]) -> list[Graph]:
    """`roots`, and every graph that they call, directly or not."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for graph in found:
        found += [callee for callee in dict.fromkeys(graph.callees) if callee not in seen]
        seen.update(found[len(seen) :])
    return found


def _needed(roots: list[Node], boundary: Iterable[Node]) -> set[Node]:
    needed = set(boundary)
    while roots:
        if (node := roots.pop()) not in needed:
            needed.add(node)
            roots += [operand for operand in node.operands if operand is not None]
    return needed


def _set_operands(node: Node, operands: tuple[Node | None, ...]) -> None:
    named: list[Any] = list(operands)
    if node.variadic:
        fixed = len(node.operand_names) - 1
        named[fixed:] = [operands[fixed:]]
    vars(node).update(zip(node.operand_names, named, strict=True), operands=operands)


def copy_node(
    node: Node, copies: Mapping[Node | None, Any], subgraphs: Mapping[Graph, Graph]
) -> Node:
    """The same node in no graph, reading the `copies` of its operands."""
    state = {key: value for key, value in vars(node).items() if key not in ("graph", "results")}
    copy = (
        copies[node.op].results[node.index] if isinstance(node, Out) else object.__new__(type(node))
    )
    vars(copy).update(state, uses={})
    _set_operands(copy, tuple(copies[operand] for operand in node.operands))
    if isinstance(node, Multiple):
        assert isinstance(copy, Multiple)
        copy.make_results(len(node.results))
    for option in node.subgraph_options:
        callee = getattr(node, option)
        vars(copy)[option] = (
            tuple(subgraphs.get(graph, graph) for graph in callee)
            if isinstance(callee, tuple)
            else subgraphs.get(callee, callee)
        )
    return copy
