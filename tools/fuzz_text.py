"""Mutate valid texts and read them: `python -m tools.fuzz_text [COUNT [SEED]]`.

Beside each mutant goes an invented call of a random operator.
Each must give a module or a CircleOptError. A module must then print, parse back equal, and be
written as a flatbuffer or refused with a CircleOptError.
"""

from __future__ import annotations

import random
import re
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from circleopt.errors import CircleOptError, CircleOptWarning, InternalError
from circleopt.files import serialize
from circleopt.formats import text
from circleopt.formats.text.operators import NAMES, kind_of
from circleopt.validate.equality import assert_structural_equal

ROOT = Path(__file__).resolve().parents[1]
PIECES = re.compile(r'[%@]?"[^"\n]*"|[%@]?[A-Za-z_]\w*|-?\d[\w.]*|#\[|->|\s+|.')
NUMBERS = ["0", "-1", "1", "2", "3", "65536", "2147483648", str(2**63), "9" * 400, "1e39", "nan"]
ODDITIES = [
    *NUMBERS, *"(){}[]<>,;:=.?*-\"\\\0\ufeff\udcff", "/*", "//", "#[", "none", "true", "()", "[]",
    "{}", '""', ".0", "if", "else", "let", "return", "def", "meta[0]", "@main", "(" * 100, "string",
    "bool", "i4", "c64", "resource", "#[unchecked]", "[[1, 2], [3]]", "result_count=1000000000",
]  # fmt: skip
OPERANDS = [
    "%a", "%a", "%b", "%c", "%d", "%e", "none", "0", "1", "-1", "2.5", "[]", "[0]", "[1, 2]", '"s"',
    "[0, 2, 3, 1]", "[[1, 1], [0, -9]]", "shape(%a)", "f32[2, 1, 1, 2] {1}", str(2**62), "(%a, %a)",
]  # fmt: skip
OPTIONS = {
    "int": NUMBERS[:8], "float": ["0.1", "-0.0", "nan"], "bool": ["true", "false"], "str": ['"s"'],
    "Sequence[int]": ["[]", "[-1, 2]", "[9]"], "DType": ["i64", "string"], "Padding": ["VALID"],
    "bytes": ['b"a"', "{a=[1, {}]}", f"{{a={2**70}}}", '{"é\\0"=none}'], "Graph": ["@f"],
    "Sequence[Graph]": ["[@f, @f]"],
}  # fmt: skip


def samples() -> list[str]:
    """Whole files, and the functions of the pass cases one by one."""
    files = [ROOT / "examples/tiny.ctxt", *sorted(ROOT.glob("tests/text/*.ctxt"))]
    cases = "".join(path.read_text("utf-8") for path in sorted(ROOT.glob("tests/cases/*.ctxt")))
    functions = re.findall(r"^def @main.*?^}$", cases, re.MULTILINE | re.DOTALL)
    return [path.read_text("utf-8") for path in files] * (1 + len(functions) // 4) + functions


def _sort(piece: str) -> str:
    if piece in NAMES:
        return "operator"
    if re.fullmatch(r"[fiu]\d+", piece):
        return "dtype"
    return (
        "number" if piece.lstrip("-")[:1].isdigit() else "word" if piece[0].isalpha() else piece[0]
    )


def mutated(source: str, rng: random.Random) -> str:
    """Most changes swap a piece for its like, since those get past the syntax."""
    pieces = PIECES.findall(source)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        at = rng.choice([i for i, piece in enumerate(pieces) if piece.strip()] or [0])
        match rng.randrange(10):
            case 0:
                pieces[at : at + rng.choice((1, 1, 2, 8))] = [" "]
            case 1:
                pieces.insert(at, rng.choice(ODDITIES))
            case 2:
                pieces[at] = rng.choice(ODDITIES)
            case 3:
                start = rng.randrange(len(pieces))
                pieces[at:at] = pieces[start : start + rng.randrange(1, 30)]
            case 4 if rng.random() < 0.2:
                pieces[at:] = [" "]
            case _:
                at = rng.choice([i for i, p in enumerate(pieces) if p[1:] or p.isdigit()] or [0])
                sort = _sort(pieces[at])
                others = {"operator": list(NAMES), "number": NUMBERS}.get(sort)
                pieces[at] = rng.choice(others or [p for p in pieces if _sort(p) == sort])
    return "".join(pieces)


def invented(rng: random.Random) -> str:
    """Any operator on any operands, to reach the typing rules that the samples do not."""
    name, cls = rng.choice(list(NAMES.items()))
    count = rng.randrange(4) if cls.variadic else len(cls.operand_names)
    arguments = [rng.choice(OPERANDS) for _ in range(count)]
    for key in cls.option_defaults:
        values = OPTIONS.get(kind_of(cls, key).removesuffix(" | None"))
        if values and (key in cls.required_options or rng.random() < 0.5):
            arguments.append(f"{key}={rng.choice(values)}")
    declared = rng.choice(["", "", ": f32", ": i8[2]<scale=1>", ": (f32, i32)", ": f32[*]"])
    callee = "def @f(%x) { %x }" if any("@f" in argument for argument in arguments) else ""
    return f"""{callee}
    def @main(%a: f32[n, 4, 4, 2], %b: f32[*], %c: i32[?], %d: i8[2, 0]<scale=0>, %e: bool) {{
      %y{declared} = {name}({", ".join(arguments)})
      return %y
    }}"""


def outcome(source: str) -> str:
    """Raises whatever should not have been raised."""
    try:
        module = text.read(memoryview(source.encode("utf-8", "surrogateescape")), "fuzz.ctxt")
    except InternalError:
        raise
    except CircleOptError:
        return "refused"
    text.to_text(module, elide=True)
    assert_structural_equal(text.parse(text.to_text(module)), module)
    try:
        with warnings.catch_warnings(action="ignore", category=CircleOptWarning):
            b"".join(serialize(module, module.format))
    except InternalError:
        raise
    except CircleOptError:
        return "read, but not written"
    return "read and written"


def mutants(count: int, seed: int) -> Iterator[str]:
    rng, sources = random.Random(seed), samples()
    for _ in range(count):
        yield mutated(rng.choice(sources), rng)
        yield invented(rng)


def main(count: int = 50_000, seed: int = 0) -> int:
    outcomes: Counter[str] = Counter()
    slowest = 0.0, 0
    for number, source in enumerate(mutants(count, seed)):
        start = time.process_time()
        try:
            outcomes[outcome(source)] += 1
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"FAILED with {type(error).__name__} at {frame.filename}:{frame.lineno}"
            if place not in outcomes:
                print(f"--- mutant {number}\n{source!a}\n{traceback.format_exc(-4)}")
            outcomes[place] += 1
        slowest = max(slowest, (time.process_time() - start, number))
    for name, times in outcomes.most_common():
        print(f"{times:7} {name}")
    print(f"the slowest, number {slowest[1]}, took {slowest[0]:.2f} s of CPU")
    return any(name.startswith("FAILED") for name in outcomes)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
