"""The comparison with other tools, and circleopt's own speed: `python -m tools.benchmark`."""

import argparse
import csv
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import circleopt
from circleopt.passes.circle2circle import O1
from circleopt.report.summary import Figures
from circleopt.targets.target import rejections
from tools.processes import Cost, interleaved, measure
from tools.synthetic import heavy_network, residual_network

CIRCLEOPT = [sys.executable, "-m", "circleopt"]
IMPORT_NUMPY = [sys.executable, "-c", "import numpy"]
FLAGS = [f"--{flag}" for flag in (*O1, "convert_nchw_to_nhwc")]
HURT_BY_THE_LAYOUT_FLAG = ("bert", "convnext", "swin", "llama")  # in circle2circle


class Row(NamedTuple):
    ops: int
    transposed_bytes: int
    speedups: tuple[float, float]
    milliseconds: tuple[float, float] | None = None
    cost: Cost | None = None


class Delegated(NamedTuple):
    source: Path
    transposes: int
    outside: list[int]
    size: float
    ms: float
    speedups: list[float]


def table(headings, rows):
    print(f"| {' | '.join(headings)} |\n|---{'|---:' * (len(headings) - 1)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    print()


def judged(source, result, seconds, cost=None):
    figures = Figures.of(circleopt.load(result))
    timings = circleopt.bench(source, result, seconds=seconds)[:2]
    speedups = tuple(timing.speedup.median for timing in timings)
    milliseconds = tuple(timing.b_ms.median for timing in timings)
    return Row(figures.ops, figures.transposed_bytes, speedups, milliseconds, cost)


def recorded(facts, tool):
    speedups = tuple(float(facts[f"{tool}_speedup{kernels}"]) for kernels in ("", "_xnnpack"))
    return Row(int(facts[f"{tool}_ops"]), int(facts[f"{tool}_transposed_bytes"]), speedups)


def total(rows):
    rows = list(rows)
    costs = [row.cost for row in rows]
    return Row(
        sum(row.ops for row in rows),
        sum(row.transposed_bytes for row in rows),
        tuple(geometric_mean(row.speedups[i] for row in rows) for i in (0, 1)),
        cost=costs[0] and Cost(sum(c.seconds for c in costs), max(c.mebibytes for c in costs)),
    )


HEADINGS = ["Ops", "kB transposed", "Speedup", "with XNNPACK", "Latency, ms", "Seconds", "Peak MiB"]


def cells(row):
    return [
        f"{row.ops:,}",
        f"{row.transposed_bytes / 1000:,.0f}",
        *(f"{speedup:.2f}" for speedup in row.speedups),
        "{:.2f}, {:.2f}".format(*row.milliseconds) if row.milliseconds else "",
        *([f"{row.cost.seconds:.2f}", f"{row.cost.mebibytes:.0f}"] if row.cost else ["", ""]),
    ]


def zoo_facts(options):
    with open(options.zoo / "TARGETS.tsv") as file:
        return {row["model"]: row for row in csv.DictReader(file, delimiter="\t")}


def peer_commands(name, source, result):
    flags = FLAGS[:-1] if name in HURT_BY_THE_LAYOUT_FLAG else FLAGS
    return {
        "circle2circle": ["circle2circle", *flags, source, result],
        "tico": ["tico-circle", "optimize", "--preset", "o1", source, "-o", result],
    }


def zoo(options, scratch):
    """The default pipeline and the peers on the zoo's Circle files."""
    results, baseline, out = {}, 0, scratch / "out.circle"
    for name, facts in zoo_facts(options).items():
        source = options.zoo / f"{name}.circle"
        numpy, ours = interleaved([IMPORT_NUMPY, [*CIRCLEOPT, source, out]], options.rounds)
        baseline += numpy.seconds
        rows = {"circleopt": judged(source, out, options.seconds, ours)}
        for tool, command in peer_commands(name, source, out).items():
            if shutil.which(command[0]):
                cost = measure(*command)
                rows[tool] = judged(source, out, options.seconds, cost)
            else:
                rows[f"{tool} (recorded)"] = recorded(facts, tool)
        rows["litert-torch (recorded)"] = recorded(facts, "litert_torch")
        for tool, row in rows.items():
            results.setdefault(tool, {})[name] = row

    def best_peer(name):
        peers = [rows[name] for tool, rows in results.items() if tool != "circleopt"]
        speedups = (max(row.speedups[i] for row in peers) for i in (0, 1))
        return [min(row.ops for row in peers), "{:.2f}, {:.2f}".format(*speedups)]

    table(
        ["Model", *HEADINGS, "Best peer's ops", "Best peer's speedups"],
        ([name, *cells(row), *best_peer(name)] for name, row in results["circleopt"].items()),
    )
    table(["All", *HEADINGS], ([tool, *cells(total(r.values()))] for tool, r in results.items()))
    seconds = total(results["circleopt"].values()).cost.seconds
    print(f"circleopt takes {seconds / baseline:.2f} times as long as importing numpy.\n")


def flags(options, scratch):
    """circle2circle's O1 flags and --convert_nchw_to_nhwc, in both tools."""

    def rows():
        for name, facts in zoo_facts(options).items():
            module = circleopt.load(options.zoo / f"{name}.circle")
            summary = circleopt.optimize(module, [flag[2:] for flag in FLAGS], verify=True)
            yield name, summary.after.ops, facts["circle2circle_ops"]

    table(["Model", "circleopt's ops", "circle2circle's ops (recorded)"], rows())


def tflite(options, scratch):
    """Files that Google's converter has already optimized."""

    def rows():
        for source in sorted(options.zoo.glob("*.tflite")):
            measure(*CIRCLEOPT, source, out := scratch / "out.tflite")
            row = judged(source, out, options.seconds)
            yield source.stem, Figures.of(circleopt.load(source)).ops, *cells(row)[:4]

    table(["Model", "Ops before", *HEADINGS[:4]], rows())


def _on_litert_cpu(sources, options, scratch):
    """For each file that LiteRT runs: its figures with --target litert-cpu, and the baseline's."""
    for source in sources:
        out, old = (scratch / f"{name}{source.suffix}" for name in ("out", "old"))
        try:
            measure(*CIRCLEOPT, source, out, "--target", "litert-cpu")
            timing = circleopt.bench(source, out, seconds=options.seconds).xnnpack
        except (subprocess.CalledProcessError, circleopt.errors.CircleOptError):
            timing = None
        if timing is None:
            print(f"{source.name} does not run.", file=sys.stderr)
            continue
        speedups = [timing.speedup.median]
        if options.baseline:
            subprocess.run([*CIRCLEOPT, source.resolve(), old, "-q"], cwd=options.baseline)
            speedups.append(circleopt.bench(source, old, seconds=options.seconds)[1].speedup.median)
        before, after = (circleopt.load(path) for path in (source, out))
        yield Delegated(
            source,
            Figures.of(before).transposes,
            [len(rejections(module, "litert-cpu")) for module in (before, after)],
            out.stat().st_size / source.stat().st_size,
            timing.b_ms.median,
            speedups,
        )


def _delegated_table(rows, options):
    def line(name, outside, size, milliseconds, speedups):
        return [name, *outside, size, milliseconds, *(f"{each:.2f}" for each in speedups)]

    headings = ["Model", "Outside before", "after", "Size", "Latency, ms", "Speedup"]
    lines = [
        line(row.source.stem, row.outside, f"{row.size:.2f}", f"{row.ms:.2f}", row.speedups)
        for row in rows
    ]
    outside = map(sum, zip(*(row.outside for row in rows), strict=True))
    means = map(geometric_mean, zip(*(row.speedups for row in rows), strict=True))
    lines.append(line("all", outside, "", "", means))
    table(headings + ["Baseline's"] * bool(options.baseline), lines)


def cpu(options, scratch):
    """--target litert-cpu on the zoo, with XNNPACK."""
    sources = sorted(options.zoo.glob("*.circle"))
    _delegated_table([*_on_litert_cpu(sources, options, scratch)], options)


def public(options, scratch):
    """--target litert-cpu on public files, with XNNPACK."""
    rows = [*_on_litert_cpu(sorted(options.public.glob("*.tflite")), options, scratch)]
    sizable = [row for row in rows if row.source.stat().st_size >= 50_000]
    _delegated_table([row for row in sizable if row.transposes or row.outside[0]], options)
    before, after = map(sum, zip(*(row.outside for row in rows), strict=True))
    slowest = min(rows, key=lambda row: row.speedups[0])
    grown = max(sizable, key=lambda row: row.size)
    print(f"Of all {len(rows)} files: {before} operators outside the delegate become {after}.")
    print(f"The least speedup is {slowest.speedups[0]:.2f} ({slowest.source.stem}).")
    print(f"The largest size of 50 kB or more is {grown.size:.3f} ({grown.source.stem}).\n")


def scaling(options, scratch):
    """Start-up, and residual NCHW networks of growing length."""
    commands = {"`import numpy`": IMPORT_NUMPY, "`circleopt --help`": [*CIRCLEOPT, "--help"]}
    for ops in (2_000, 5_000, 10_000, 20_000, 100_000):
        circleopt.save(residual_network(ops), source := scratch / f"{ops}.tflite")
        commands[f"{ops:,} ops"] = [*CIRCLEOPT, source, scratch / "out.tflite"]
    costs = dict(zip(commands, interleaved(commands.values(), options.rounds), strict=True))
    unit = costs["`import numpy`"].seconds
    table(
        ["Work", "Seconds", "Times `import numpy`", "Peak MiB"],
        ([name, f"{s:.2f}", f"{s / unit:.1f}", f"{mib:.0f}"] for name, (s, mib) in costs.items()),
    )
    for small, large in (("2,000", "20,000"), ("10,000", "100,000")):
        ratio = costs[f"{large} ops"].seconds / costs[f"{small} ops"].seconds
        print(f"{large} ops take {ratio:.1f} times as long as {small}.\n")


def large(options, scratch):
    """Models of several GiB, against copying the file."""

    def rows():
        source, out = scratch / "large.tflite", scratch / "out.tflite"
        copy = ["sh", "-c", 'rm -f "$1" && cp --reflink=never "$0" "$1" && sync "$1"', source, out]
        for gibibytes in (1, 3):
            circleopt.save(heavy_network(gibibytes << 30), source)
            copied, ours = interleaved([copy, [*CIRCLEOPT, source, out]], options.rounds)
            seconds = (f"{cost.seconds:.2f}" for cost in (copied, ours))
            ratio, verdict = ours.seconds / copied.seconds, circleopt.verify(source, out)
            yield gibibytes, *seconds, f"{ratio:.2f}", f"{ours.mebibytes:.0f}", verdict.status

    table(["GiB", "Synced copy, s", "circleopt, s", "Ratio", "Peak MiB", "Answers"], rows())


PARTS = {part.__name__: part for part in (public, cpu, zoo, flags, tflite, scaling, large)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--zoo", type=Path, default=Path("../shared/models/zoo"))
    parser.add_argument("--public", type=Path, default=Path("../shared/models/wild"))
    parser.add_argument("--baseline", type=Path, help="a checkout whose default is timed too")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each process")
    parser.add_argument("--seconds", type=float, default=1.0, help="to time each model for")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    for part in map(PARTS.get, options.parts or PARTS):
        print(f"## {part.__doc__}\n")
        folder = options.public if part is public else options.zoo
        if part not in (scaling, large) and not folder.is_dir():
            print(f"Skipped: {folder} is missing.\n")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            try:
                part(options, Path(scratch))
            except subprocess.CalledProcessError as error:
                sys.exit(f"{' '.join(error.cmd[4:])} failed:\n{error.stderr}")


if __name__ == "__main__":
    main()
