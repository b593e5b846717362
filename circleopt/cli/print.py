"""`circleopt print MODEL`."""

from __future__ import annotations

import click


@click.command("print")
@click.argument("source", metavar="MODEL")
@click.option("--full", is_flag=True, help="Leave nothing out, as in a .ctxt file.")
def command(source: str, full: bool) -> None:
    """Show a model in the text form, with large constants elided."""
    from circleopt import files
    from circleopt.formats.text import to_text

    click.echo(to_text(files.load(source), elide=not full), nl=False)
