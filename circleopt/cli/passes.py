"""`circleopt passes`."""

from __future__ import annotations

import json

import click

_HEADINGS = {
    "default": "The default pipeline (exact)",
    "optional": "Only when named (exact)",
    "lossy": "Only when named (lossy: answers may change)",
    "edit": "Edits of the interface",
    "setting": "Settings",
    "unsupported": "Not supported",
}


@click.command("passes")
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
def command(as_json: bool) -> None:
    """List every pass and circle2circle flag."""
    from circleopt.passes.registry import list_passes

    rows = list_passes()
    if as_json:
        click.echo(json.dumps([row._asdict() for row in rows]))
        return
    width = max(len(row.name) for row in rows) + 2
    for kind, heading in _HEADINGS.items():
        click.secho(heading, bold=True)
        for row in rows:
            if row.kind == kind:
                name = f"--{row.name}" if row.flag else row.name
                click.echo(f"  {name:{width}}  {row.description}")
        click.echo()
    click.echo("Each name goes after --pass. Those with dashes are also circle2circle's flags.")
