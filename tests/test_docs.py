"""Runs every command and snippet of the manual, and checks that it and the package agree."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import circleopt
from circleopt.cli.optimize import command
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.M | re.S)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tools := tmp_path / "bin").mkdir()
    for name, start in (("circleopt", "-m circleopt"), ("python", "")):
        (tools / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {start} "$@"\n')
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.chdir(tmp_path)


@pages
def test_snippets(page, scratch):
    names = {}
    for language, code in blocks(page):
        assert language in ("python", "sh", "ctxt", "text", "json")
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        elif language == "ctxt":
            assert circleopt.check(circleopt.parse(code)).ok
        elif language == "sh" and code.startswith("pip install"):
            assert code in (ROOT / ".ci" / "run").read_text(), "CI runs the commands that install"
        elif language == "sh":
            result = subprocess.run(["bash", "-e", "-c", code], capture_output=True, text=True)
            assert result.returncode == 0, code + result.stdout + result.stderr


@pages
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("package", [circleopt, circleopt.edit, circleopt.targets])
def test_every_exported_name_exists_and_is_described(package):
    manual = "".join(page.read_text() for page in PAGES)
    for name in package.__all__:
        assert getattr(package, name)
        assert re.search(rf"[`.@]{name}\b", manual), name


def test_every_option_is_described():
    page = (ROOT / "docs" / "command-line.md").read_text()
    shown = [option.opts for option in command.params if not getattr(option, "hidden", True)]
    assert shown and [names for names in shown if not any(f"`{n}" in page for n in names)] == []
