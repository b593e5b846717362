"""What `circleopt IN OUT` prints when it is done."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby

from circleopt.cli.targets import fit_lines
from circleopt.errors import printable
from circleopt.report.inspection import byte_text
from circleopt.report.summary import Summary

_GROWN = 1.02


def summary_lines(
    summary: Summary, file_bytes: tuple[int, int], *, per_pass: bool, partitioned: bool
) -> Iterator[str]:
    before, after = summary.before, summary.after
    needs = before.arena_bytes or 0, after.arena_bytes or 0
    arena = [("arena", needs, byte_text)] * all(needs)
    yield f"{'':12}{'before':>11}{'after':>11}"
    for label, (old, new), text in (
        ("ops", (before.ops, after.ops), "{:,}".format),
        ("transposes", (before.transposes, after.transposes), "{:,}".format),
        ("bytes moved", (before.transposed_bytes, after.transposed_bytes), byte_text),
        ("size", file_bytes, byte_text),
        *arena,
    ):
        change = f"{new / old - 1:+8.0%}" if old and abs(new / old - 1) > 0.005 else ""
        yield f"{label:12}{text(old):>11}{text(new):>11}{change}"
    yield ""
    yield from _requirement_lines(summary)
    if file_bytes[1] > _GROWN * file_bytes[0] and (fit := summary.target) and fit.replaced:
        kinds = ", ".join(fit.replaced)
        yield f"the file grows to hold what replaces these, which {fit.name} rejected: {kinds}"
    if per_pass and summary.passes:
        yield "\nchanges  pass"
        yield from (f"{count:7,}  {name}" for name, count in summary.passes.items())
    if summary.target is not None:
        yield from fit_lines(summary.target, partitioned)
    if summary.arena is not None:
        yield from summary.arena.lines()
    if summary.fitted is not None:
        yield from summary.fitted.lines()
    if summary.quantization is not None:
        yield from ("", *summary.quantization.lines())
    if summary.verdict is not None:
        yield f"\n{summary.verdict}"


def _requirement_lines(summary: Summary) -> Iterator[str]:
    new = summary.new
    yield f"kept running on: {', '.join(summary.runtimes)}"
    if new.operators:
        yield f"new kinds of operator: {', '.join(sorted(new.operators))}"
    if new.min_runtime_version:
        yield f"min_runtime_version rises to {new.min_runtime_version}"
    if new.fixed_sizes:
        yield "the target needs the declared input sizes: do not resize the inputs"
    for name, pairs in groupby(sorted(new.fixed_axes), key=lambda pair: pair[0]):
        axes = ", ".join(str(axis) for _, axis in pairs)
        yield f"input {printable(name)} is fixed on axis {axes}: the runtime refuses a resize"
