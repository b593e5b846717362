"""A progress bar, which shows only in a terminal and only once the work has taken a while."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Self

from circleopt.graph import Graph
from circleopt.nodes import Node
from circleopt.rewriting.runner import Pass, PhaseListener

if TYPE_CHECKING:
    from rich.progress import Progress

PATIENCE_SECONDS = 1.0


class ProgressBar(PhaseListener):
    def __init__(self, wanted: bool) -> None:
        self.activity = "reading"
        self._changes = 0
        self._display: Progress | None = None
        self._timer = threading.Timer(PATIENCE_SECONDS, self._show)
        self._wanted = wanted and sys.stderr.isatty()

    def begin_pass(self, current: Pass, graph: Graph) -> None:
        self.activity = current.name

    def changed(self, current: Pass, node: Node | None) -> None:
        self._changes += 1

    def __str__(self) -> str:
        return f"{self._changes:,} changes, {self.activity}"

    def _show(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.fields[state]}", markup=False)
        self._display = Progress(*columns, console=Console(stderr=True), transient=True)
        self._display.add_task("", total=None, state=self)
        self._display.start()

    def __enter__(self) -> Self:
        if self._wanted:
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._wanted:
            self._timer.cancel()
            self._timer.join()
        if self._display:
            self._display.stop()
