"""Runs the cases in */*.ctxt. A file tests the pass of its name; pipeline/ tests the default.

    // case: TITLE            a module follows, in the notation of notation.py
    // reference:             optional: a module with the right answers, where the pass is lossy
                              or LiteRT cannot run the case
    // expect:                what the passes make of the case; names do not count
    // expect: unchanged      or: they decline, and the default pipeline keeps the answers
    // expect: same answers   or: they may do anything that keeps the answers

    // pass: NAME, ...        other passes for the cases below; `default` is the whole pipeline
    // target: NAME           the target for the cases below, or `none`

Answers are compared on LiteRT, with and without XNNPACK, unless the title ends in `(not run)`.
With CIRCLEOPT_UPDATE_CASES=1, expectations that are empty or no longer hold are written anew.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest

import circleopt
from circleopt.passes.circle2circle import PARTS
from circleopt.passes.registry import PASSES
from tests.passes import notation
from tests.support import ROOT, assert_same_values, random_inputs, run_all, to_bytes

HERE = Path(__file__).parent
UNCHANGED, SAME_ANSWERS = "unchanged", "same answers"

# What these passes remove or add cannot be written as a case.
TESTED_IN_PYTHON = {
    "infer_shapes": "tests/shape_infer/test_shape_rules.py",
    "fold_densify": "tests/passes/simplify/test_folding.py",
    "remove_unused_subgraphs": "tests/passes/simplify/test_folding.py",
    "unroll_unidirseqlstm": "tests/passes/legalize/test_unroll_lstm.py",
}

_DIRECTIVE = "// (?:pass|target|case|reference|expect):"
_PART = re.compile(rf"^(?={_DIRECTIVE})// (\w+):(.*)\n?((?:(?!{_DIRECTIVE}).*\n?)*)", re.M)


class Case(NamedTuple):
    title: str
    passes: list[str] | None
    target: str | None
    source: str
    reference: str = ""
    expected: str = ""  # a module's text, UNCHANGED or SAME_ANSWERS
    span: tuple[int, int] = (0, 0)  # of the expectation, in the file

    def optimize(self, module):
        return circleopt.optimize(module, self.passes, target=self.target)


def read_cases(path):
    content, cases, case, target = path.read_text("utf-8"), {}, None, None
    passes = None if path.parent.name == "pipeline" else [path.stem]
    for part in _PART.finditer(content):
        kind, argument = part[1], part[2].strip()
        in_case = kind in ("reference", "expect")
        assert in_case == bool(case), f"{path}: {part[0][:60]!r} is out of place"
        # Padded, so that a parse error gives the line in the file.
        text = "\n" * content.count("\n", 0, part.start(3)) + part[3]
        if kind == "pass":
            passes = None if argument == "default" else re.split(r",\s*", argument)
        elif kind == "target":
            target = None if argument == "none" else argument
        elif kind == "case":
            assert argument not in cases, f"{path}: two cases are called {argument!r}"
            case = Case(argument, passes, target, text)
        elif kind == "reference":
            case = case._replace(reference=text)
        else:
            assert argument in ("", UNCHANGED, SAME_ANSWERS), f"{path}: cannot expect {argument!r}"
            # Comments after the expectation belong to the next case.
            own = re.match(r".*(?:\n(?:\n*[^/\n].*\n?)*)?", part[0])
            span = part.start(), part.start() + own.end()
            cases[case.title], case = case._replace(expected=argument or text, span=span), None
    assert cases and not case, f"{path}: an `// expect:` is missing"
    return cases


def typed_module(text):
    module = notation.read(text)
    circleopt.optimize(module, ["infer_shapes"])
    return module


def interface(module):
    return [(node.name, node.type) for node in module.main.inputs + module.main.outputs]


def round_tripped(module):
    """The module as loaded from its file, having checked that text and bytes both give it back."""
    stored, reread = to_bytes(module), circleopt.parse(circleopt.to_text(module))
    circleopt.assert_structural_equal(reread, module)
    assert to_bytes(reread) == stored
    loaded = circleopt.load(stored)
    assert to_bytes(loaded) == stored
    return loaded


def assert_same_answers(module, reference):
    """Dynamic axes are tried at two sizes."""
    dynamic = any(node.type.static_shape is None for node in module.main.inputs)
    feeds = [random_inputs(module, size) for size in (7, 10)[: 1 + dynamic]]
    jobs = [
        (content, feed, xnnpack)
        for content in (to_bytes(module, "tflite"), to_bytes(reference, "tflite"))
        for feed in feeds
        for xnnpack in (False, True)
    ]
    results, half = run_all(jobs), len(jobs) // 2
    for actual, expected in zip(results[:half], results[half:], strict=True):
        assert_same_values(actual, expected)


def check(case):
    original = typed_module(case.source)
    module = original.copy()
    summary = case.optimize(module)
    if case.expected == UNCHANGED:
        assert summary.passes == {}, f"it became\n{notation.write(module)}"
        assert to_bytes(module) == to_bytes(original)
        summary = circleopt.optimize(module, target=case.target)
    elif case.expected != SAME_ANSWERS:
        assert summary.changed, "nothing was rewritten"
        assert notation.matches(module, case.expected), f"it became\n{notation.write(module)}"
        assert case.optimize(round_tripped(module)).passes == {}, "its file was changed again"
        assert not case.optimize(module).changed, "a second run changed it again"

    assert interface(module) == interface(original)
    if summary.changed and not case.title.endswith("(not run)"):
        assert_same_answers(module, typed_module(case.reference) if case.reference else original)


def update_expectation(path, case):
    module = typed_module(case.source)
    changed = case.optimize(module).changed
    if case.expected in (UNCHANGED, SAME_ANSWERS):
        holds = case.expected == SAME_ANSWERS or not changed
    else:
        holds = changed and "def " in case.expected and notation.matches(module, case.expected)
    if not holds:
        content, (start, end) = path.read_text("utf-8"), case.span
        new = f"// expect:\n{notation.write(module)}" if changed else f"// expect: {UNCHANGED}\n"
        path.write_text(content[:start] + new + content[end:], "utf-8")


def check_or_update(path, case):
    if os.environ.get("CIRCLEOPT_UPDATE_CASES"):
        update_expectation(path, read_cases(path)[case.title])
        case = read_cases(path)[case.title]
    check(case)


FILES = {path: read_cases(path) for path in sorted(HERE.glob("*/*.ctxt"))}


@pytest.mark.parametrize(
    ("path", "case"),
    [
        pytest.param(path, case, id=f"{path.parent.name}/{path.stem}: {title}")
        for path, cases in FILES.items()
        for title, case in cases.items()
    ],
)
def test_case(path, case):
    check_or_update(path, case)


@pytest.mark.parametrize("word", ["transpose", "reshape"])
def test_inputs_round_trip_too(word):
    """Only a sample: the results of all cases do, and round trips are the slowest check."""
    for path in HERE.glob(f"simplify/*{word}.ctxt"):
        for case in FILES[path].values():
            round_tripped(notation.read(case.source))


def test_every_pass_has_a_file_with_both_kinds_of_case():
    def is_complete(path):
        kinds = {case.expected for case in FILES[path].values() if path.stem in (case.passes or ())}
        return UNCHANGED in kinds and bool(kinds - {UNCHANGED, SAME_ANSWERS})

    tested = {path.stem for path in FILES if is_complete(path)}
    assert PASSES.keys() - tested == TESTED_IN_PYTHON.keys()
    assert all((ROOT / test).exists() for test in TESTED_IN_PYTHON.values())


def test_files_mirror_the_source_folders():
    defined = {("circle2circle", each.name) for each in PARTS}
    for source in (ROOT / "circleopt" / "passes").glob("*/*.py"):
        names = re.findall(r"^(?:def )?(\w+)(?:\(| = )", source.read_text("utf-8"), re.M)
        defined |= {(source.parent.name, name) for name in names}
    places = {(path.parent.name, path.stem) for path in FILES if path.parent.name != "pipeline"}
    assert places - defined == set()


_WRONG = """\
// case: another operator
def @main(%x: f32[2, 9]) { transpose(%x, [0, 1]) * W[9] }
// expect:
def @main(%x: f32[2, 9]) { %x + W[9] }

