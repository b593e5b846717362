"""Write the tables of passes and flags into the manual: `python -m tools.update_docs [--check]`."""

import argparse
import sys
from pathlib import Path

from circleopt import list_passes

DOCS = Path(__file__).resolve().parents[1] / "docs"
MARK = "<!-- The rest is written by tools/update_docs.py. -->\n"


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def described(row):
    return row.description.replace("*", r"\*").replace("|", r"\|")


def passes_page():
    sections = {
        "default": "The default pipeline, in order",
        "optional": "Exact, but only when named",
        "lossy": "Lossy, and only when named",
    }
    for kind, title in sections.items():
        rows = [[f"`{row.name}`", described(row)] for row in list_passes() if row.kind == kind]
        yield f"\n## {title}\n\n{table(['Pass', 'What it does'], rows)}"


def flags_page():
    kinds = {"default": "exact, default", "optional": "exact"}
    rows = [
        [
            f"`--{row.name}`",
            "O1" * (row.flag == "O1"),
            kinds.get(row.kind, row.kind),
            described(row),
        ]
        for row in sorted(list_passes())
        if row.flag
    ]
    yield f"\n## All {len(rows)} flags\n\n{table(['Flag', 'Preset', 'Kind', 'What it does'], rows)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only say whether they are current")
    check = parser.parse_args().check
    for name, page in (("passes.md", passes_page), ("circle2circle.md", flags_page)):
        old = (DOCS / name).read_text()
        new = old.partition(MARK)[0] + MARK + "".join(page())
        if check and new != old:
            sys.exit(f"docs/{name} is out of date; run python -m tools.update_docs")
        if new != old:
            (DOCS / name).write_text(new)


if __name__ == "__main__":
    main()
