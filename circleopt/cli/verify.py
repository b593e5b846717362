"""`circleopt verify A B`."""

from __future__ import annotations

import json

import click


@click.command("verify")
@click.argument("a")
@click.argument("b")
@click.option("--data", metavar="FILE.npz", help="Inputs to use in place of seeded ones.")
@click.option("--json", "as_json", is_flag=True, help="Print the verdict as JSON.")
def command(a: str, b: str, data: str | None, as_json: bool) -> int:
    """Run A and B on LiteRT and compare their answers.

    An ONNX file runs on onnxruntime, or without that on onnx's reference evaluator. The exit
    status is 1 if the answers differ or a model cannot be run.
    """
    from circleopt.errors import warn
    from circleopt.verification.reference import verify

    verdict = verify(a, b, data=data)
    for warning in verdict.warnings:
        warn(warning)
    click.echo(json.dumps(verdict.as_json()) if as_json else str(verdict))
    return int(not verdict.ok)
