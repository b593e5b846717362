"""Field tables and option classes, generated from schemas/."""

from typing import Any, TypeAlias, dataclass_transform

Graph: TypeAlias = Any
"""A circleopt.graph.Graph. That is made of nodes, so nodes and their options cannot import it."""


@dataclass_transform(kw_only_default=True, eq_default=False, frozen_default=True)
class Options:
    """An options table: a node class that inherits one takes its fields as keywords."""
