"""What is known of a pass besides how to run it."""

from typing import NamedTuple

from circleopt.phase import Pass


class Entry(NamedTuple):
    """The first line of the pass's docstring is what `circleopt passes` prints."""

    implementation: Pass
    default: bool = True
    lossy: bool = False
    """Whether answers may differ by more than the default pipeline promises."""
