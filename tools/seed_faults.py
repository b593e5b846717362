"""Seed single faults into models, and count how many of them `verify` catches.

    python -m tools.seed_faults [FOLDER] [--count 600] [--first 0] [--most-ms 4]

A is a model as it came. B is our own result for it, with one fault that keeps every shape, so that
only values can show it. Whether a fault changes an answer is settled apart from `verify`: the
result runs with and without the fault on other inputs, and must move by more than the tolerance
that the default pipeline promises. Each result is also verified without a fault.
"""

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np

import circleopt
from circleopt import nodes as op
from circleopt.errors import CircleOptError
from circleopt.nodes import Act, Const, Padding, i32
from circleopt.shape_infer import typed
from circleopt.verification.child import RunError
from circleopt.verification.comparison import compare
from circleopt.verification.feeds import Style
from circleopt.verification.reference import Reference
from circleopt.verification.staging import Entry, Model, Stage
from circleopt.verification.trials import cost_of, draw, make_trials
from circleopt.verification.usage import Usage

MODELS = Path(__file__).resolve().parents[2] / "shared" / "models"
ORACLE_STYLES = [Style.NORMAL, Style.SATURATING, Style.UNIT, Style.PIXELS, Style.SHIFTED] * 8
ACTIVATIONS = (op.Relu, op.Relu6, op.Tanh, op.Logistic, op.HardSwish, op.Gelu, op.Elu)


def wrong_axis(node, random):
    rank = node.operands[0].type.rank if node.operands and node.operands[0] else None
    match node:
        case op.Transpose(_, Const(ints=[_, _, *_] as perm)):
            return node.with_fields(perm=i32(random.sample(list(perm), len(perm))))
        case op.Reduce(_, Const(ints=[*axes])) if rank:
            return node.with_fields(axes=i32(random.sample(range(rank), min(len(axes), rank))))
        case op.Concatenation() | op.Pack() | op.Gather() if rank:
            return node.with_fields(axis=random.randrange(rank))
        case op.BatchMatMul():
            return node.with_fields(adj_y=not node.adj_y)
        case op.Softmax(x) if rank and rank > 1:
            swap = i32([*range(rank - 2), rank - 1, rank - 2])
            return op.Transpose(node.with_fields(x=op.Transpose(x, swap)), swap)
        case op.Conv2D(filter=Const() as taps) | op.DepthwiseConv2D(filter=Const() as taps):
            return node.with_fields(filter=taps.with_fields(data=taps.array.swapaxes(1, 2)))
    return None


