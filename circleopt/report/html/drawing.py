"""The graphs before and after a run, as SVG."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from circleopt import nodes as op
from circleopt.errors import printable
from circleopt.graph import Graph
from circleopt.module import Module
from circleopt.nodes import Act, Node
from circleopt.report.html.history import Fate
from circleopt.report.html.layers import BOX_COLUMNS, Placement, place
from circleopt.report.html.markup import Markup, left_out, lines, note, shortened, tag

MAX_BOXES = 2000  # on each side
MAX_EDGES_PER_BOX = 64

COLUMN, LAYER, HEIGHT, EDGE = 8, 46, 30, 10
WIDTH = (BOX_COLUMNS - 1) * COLUMN
_TITLE_LETTERS, _DETAIL_LETTERS = 18, 20  # what fits a box in the widest fonts


def kind(node: Node) -> str:
    """An operator's name as users of the Python API and the page know it."""
    return node.custom_code if isinstance(node, op.Custom) else type(node).__name__


def tensor_name(node: Node) -> str:
    return next((result.name for result in node.results if result.name), "")


class Drawing:
    """Both modules, in which each operator links to its counterpart in the other."""

    def __init__(self, before: Module, after: Module, fates: Mapping[Node, Fate]) -> None:
        self.fates = fates
        self.origins: dict[Node | None, list[Node]] = {}
        for old, fate in fates.items():
            self.origins.setdefault(fate.replacement, []).append(old)
        self._boxes = {graph: _boxes(graph) for graph in (*before.graphs, *after.graphs)}
        self._ids: dict[Node | None, str] = {}
        for side, module in (("b", before), ("a", after)):
            boxes = (node for graph in module.graphs for node in self._boxes[graph])
            self._ids.update((n, f"{side}{i}") for i, n in enumerate(islice(boxes, MAX_BOXES)))

    def mark(self, node: Node) -> str:
        if not node.code:
            return "port"
        if node in self.fates:
            return self.fates[node].outcome
        outcomes = {self.fates[old].outcome for old in self.origins.get(node, ())}
        return "fused" if "fused" in outcomes else "kept" if outcomes else "new"

    def link(self, node: Node | None) -> str | None:
        return f"#{self._ids[node]}" if node in self._ids else None

    def graphs(self, module: Module) -> Iterator[Markup | None]:
        for index, graph in enumerate(module.graphs):
            if drawn := [node for node in self._boxes[graph] if node in self._ids]:
                yield note(f"Subgraph {index}: {graph.name}") if module.graphs[1:] else None
                yield self._graph(drawn)
        yield left_out(sum(len(self._boxes[g]) for g in module.graphs) - MAX_BOXES, "boxes")

    def _graph(self, nodes: Sequence[Node]) -> Markup:
        index = {result: i for i, node in enumerate(nodes) for result in node.results}
        sources = [
            list(dict.fromkeys(index[x] for x in node.operands if x in index))[:MAX_EDGES_PER_BOX]
            for node in nodes
        ]
        placed = place(sources)
        width, height = placed.width * COLUMN + 2 * EDGE, max(placed.layers) * LAYER + HEIGHT
        return tag(
            "svg",
            tag("path", d="".join(_edges(sources, placed)), class_="edges"),
            (self._box(node, *_corner(placed, box)) for box, node in enumerate(nodes)),
            viewBox=f"{-EDGE} {-EDGE} {width} {height + 2 * EDGE}",
            style=f"max-width:{width}px;min-width:{width * 4 // 5}px",
            class_="graph",
        )

    def _box(self, node: Node, x: int, y: int) -> Markup:
        fate, origins = self.fates.get(node), self.origins.get(node, [])
        summary = None
        if fate and fate.outcome != "kept":
            into = f" into {kind(fate.replacement)}" if fate.replacement else ""
            summary = fate.outcome + into + (f" by {fate.by}" if fate.by else "")
        elif self.mark(node) == "fused":
            summary = "made of " + ", ".join(map(kind, origins[:20])) + ", …" * (len(origins) > 20)
        types = [str(result.type) for result in node.results[:8]]
        tooltip = lines([f"{kind(node)} {shortened(tensor_name(node), 200)}", *types, summary])
        shape = next((result.type.shape for result in node.results), None)
        detail = "\N{MULTIPLICATION SIGN}".join(str("?" if s is None else s) for s in shape or ())
        return tag(
            "a",
            tag("title", tooltip),
            tag("rect", x=x, y=y, width=WIDTH, height=HEIGHT, rx=5 if node.code else HEIGHT // 2),
            _label(_title(node), _TITLE_LETTERS, x + WIDTH // 2, y + 13),
            _label(detail, _DETAIL_LETTERS, x + WIDTH // 2, y + 25),
            id=self._ids[node],
            class_=self.mark(node),
            href=self.link(fate.replacement if fate else next(iter(origins), None)),
        )


def _label(text: str, fitting: int, x: int, y: int) -> Markup:
    """A line of a box; a long one is squeezed by up to a third, and then cut."""
    text = shortened(printable(text), fitting * 4 // 3)
    squeezed = {"textLength": WIDTH - 16, "lengthAdjust": "spacingAndGlyphs"}
    return tag("text", text, x=x, y=y, **(squeezed if len(text) > fitting else {}))


def _title(node: Node) -> str:
    if not node.code:
        return node.name or kind(node)
    activation = getattr(node, "fused_activation_function", Act.NONE)
    return kind(node) + ("" if activation is Act.NONE else f"+{activation.name.capitalize()}")


def _boxes(graph: Graph) -> list[Node]:
    """The inputs, operators and outputs to draw: all but operators on constants alone."""
    constant: set[Node | None] = {None}
    boxes: list[Node] = []
    for node in graph.ordered():
        if isinstance(node, op.Input | op.Output):
            boxes.append(node)
        elif constant.issuperset(node.operands) and not node.stateful:
            constant.add(node)
        elif node.code:
            boxes.append(node)
    return boxes


def _corner(placed: Placement, box: int) -> tuple[int, int]:
    return placed.columns[box] * COLUMN + COLUMN // 2, placed.layers[box] * LAYER


def _edges(sources: Sequence[Sequence[int]], placed: Placement) -> Iterator[str]:
    gap = LAYER - HEIGHT

    def middle(box: int) -> int:
        return _corner(placed, box)[0] + WIDTH // 2

    def bend(start: int, end: int, layer: int) -> str:
        """A curve across the gap above `layer`."""
        across = f"c0 {gap} {end - start} 0 {end - start} {gap}" if end != start else f"v{gap}"
        return f"M{start} {layer * LAYER - gap}{across}"

    lanes = {box: column * COLUMN + COLUMN // 2 for box, column in placed.lanes.items()}
    lowest: dict[int, int] = {}
    for box, layer in enumerate(placed.layers):
        for source in sources[box]:
            skips = layer > placed.layers[source] + 1
            yield bend(lanes[source] if skips else middle(source), middle(box), layer)
            lowest[source] = max(lowest.get(source, 0), layer)
    for box, x in lanes.items():
        yield bend(middle(box), x, placed.layers[box] + 1) + f"V{lowest[box] * LAYER - gap}"
