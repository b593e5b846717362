"""Every pass, on a graph that it rewrites and on a near miss: the tables in this folder.

    [NAME]              the pass for the rows below; `default` is the whole pipeline
    %x: f32[2], ...     the parameters for the rows below
    + BODY => OPS       the pass leaves these operators, and the answers as they were
    ~ BODY              the answers for the row above, if it is lossy or LiteRT cannot run it
    - BODY              the pass declines, and the default pipeline keeps the answers
    = BODY              the default pipeline keeps the answers

An indented line goes on with the row above. W[2, 3] is a constant of random floats, P[2, 3] one
of positive floats, and Q[2, 3] one of int8 values with the scale 0.01.
"""

import re
from collections import Counter
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import circleopt
from circleopt.passes.registry import PASSES
from tests.support import (
    assert_declines,
    assert_same_values,
    random_inputs,
    run,
    to_bytes,
)

# What these remove or add cannot be written in a row.
TESTED_ELSEWHERE = {
    "infer_shapes": "tests/test_shape_rules.py",
    "fold_densify": "tests/simplify/test_folding.py",
    "remove_unused_subgraphs": "tests/simplify/test_folding.py",
    "unroll_unidirseqlstm": "tests/fuse/test_patterns.py",
}


class Row(NamedTuple):
    place: str
    sign: str
    name: str
    parameters: str
    body: str
    leaves: str
    reference: str = ""

    @property
    def passes(self):
        return None if self.name == "default" else [self.name]


def read_rows(path):
    rows, name, parameters = [], "", ""
    content = path.read_text("utf-8")
    for entry in re.finditer(r"^[^\s#].*(\n +.*)*", content, re.M):
        line = " ".join(entry[0].split())
        if line[0] == "[":
            name = line.strip("[]")
        elif line[0] == "%":
            parameters = line
        elif line[0] == "~":
            rows[-1] = rows[-1]._replace(reference=line[1:])
        else:
            assert line[0] in "+-=" and (line[0] == "+") == ("=>" in line), line
            body, _, leaves = line[1:].partition("=>")
            place = f"{path.name}:{content.count(chr(10), 0, entry.start()) + 1}"
            rows.append(Row(place, line[0], name, parameters, body, leaves))
    return rows


ROWS = [row for path in sorted(Path(__file__).parent.glob("*.txt")) for row in read_rows(path)]


def rows(sign):
    chosen = [row for row in ROWS if row.sign == sign]
    return pytest.mark.parametrize("row", chosen, ids=lambda row: f"{row.name}-{row.place}")


def built(row, body):
    seeds = count()

    def constant(found):
        shape = [int(size) for size in found[2].split(",")]
        values = np.random.default_rng(next(seeds)).standard_normal(shape).ravel()
        if found[1] == "Q":
            steps = (values * 40).clip(-127, 127).astype(int).tolist()
            return f"i8{shape}<scale=0.01> {{{str(steps)[1:-1]}}}"
        values = np.abs(values) + 0.1 if found[1] == "P" else values
        return f"f32{shape} {{{str(values.round(4).tolist())[1:-1]}}}"

    body = re.sub(r"\b([WPQ])\[([\d, ]+)\]", constant, body)
    module = circleopt.parse(f"def @main({row.parameters}) {{ {body} }}")
    circleopt.optimize(module, ["infer_shapes"])
    return module


def assert_same_answers(module, reference):
    dynamic = any(node.type.static_shape is None for node in reference.main.inputs)
    for size in (7, 10)[: 1 + dynamic]:
        feed = random_inputs(reference, size)
        for xnnpack in (False, True):
            assert_same_values(run(module, feed, xnnpack), run(reference, feed, xnnpack))


def operators(module):
    codes = (n.code for graph in module.graphs for n in graph.operators())
    return Counter(code.lower().replace("_2d", "2d") for code in codes)


@rows("+")
def test_rewrites(row):
    module = built(row, row.body)
    assert circleopt.optimize(module, row.passes).changed
    assert operators(module) == Counter(row.leaves.split())
    assert_same_answers(module, built(row, row.reference or row.body))
    assert_declines(circleopt.load(to_bytes(module)), row.passes)


@rows("=")
def test_keeps_answers(row):
    module = built(row, row.body)
    circleopt.optimize(module)
    assert_same_answers(module, built(row, row.body))


@rows("-")
def test_declines_NEG(row):
    assert_declines(built(row, row.body), row.passes)
    if "custom(" not in row.body:
        test_keeps_answers(row)


@pytest.mark.parametrize("sign", "+-")
def test_every_pass_has_both_kinds_of_row(sign):
    tested = {row.name for row in ROWS if row.sign == sign}
    assert PASSES.keys() - tested == TESTED_ELSEWHERE.keys()
