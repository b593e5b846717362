"""Field tables and option classes, generated from schemas/."""

from typing import dataclass_transform


@dataclass_transform(kw_only_default=True, eq_default=False, frozen_default=True)
class Options:
    """An options table: a node class that inherits one takes its fields as keywords."""