// A comment on the next case.
// case: another constant type
def @main(%x: f32[2, 9]) { transpose(%x, [0, 1]) * W[9] }
// expect:
def @main(%x: f32[2, 9]) { %x * W[1, 9] }

// case: a constant that is spelled out is no placeholder
def @main(%x: f32[2, 9]) { transpose(%x, [0, 1]) * W[9] }
// expect:
def @main(%x: f32[2, 9]) { %x * f32[9] {2} }

// case: not declined
def @main(%x: f32[2, 9]) { transpose(%x, [0, 1]) * W[9] }
// expect: unchanged
"""


def test_wrong_expectations_fail_until_they_are_updated(tmp_path, monkeypatch):
    path = tmp_path / "remove_redundant_transpose.ctxt"
    path.write_text(_WRONG)
    for case in read_cases(path).values():
        monkeypatch.delenv("CIRCLEOPT_UPDATE_CASES", raising=False)
        with pytest.raises(AssertionError):
            check_or_update(path, case)
        monkeypatch.setenv("CIRCLEOPT_UPDATE_CASES", "1")
        check_or_update(path, case)
    right = "// expect:\ndef @main(%x: f32[2, 9]) { %x * W[9] }\n"
    assert path.read_text() == re.sub(r"// expect:(\n.*\n| unchanged\n)", right, _WRONG)


def test_wrong_answers_fail():
    source = "def @main(%x: f32[9]) { %x / P[9] }"
    case = Case("", ["replace_div_with_mul"], None, source, expected=source.replace("/", "*"))
    check(case)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check(case._replace(reference=case.expected))


def test_a_target_holds_for_the_cases_below_it(tmp_path):
    case = "def @main(%x: f32[1, 2, 4]) { %x * rsqrt(mean(%x * %x, [2], keep_dims=true) + 0.1) }\n"
    path = tmp_path / "fuse_rmsnorm.ctxt"
    path.write_text(
        f"// target: tflite-micro\n// case: a\n{case}// expect: unchanged\n"
        f"// target: none\n// case: b\n{case}// expect: unchanged\n"
    )
    with_target, without = read_cases(path).values()
    check(with_target)
    with pytest.raises(AssertionError, match="rms_norm"):
        check(without)
