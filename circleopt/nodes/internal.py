"""Operators that no schema has. Importers make them, and no file ever holds one."""

from __future__ import annotations

from circleopt.nodes.base import Node
from circleopt.nodes.elementwise import Unary


class Internal(Node):
    """Passes may fuse it. What is left is decomposed before a file or a target sees it."""


class Erf(Unary, Internal):
    code = "ERF"
