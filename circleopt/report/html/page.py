"""The sections of the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.resources import files
from typing import TYPE_CHECKING

from circleopt.analysis.memory import schedule
from circleopt.module import Module
from circleopt.nodes import Const, Node, Transpose
from circleopt.passes.layout.explain import forcing_ops
from circleopt.report.arena import TARGET as MICRO
from circleopt.report.html.charts import bars, memory_chart, ribbon
from circleopt.report.html.drawing import Drawing, kind, tensor_name
from circleopt.report.html.history import Fate, History
from circleopt.report.html.markup import Content, Markup, left_out, note, shortened, table, tag
from circleopt.report.html.quantization import quantization_section
from circleopt.report.inspection import byte_text, count_text, inspect
from circleopt.report.summary import Figures, Summary, transposed_bytes
from circleopt.rewriting.internal import without_internal
from circleopt.rewriting.runner import Pass
from circleopt.targets.tflite_micro_arena import Arena, arena
from circleopt.version import __version__

if TYPE_CHECKING:
    from circleopt.report.fit import Fit
    from circleopt.verification.verdict import Verdict

MAX_TRANSPOSES = 200
MAX_NAMED = 4

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy"'
    " content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def render(history: History, summary: Summary, title: str = "Optimization report") -> str:
    """The page for a run that `history` listened to."""
    before, after, fates = history.before, history.after, history.fates()
    drawing = Drawing(before, after, fates)
    micro = summary.target is not None and summary.target.name == MICRO
    arenas = (arena(without_internal(before)), arena(after)) if micro else None
    sections: dict[str, Content] = {
        "Verification": None if summary.verdict is None else _verification(summary.verdict),
        "Target": None if summary.target is None else _target(summary.target),
        "Quantization": summary.quantization and quantization_section(summary.quantization),
        "Graph": _graphs(before, after, drawing),
        "Operators": _histogram(before, after),
        "Passes": _passes(summary, history.passes, fates),
        "Activation memory": None if arenas else _memory(before, after, drawing),
        "Arena": _arena(*arenas, drawing) if arenas else None,
        "Remaining Transposes": _transposes(after, drawing),
    }
    anchors = {name: name.lower().replace(" ", "-") for name in sections if sections[name]}
    style = Markup(files(__package__).joinpath("page.css").read_text("utf-8"))
    body = tag(
        "main",
        tag("header", tag("h1", title), note(f"circleopt {__version__}")),
        tag("nav", (tag("a", name, href=f"#{anchor}") for name, anchor in anchors.items())),
        tag("dl", _figures(before, after, arenas), class_="figures"),
        (tag("section", tag("h2", name), sections[name], id=id) for name, id in anchors.items()),
    )
    head = tag("head", _HEAD, tag("title", title), tag("style", style))
    return f"<!doctype html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _figures(before: Module, after: Module, arenas: tuple[Arena, Arena] | None) -> Iterator[Markup]:
    old, new = inspect(before), inspect(after)
    first, last = Figures.of(before), Figures.of(after)
    yield _figure("Operators", first.ops, last.ops, "{:,}".format)
    yield _figure("Transposes", first.transposes, last.transposes, "{:,}".format)
    yield _figure("Bytes transposed", first.transposed_bytes, last.transposed_bytes, byte_text)
    yield _figure("Weights", first.weight_bytes, last.weight_bytes, byte_text)
    yield _figure("MACs", old.macs, new.macs, count_text)
    if arenas:
        yield _figure("Arena", arenas[0].total, arenas[1].total, byte_text)
    else:
        peaks = old.peak_activation_bytes, new.peak_activation_bytes
        yield _figure("Peak memory", *peaks, byte_text)


def _figure(label: str, before: int, after: int, text: Callable[[int], str]) -> Markup:
    percent = round(100 * (after - before) / before) if before else 0
    percent = max(percent, -99) if after else percent
    change = f"{percent:+d}%".replace("-", "\N{MINUS SIGN}") if percent else None
    return tag(
        "div",
        tag("dt", label),
        tag("dd", text(after), class_="now"),
        tag(
            "dd",
            f"was {text(before)} " if text(before) != text(after) else "as before",
            tag("b", change, class_="good" if after < before else "bad"),
        ),
    )


def _key(*marks: str) -> Markup:
    return tag("span", (tag("span", tag("i", class_=mark), mark) for mark in marks), class_="key")


def _graphs(before: Module, after: Module, drawing: Drawing) -> Iterator[Content]:
    sides = {"Before": before, "After": after}
    marks = {
        side: [drawing.mark(node) for graph in module.graphs for node in graph.operators()]
        for side, module in sides.items()
    }
    longest = max(map(len, marks.values()))
    panes = []
    for side, module in sides.items():
        counts = Counter(marks[side])
        key = [
            tag("span", tag("i", class_=mark), f"{counts[mark]:,} {mark}")
            for mark in ("kept", "fused", "removed", "new")
            if counts[mark]
        ]
        caption = tag("figcaption", tag("b", side), tag("span", key, class_="key"))
        pane = tag("div", drawing.graphs(module), class_="pane", tabindex=0)
        panes.append(tag("figure", caption, ribbon(marks[side], longest), pane))
    yield tag("div", panes, class_="pair")
    yield note(
        "The stripes are all operators in running order. Point at a box for its name, type and "
        "fate; click it to find its counterpart. Constants, and operators on nothing else, are "
        "not drawn."
    )


def _histogram(before: Module, after: Module) -> Markup:
    old, new = (
        Counter(kind(node) for graph in module.graphs for node in graph.nodes if node.code)
        for module in (before, after)
    )
    largest = max((old | new).values(), default=1)
    rows = [
        (name, f"{old[name]:,}", f"{new[name]:,}", bars(old[name], new[name], largest))
        for name in sorted(old | new, key=lambda name: (-old[name], -new[name], name))
    ]
    return table(["Operator", "#Before", "#After", ""], rows)


def _passes(summary: Summary, passes: Mapping[str, Pass], fates: Mapping[Node, Fate]) -> Markup:
    if not summary.passes:
        return note("No pass changed anything.")
    ended = Counter((fate.by, fate.outcome) for fate in fates.values())
    rows = []
    for name, changes in summary.passes.items():
        doc = passes[name].__doc__ if name in passes else None
        counts = [changes, ended[name, "fused"], ended[name, "removed"]]
        purpose = (doc or "").strip().partition("\n")[0]
        rows.append([tag("code", name), *(f"{n:,}" if n else "" for n in counts), purpose])
    return table(["Pass", "#Changes", "#Fused", "#Removed", "What it does"], rows)


def _memory(before: Module, after: Module, drawing: Drawing) -> Iterator[Content]:
    old, new = schedule(before.main), schedule(after.main)
    yield _key("before", "after")
    yield memory_chart(list(old.values()), list(new.values()))
    if peak := max(new, key=new.__getitem__, default=None):
        yield note(
            *(f"The peak of {byte_text(new[peak])} is now at ", _named(peak, drawing), ". "),
            "These are the bytes of the tensors that are alive as each operator of the main "
            "graph and its callees runs, with a dynamic axis counted as 1.",
        )


def _arena(old: Arena, new: Arena, drawing: Drawing) -> Iterator[Content]:
    yield _key("before", "after")
    yield memory_chart(
        *([a.persistent + used for used in a.over_time.values()] for a in (old, new))
    )
    parts = {
        "Tensors and scratch buffers": (old.planned, new.planned),
        "Persistent data": (old.persistent, new.persistent),
        "Arena": (old.total, new.total),
        "Needed to load": (old.required, new.required),
    }
    rows = [(label, f"{before:,}", f"{after:,}") for label, (before, after) in parts.items()]
    yield table(["Bytes", "#Before", "#After"], rows)
    if new.peak:
        yield note(
            *("The peak is now at ", _named(new.peak, drawing), ". "),
            "The curves are the bytes in use as each operator runs, persistent data included. "
            "The arena also has the gaps that the planner leaves between tensors.",
        )


def _named(node: Node, drawing: Drawing) -> Markup:
    name = tensor_name(node)
    label = [kind(node), " " if name else "", tag("code", shortened(name, 28))]
    return tag("a", label, href=drawing.link(node), title=shortened(name, 200) or None)


def _listed(nodes: Sequence[Node], drawing: Drawing) -> list[Markup]:
    rows = [tag("div", _named(node, drawing)) for node in nodes[:MAX_NAMED]]
    return rows + [tag("div", f"and {len(nodes) - MAX_NAMED} more")] * (len(nodes) > MAX_NAMED)


def _transposes(module: Module, drawing: Drawing) -> Iterator[Content]:
    found = [n for graph in module.graphs for n in graph.operators() if isinstance(n, Transpose)]
    if not found:
        yield note("None is left.")
        return
    found.sort(key=transposed_bytes, reverse=True)
    rows = []
    for node in found[:MAX_TRANSPOSES]:
        perm = node.perm.ints if isinstance(node.perm, Const) else None
        order = f"by {list(perm)}" if perm is not None else "by a computed perm"
        what = [_named(node, drawing), note(f"{node.x.type.with_dtype(node.type.dtype)} {order}")]
        above, below = (_listed(nodes, drawing) for nodes in forcing_ops(node))
        rows.append([what, byte_text(transposed_bytes(node)), above, below])
    yield table(["Transpose", "#Copies", "Order fixed above by", "Order fixed below by"], rows)
    yield left_out(len(found) - MAX_TRANSPOSES, "Transposes, none of them larger,")


def _verification(verdict: Verdict) -> Iterator[Content]:
    headline = str(verdict._replace(outputs=()))
    mood = {"same": "good", "different": "bad"}.get(verdict.status, "open")
    yield tag("p", headline[:1].upper() + headline[1:], class_=f"verdict {mood}")
    rows = [
        (
            tag("code", check.label),
            "" if check.error is None else f"{check.error:.3g}",
            f"{check.tolerance:.3g}",
            tag("b", check.fault or "ok", class_="bad" if check.fault else "good"),
        )
        for check in verdict.outputs
    ]
    yield table(["Output", "#Error", "#Allowed", "Result"], rows) if rows else None
    yield map(note, verdict.warnings)


def _target(fit: Fit) -> Iterator[Content]:
    count = len(fit.rejections)
    found = f"rejects {count:,} operator{'s' * (count > 1)}" if count else "takes every operator"
    yield tag("p", f"{fit.name} {found}", class_=f"verdict {'bad' if count else 'good'}")
    if fit.rejections:
        rows = [(problem.place, "; ".join(problem.reasons)) for problem in fit.rejections]
        yield table(["Operator", "Why"], rows)
    if fit.regions:
        regions = [
            (name, ops, count_text(macs), byte_text(taken), byte_text(given))
            for name, ops, macs, taken, given in fit.regions
        ]
        yield table(["Region", "#Operators", "#MACs", "#Takes", "#Gives"], regions)
        yield note(
            f"The regions hold {fit.mac_share:.1%} of the MACs, "
            f"and {byte_text(fit.crossing_bytes)} cross their borders."
        )
