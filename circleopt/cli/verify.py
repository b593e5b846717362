"""`circleopt verify A B`."""

from __future__ import annotations

import json
from collections.abc import Mapping

import click

from circleopt.cli.edits import dim_option


@click.command("verify")
@click.argument("a")
@click.argument("b")
@click.option("--data", metavar="FILE.npz", help="Inputs to use in place of seeded ones.")
@dim_option("Run a named axis at this size.")
@click.option("--fixed-sizes", is_flag=True, help="Try static axes at no other size.")
@click.option("--target", metavar="T", help="Also run this target's runtime, if it is installed.")
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86400, min_open=True),
    help="The time limit: by default 120, plus 1 for every 5 MB of A.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as JSON.")
def command(
    a: str,
    b: str,
    data: str | None,
    dims: Mapping[str, int],
    fixed_sizes: bool,
    target: str | None,
    seconds: float | None,
    as_json: bool,
) -> int:
    """Run A and B on LiteRT and compare their answers.

    They run with the built-in kernels and with XNNPACK; an ONNX file runs on onnxruntime. The
    exit status is 1 if the answers differ or could not be verified.
    """
    from circleopt.cli.progress import ProgressBar
    from circleopt.errors import warn
    from circleopt.verification.reference import verify

    class Activity(ProgressBar):
        def __str__(self) -> str:
            return self.activity

    with Activity(wanted=True) as bar:
        verdict = verify(
            a,
            b,
            data=data,
            dims=dims,
            fixed_sizes=fixed_sizes,
            target=target,
            seconds=seconds,
            progress=lambda text: setattr(bar, "activity", text),
        )
    for warning in verdict.warnings:
        warn(warning)
    click.echo(json.dumps(verdict.as_json()) if as_json else str(verdict))
    return int(not verdict.ok)
