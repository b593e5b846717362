"""What `check --target`, `--target` and `--partition` print. It is no command of its own."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from circleopt.errors import Problem
    from circleopt.report.fit import Fit

BRIEF = 4  # operators named for each group in a summary; `check` names them all
BRIEF_REGIONS = 10


def rejection_lines(
    rejections: Sequence[Problem], fixed: Collection[Problem], target: str
) -> Iterator[str]:
    """Every rejected operator under its reasons, and last what needs the user's attention."""
    staying = [problem for problem in rejections if problem not in fixed]
    going = [problem for problem in rejections if problem in fixed]
    if going:
        yield f"{target} rejects {_count(len(going), 'operator')} that --target {target} would fix:"
        yield from _groups(going, limit=None)
    if staying:
        yield f"{target} rejects {_count(len(staying), 'operator')} that --target cannot fix:"
        yield from _groups(staying, limit=None)


def fit_lines(fit: Fit, partitioned: bool) -> Iterator[str]:
    """The end of the summary of `circleopt IN OUT --target`."""
    if fit.rejections:
        fate = "left outside the delegate of" if fit.delegate else "still won't run on"
        yield f"{_count(len(fit.rejections), 'operator')} {fate} {fit.name}:"
        yield from _groups(fit.rejections, limit=BRIEF)
        yield from fixed_shape_lines(fit.spared_by_fixed_shapes)
    else:
        yield f"{fit.name} runs every operator"
    if partitioned:
        yield from _region_lines(fit)


def fixed_shape_lines(spared: int) -> Iterator[str]:
    if spared:
        yield f"fixed input sizes would remove {spared} of them: use --dim or --input-shape"


def _region_lines(fit: Fit) -> Iterator[str]:
    from circleopt.errors import printable

    if not fit.regions:
        yield f"no region for {fit.name}"
        return
    share = f"{fit.mac_share:.1%} of the MACs, " if fit.macs else ""
    yield (
        f"{_count(len(fit.regions), 'region')} for {fit.name}: {share}"
        f"{fit.crossing_bytes:,} bytes cross in and out"
    )
    largest = set(sorted(fit.regions, key=lambda r: (-r.macs, -r.ops))[:BRIEF_REGIONS])
    width = max(len(printable(region.name)) for region in largest)
    yield f"  {'':{width}} {'ops':>6} {'MACs':>7} {'bytes in':>12} {'bytes out':>12}"
    for name, ops, macs, taken, given in filter(largest.__contains__, fit.regions):
        part = f"{macs / fit.macs:.1%}" if fit.macs else "-"
        yield f"  {printable(name):{width}} {ops:6} {part:>7} {taken:12,} {given:12,}"
    if smaller := len(fit.regions) - len(largest):
        yield f"  and {smaller} smaller; --json lists them"


def _groups(problems: Iterable[Problem], limit: int | None) -> Iterator[str]:
    from circleopt.errors import printable

    groups: dict[tuple[str | None, tuple[str, ...]], list[Problem]] = {}
    for problem in problems:
        groups.setdefault((problem.op, problem.reasons), []).append(problem)
    for (code, reasons), members in sorted(groups.items(), key=lambda group: -len(group[1])):
        yield f"  {len(members)} x {code}"
        yield from (f"    - {printable(reason)}" for reason in reasons)
        if limit is None:
            yield from (f"      {problem._replace(op=None).place}" for problem in members)
        else:
            places = [
                f"{p.subgraph}:{p.operator}" if p.subgraph else str(p.operator) for p in members
            ]
            more = f" and {len(places) - limit} more" if places[limit:] else ""
            yield f"      at operator{'s' * (len(places) > 1)} {', '.join(places[:limit])}{more}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
