"""`circleopt bench A [B]`."""

from __future__ import annotations

import json

import click


@click.command("bench")
@click.argument("a")
@click.argument("b", required=False)
@click.option(
    "--data", metavar="FILE.npz", help="Inputs to time with, which also set dynamic axes."
)
@click.option("--signature", metavar="KEY", help="Time this signature, not the main graph.")
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600, min_open=True),
    default=1.0,
    show_default=True,
    help="CPU time to spend on each set of kernels.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(
    a: str, b: str | None, data: str | None, signature: str | None, seconds: float, as_json: bool
) -> None:
    """Time A on LiteRT, and B in turns with it.

    One thread runs them, with the built-in kernels and with XNNPACK. The figures are medians,
    with the quartiles in brackets; the speedup is A's time over B's.
    """
    from circleopt.verification.bench import bench

    result = bench(a, b, data=data, signature=signature, seconds=seconds)
    click.echo(json.dumps(result.as_json()) if as_json else str(result))
