"""Compare the Ethos-U targets with Vela: placement of each operator, and estimated cycles.

python -m tools.target_vela agreement MODEL...
python -m tools.target_vela cycles MODEL...
"""

from __future__ import annotations

import argparse
import csv
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path
from typing import NamedTuple

import circleopt
from circleopt import DType
from circleopt.nodes import Const, Custom
from circleopt.targets import find_target

ACCELERATORS = {"ethos-u55": "ethos-u55-128", "ethos-u85": "ethos-u85-256"}


class Compiled(NamedTuple):
    on_cpu: set[tuple[str, str]]
    """The code of each operator that Vela left, with the name of each of its results."""
    cpu_ops: int
    cycles: int


def compile_with_vela(module: circleopt.Module, target: str) -> Compiled:
    with tempfile.TemporaryDirectory() as folder:
        circleopt.save(module, source := Path(folder, "model.tflite"))
        options = ["--accelerator-config", ACCELERATORS[target], "--output-dir", folder]
        command = [sys.executable, "-m", "ethosu.vela", *options, source]
        subprocess.run(command, check=True, capture_output=True, timeout=600)
        compiled = circleopt.load(Path(folder, "model_vela.tflite").read_bytes())
        with next(Path(folder).glob("*.csv")).open() as table:
            [summary] = csv.DictReader(table)
    left = [
        node
        for node in compiled.main.operators()
        if not (isinstance(node, Custom) and node.custom_code == "ethos-u")
    ]
    names = {(node.code, result.name) for node in left for result in node.results}
    return Compiled(names, len(left), int(float(summary["cycles_total"])))


def without_int4(module: circleopt.Module) -> circleopt.Module:
    """Vela crashes on reading an int4 weight of a float operator, so it gets the values as int8."""
    main = (module := module.copy()).main
    for node in list(main.nodes):
        if isinstance(node, Const) and node.type.dtype is DType.INT4:
            wide = node.type.with_dtype(DType.INT8, node.type.quantization)
            main.replace(node, Const(node.array.astype("int8"), type=wide))
    return module


def disagreements(module: circleopt.Module, target: str) -> Counter[str]:
    """Operators are matched by their results, which get names of their own for that."""
    module = module.copy()
    operators = module.main.operators()
    public = {output.x: output.name for output in module.main.outputs if output.name}
    for index, result in enumerate(r for node in operators for r in node.results):
        module.main.describe(result, name=public.get(result, f"tensor {index}"))
    on_cpu = compile_with_vela(without_int4(module), target).on_cpu
    found: Counter[str] = Counter()
    for node in operators:
        reasons = find_target(target).reasons(node)
        left = any((node.code, result.name) in on_cpu for result in node.results)
        if node.results and left != bool(reasons):
            ours = f"we reject it: {reasons[0]}" if reasons else "we accept it"
            theirs = f"Vela {'leaves it to' if left else 'takes it off'} the CPU"
            found[f"{node.code}: {theirs}; {ours}"] += 1
    return found


def agreement(paths: list[Path]) -> None:
    for target in ACCELERATORS:
        total = differing = 0
        for path in paths:
            module = circleopt.load(path)
            try:
                found = disagreements(module, target)
            except subprocess.CalledProcessError:
                print(f"{target} {path.name}: Vela fails")
                continue
            count = sum(bool(node.results) for node in module.main.operators())
            total, differing = total + count, differing + found.total()
            print(f"{target} {path.name}: {count - found.total()} of {count}")
            for line, times in found.items():
                print(f"    {times} x {line}")
        agreeing = total - differing
        print(f"{target}: {agreeing} of {total} agree, {agreeing / max(total, 1):.2%}")


def cycles(paths: list[Path]) -> None:
    print("| Model | Target | Cycles before | after | CPU operators before | after |")
    print("|---|---|---|---|---|---|")
    ratios, worse = [], 0
    for path, target in product(paths, ACCELERATORS):
        try:
            module = circleopt.load(path)
            if not any(node.type.quantization for node in module.main.operators()):
                continue
            before = compile_with_vela(module, target)
        except (subprocess.CalledProcessError, circleopt.errors.CircleOptError):
            print(f"Vela does not take {path.name} for {target}.", file=sys.stderr)
            continue
        circleopt.optimize(module, target=target)
        after = compile_with_vela(module, target)
        figures = f"{before.cycles:,} | {after.cycles:,} | {before.cpu_ops} | {after.cpu_ops}"
        print(f"| {path.stem} | {target} | {figures} |", flush=True)
        ratios.append(max(after.cycles, 1) / max(before.cycles, 1))
        worse += after.cycles > before.cycles or after.cpu_ops > before.cpu_ops
    print(f"\n{worse} of {len(ratios)} have more cycles or CPU operators.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["agreement", "cycles"])
    parser.add_argument("models", nargs="+", type=Path)
    arguments = parser.parse_args()
    {"agreement": agreement, "cycles": cycles}[arguments.measure](arguments.models)
