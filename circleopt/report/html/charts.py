"""The page's charts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import TypeVar

from circleopt.report.html.markup import Markup, tag
from circleopt.report.inspection import byte_text

Item = TypeVar("Item")
MAX_STEPS = 1000


def _buckets(items: Sequence[Item]) -> list[Sequence[Item]]:
    size = -(-len(items) // MAX_STEPS) or 1
    return [items[start : start + size] for start in range(0, len(items), size)]


def bars(before: int, after: int, largest: int) -> Markup:
    return tag(
        "div",
        tag("i", class_="before", style=f"width:{100 * before / largest:.1f}%"),
        tag("i", class_="after", style=f"width:{100 * after / largest:.1f}%"),
        class_="bars",
    )


def ribbon(marks: Sequence[str], longest: int) -> Markup:
    """Each operator as a stripe, in running order; `longest` of them fill the width."""
    common = [Counter(bucket).most_common(1)[0][0] for bucket in _buckets(marks)]
    stripes: dict[str, list[str]] = {}
    start = 0
    for mark, run in groupby(common):
        length = len(list(run))
        stripes.setdefault(mark, []).append(f"M{start} 0h{length}v1h-{length}z")
        start += length
    return tag(
        "svg",
        (tag("path", d="".join(parts), class_=mark) for mark, parts in stripes.items()),
        viewBox=f"0 0 {len(common) or 1} 1",
        preserveAspectRatio="none",
        style=f"width:{100 * len(marks) / (longest or 1):.1f}%",
        class_="ribbon",
        aria_hidden="true",
    )


def memory_chart(before: Sequence[int], after: Sequence[int]) -> Markup:
    """Memory use before and after, as two step curves of the same width."""
    top = max([*before, *after, 1])
    curves = []
    for side, sizes in (("before", before), ("after", after)):
        peaks = [max(bucket) for bucket in _buckets(sizes)]
        steps = "".join(
            f"V{100 - 100 * peak / top:.1f}H{1000 * step / len(peaks):.1f}"
            for step, peak in enumerate(peaks, 1)
        )
        curves.append(tag("path", d=f"M0 100{steps}V100", class_=side))
    plot = tag(
        "svg",
        tag("path", d="M0 0H1000M0 50H1000M0 100H1000", class_="grid"),
        curves,
        viewBox="0 0 1000 100",
        preserveAspectRatio="none",
        role="img",
        aria_label="Activation memory at each operator, before and after",
    )
    return tag(
        "div",
        tag("div", (tag("span", byte_text(size)) for size in (top, top // 2, 0)), class_="sizes"),
        plot,
        tag("div", tag("span", "first operator"), tag("span", "last operator"), class_="steps"),
        class_="memory",
    )
