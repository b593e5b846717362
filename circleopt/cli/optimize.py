"""`circleopt IN OUT`."""

from __future__ import annotations

import json

import click


@click.command("optimize")
@click.argument("source", metavar="IN")
@click.argument("destination", metavar="OUT")
@click.option("-O", "level", type=click.Choice(["0", "1"]), default="1")
@click.option("--pass", "passes", multiple=True)
@click.option("--skip", multiple=True)
def command(
    source: str, destination: str, level: str, passes: tuple[str, ...], skip: tuple[str, ...]
) -> None:
    """Optimize IN and write it to OUT."""
    from circleopt import files, pipeline

    module = files.load(source)
    files.convert(module, files.format_for(destination, module))
    summary = pipeline.optimize(module, [] if level == "0" else passes or None, skip=skip)
    files.save(module, destination)
    click.echo(json.dumps(summary.as_json()))
