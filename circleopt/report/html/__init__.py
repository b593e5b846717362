"""One page that shows what a run did. It needs neither a network nor scripts."""

from circleopt.report.html.history import History
from circleopt.report.html.page import render

__all__ = ["History", "render"]