def wrong_padding(node, random):
    match node:
        case op.Padded(_, Const() as paddings):
            rows = paddings.array.copy()
            axis = random.randrange(len(rows))
            rows[axis] = rows[axis].sum(), 0
            return node.with_fields(paddings=paddings.with_fields(data=rows))
        case op.Conv2D() | op.DepthwiseConv2D() | op.Pool() if node.padding is Padding.SAME:
            pooled = isinstance(node, op.Pool)
            window = (
                (node.filter_height, node.filter_width) if pooled else node.filter.type.shape[1:3]
            )
            totals = [size - 1 for size in window]
            sides = [[t // 2, t - t // 2] if random.random() < 0.5 else [t, 0] for t in totals]
            padded = op.Pad(node.x, i32([[0, 0], *sides, [0, 0]]))
            return node.with_fields(x=padded, padding=Padding.VALID)
    return None


def wrong_activation(node, random):
    if isinstance(node, ACTIVATIONS) and not node.type.quantization:
        return random.choice([cls for cls in ACTIVATIONS if cls is not type(node)])(node.x)
    if isinstance(node, op.Conv2D | op.DepthwiseConv2D | op.FullyConnected | op.Add | op.Mul):
        return node.with_fields(
            fused_activation_function=random.choice([Act.NONE, Act.RELU, Act.RELU6])
        )
    return None


def wrong_constant(node, random):
    """One value, one row, or all of a weight; no operand that holds sizes."""
    choices = [
        (index, stored)
        for index, x in enumerate(node.operands)
        if isinstance(stored := x.x if isinstance(x, op.Dequantize) else x, Const)
        if stored.array.size and (stored.type.dtype.is_float or stored.type.quantization)
    ]
    if not choices or isinstance(node, op.Dequantize):
        return None
    index, stored = random.choice(choices)
    values, how = stored.array.astype(np.float64), random.randrange(3)
    if how == 0:
        values.reshape(-1)[random.randrange(values.size)] += 0.5 * np.abs(values).max() or 0.1
    elif how == 1 and values.ndim and len(values) > 1:
        values[random.randrange(1, len(values))] = values[0]
    else:
        values = values * 1.05
    if stored.type.dtype.is_integer:
        limit = 1 << stored.type.dtype.bits - 1
        low = 0 if stored.type.dtype.numpy.kind == "u" else 1 - limit
        values = np.clip(values.round(), low, 2 * limit - 1 if low == 0 else limit - 1)
    with np.errstate(over="ignore"):
        changed = stored.with_fields(data=values.astype(stored.array.dtype))
    operands = list(node.operands)
    operands[index] = (
        changed if operands[index] is stored else operands[index].with_fields(x=changed)
    )
    return node.with_operands(operands)


def wrong_order(node, random):
    match node:
        case op.Sub() | op.Div() | op.Pow() | op.Comparison() | op.BatchMatMul() | op.SelectV2():
            return node.with_fields(x=node.y, y=node.x)
        case op.Concatenation(xs) | op.Pack(xs):
            return node.with_fields(xs=random.sample(list(xs), len(xs)))
    return None


FAULTS = (wrong_axis, wrong_padding, wrong_activation, wrong_constant, wrong_order)


def seeded(module, fault, random):
    """A copy with one such fault, and where it is; None if the module has no place for one."""
    module = module.copy()
    nodes = [node for graph in module.graphs for node in graph.operators()]
    # A fault in a loop mostly keeps it from ending, which is slow to find and not silent.
    loops = {graph for node in nodes if isinstance(node, op.While) for graph in node.subgraphs}
    nodes = [n for n in nodes if n.graph not in loops and not isinstance(n, op.Multiple)]
    for node in random.sample(nodes, len(nodes)):
        try:
            new = fault(node, random)
            if new is None or new is node or typed(new).type.shape != node.type.shape:
                continue
        except CircleOptError:
            continue
        node.graph.replace(node, new.with_fields(type=node.type))
        return module, f'{node.code} "{node.name[-40:]}"'
    return None


class Subject:
    def __init__(self, stage, path, module):
        self.stage, self.path, self.result = stage, path, module
        circleopt.optimize(module)
        entry, model = Entry.main(module), Model(module)
        *_, trial = make_trials(stage, model, entry, module.main.type.inputs)
        usages, random = [Usage.of(node) for node in module.main.inputs], np.random.default_rng(99)
        batch = [draw(usages, trial.shapes, [s] * len(usages), random) for s in ORACLE_STYLES]
        self.calls = list(map(entry.call, batch))
        self.answers = self.answered(module)

    def answered(self, module):
        try:
            return self.stage.attempt(model := Model(module), self.calls)
        finally:
            self.stage.discard(model)

    def changes_an_answer(self, module):
        answers = self.answered(module)
        if all(isinstance(answer, str) for answer in answers):
            raise RunError(answers[0])
        pairs = zip(self.answers, answers, strict=True)
        return any(
            isinstance(b, str) or any(compare(*both).fault for both in zip(a, b, strict=True))
            for a, b in pairs
            if not isinstance(a, str)
        )

    def verify(self, module):
        reference = Reference(self.stage, self.path, fixed_sizes=True)
        verdict = reference.check(module)
        self.stage.discard(reference.model)
        return verdict


def subjects(stage, folder, most_seconds):
    for path in sorted(p for p in folder.rglob("*") if p.suffix in (".circle", ".tflite")):
        module = circleopt.load(path)
        if len(module.main.operators()) > 1 and cost_of(module.main) <= most_seconds:
            try:
                yield Subject(stage, path, module)
            except CircleOptError:  # LiteRT does not run it
                continue


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, default=MODELS)
    parser.add_argument("--count", type=int, default=600, help="how many faults to seed")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--most-ms", type=float, default=4, help="leave out slower models")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", circleopt.CircleOptWarning)
    totals, used, seen = Counter(), set(), set()
    with Stage() as stage:
        models = list(subjects(stage, arguments.folder, arguments.most_ms / 1000))
        for subject in models:
            if not (verdict := subject.verify(subject.result)).ok:
                totals["false alarm", ""] += 1
                print(f"FALSE ALARM {subject.path.name}\n{verdict}", flush=True)
        for seed in range(arguments.first, arguments.first + 50 * arguments.count):
            if len(seen) == arguments.count or not models:
                break
            random = Random(seed)
            subject, fault = random.choice(models), FAULTS[seed % len(FAULTS)]
            if not (found := seeded(subject.result, fault, random)):
                continue
            if (key := (subject.path, fault, found[1])) in seen:
                continue
            try:
                changes = subject.changes_an_answer(found[0])
            except CircleOptError:  # it no longer runs, which is not a silent fault
                continue
            seen.add(key)
            used.add(subject.path)
            verdict = subject.verify(found[0])
            caught = verdict.status == "different"
            outcome = ["unseen", "only verify", "MISSED", "caught"][2 * changes + caught]
            totals[outcome, fault.__name__] += 1
            if len(seen) % 50 == 0:
                print(f"{len(seen)} faults so far", file=sys.stderr, flush=True)
            if outcome == "MISSED":
                print(f"MISSED seed {seed}: {subject.path.name}, {fault.__name__} at {found[1]}")
                print(verdict, flush=True)
    columns = ("caught", "MISSED", "only verify", "unseen")
    print(f"{'':18}", *(f"{column:>12}" for column in columns))
    for name in (fault.__name__ for fault in FAULTS):
        print(f"{name:18}", *(f"{totals[column, name]:12}" for column in columns))
    alarms = totals["false alarm", ""]
    print(f"{len(seen)} faults in {len(used)} models; {alarms} false alarms in {len(models)}")
    return int(alarms > 0 or any(outcome == "MISSED" for outcome, _ in +totals))


if __name__ == "__main__":
    sys.exit(main())
