"""Passes, tested by text: the cases in tests/cases/*.ctxt.

    // pass: NAME, ...      the passes for the cases below; `default` is the whole pipeline
    // case: TITLE          a module follows
    // expect:              what the passes make of it; names do not count
    // expect: unchanged    or that they decline

A title that ends in `(not run)` marks a case that LiteRT has no kernels for. With
CIRCLEOPT_UPDATE_CASES=1, expectations that are empty or no longer hold are written anew.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

import pytest

import circleopt
from circleopt.formats.text import parse, to_text
from circleopt.validate.equality import assert_structural_equal, structural_equal
from tests.support import assert_declines, assert_rewrites, to_bytes

_PART = re.compile(r"^// (pass|case|expect):(.*)\n?((?:(?!// (?:pass|case|expect):).*\n?)*)", re.M)


class Case(NamedTuple):
    passes: list[str] | None
    source: str
    expected: str | None  # None for unchanged
    span: tuple[int, int]  # of the expectation, in the file


def read_cases(path):
    content, cases, passes, waiting = path.read_text("utf-8"), {}, [], None

    def body(part):  # padded, so that errors give the line in the file
        return "\n" * content.count("\n", 0, part.start(3)) + part[3]

    for part in _PART.finditer(content):
        kind, argument = part[1], part[2].strip()
        assert (kind == "expect") == bool(waiting), f"{path}: {part[0][:60]!r} is out of place"
        if kind == "pass":
            passes = None if argument == "default" else re.split(r",\s*", argument)
        elif kind == "case":
            assert argument not in cases, f"{path}: two cases are called {argument!r}"
            assert passes != [], f"{path}: no `// pass:` comes before {argument!r}"
            waiting = argument, body(part)
        else:
            assert argument in ("", "unchanged"), f"{path}: cannot expect {argument!r}"
            (title, source), waiting = waiting, None
            cases[title] = Case(passes, source, None if argument else body(part), part.span())
    assert cases and not waiting, f"{path}: an `// expect:` is missing"
    return cases


def update_expectation(path, case):
    module = parse(case.source)
    changed = circleopt.optimize(module, case.passes).changed
    if changed == (case.expected is not None) and (
        not changed or (case.expected.strip() and structural_equal(module, parse(case.expected)))
    ):
        return
    content, (start, end) = path.read_text("utf-8"), case.span
    new = f"// expect:\n{to_text(module.main)}" if changed else "// expect: unchanged\n"
    path.write_text(content[:start] + new + "\n" * (end < len(content)) + content[end:], "utf-8")


def assert_round_trips(module):
    assert_structural_equal(parse(to_text(module)), module)
    stored = to_bytes(module)
    assert to_bytes(parse(to_text(module))) == stored
    assert to_bytes(circleopt.load(stored)) == stored


def check_case(path, title):
    if os.environ.get("CIRCLEOPT_UPDATE_CASES"):
        update_expectation(path, read_cases(path)[title])
    case = read_cases(path)[title]
    module = parse(case.source)
    assert_round_trips(module)
    if case.expected is None:
        circleopt.optimize(module, ["infer_shapes"])
        assert_declines(module, case.passes)
        return
    if title.endswith("(not run)"):
        assert circleopt.optimize(module, case.passes).changed, "nothing was rewritten"
        assert_declines(module, case.passes)
    else:
        assert_rewrites(module, case.passes)
    print(to_text(module.main))  # pytest shows it if the case fails
    assert_structural_equal(module, parse(case.expected))
    assert_round_trips(module)


@pytest.mark.parametrize(
    ("path", "title"),
    [
        pytest.param(path, title, id=f"{path.stem}: {title}")
        for path in sorted(Path(__file__).with_name("cases").glob("*.ctxt"))
        for title in read_cases(path)
    ],
)
def test_case(path, title):
    check_case(path, title)


_WRONG = """// pass: remove_redundant_transpose
// case: one
def @main(%x: f32[2, 3]) { relu(transpose(%x, [0, 1])) }
// expect:
def @main(%x: f32[2, 3]) { tanh(%x) }

// case: two
def @main(%x: f32[2, 3]) { relu(transpose(%x, [0, 1])) }
// expect: unchanged
"""


def test_wrong_expectations_fail_until_they_are_updated(tmp_path, monkeypatch):
    path = tmp_path / "cases.ctxt"
    path.write_text(_WRONG)
    for title in ("one", "two"):
        monkeypatch.delenv("CIRCLEOPT_UPDATE_CASES", raising=False)
        with pytest.raises(AssertionError):
            check_case(path, title)
        monkeypatch.setenv("CIRCLEOPT_UPDATE_CASES", "1")
        check_case(path, title)
    assert path.read_text().count("= relu(%x)") == 2
