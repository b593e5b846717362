"""`circleopt diff A B`."""

from __future__ import annotations

import click

_COLOURS = {"-": "red", "+": "green"}


@click.command("diff")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
def command(first: str, second: str) -> None:
    """Show what changed from A to B, op by op."""
    from circleopt import files
    from circleopt.report.diff import diff

    lines = str(diff(files.load(first), files.load(second))).split("\n")
    click.echo("\n".join(click.style(line, fg=_COLOURS.get(line[:1])) for line in lines))
