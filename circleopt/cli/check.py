"""`circleopt check MODEL`."""

from __future__ import annotations

import json
import warnings

import click

from circleopt.cli import targets


@click.command("check")
@click.argument("model", type=click.Path(readable=False))
@click.option("--target", metavar="T", help="Also list the operators that this device rejects.")
@click.option("--json", "as_json", is_flag=True, help="Print the verdict for programs.")
@click.option("--drop-unknown-fields", is_flag=True, help="Skip fields newer than our schemas.")
def command(model: str, target: str | None, as_json: bool, drop_unknown_fields: bool) -> int:
    """List every structural fault of a model.

    Exits with 1 if there is one, and with 2 if MODEL is no model at all.
    """
    from circleopt import files
    from circleopt.driver.check import check
    from circleopt.errors import printable
    from circleopt.report import arena

    findings = check(model, target=target, drop_unknown_fields=drop_unknown_fields)
    use = None
    if target == arena.TARGET and not findings.faults:
        with warnings.catch_warnings(action="ignore"):  # check has given them
            use = arena.ArenaUse.of(files.salvage(model, [], drop_unknown_fields))
    for warning in findings.warnings:
        click.echo(f"warning: {printable(str(warning))}", err=True)
    if as_json:
        click.echo(json.dumps({**findings.as_json(), **arena.arena_json(use)}, indent=2))
        return 0 if findings.ok else 1
    for fault in findings.faults:
        click.echo(printable(str(fault)))
    for line in targets.rejection_lines(findings.rejections, findings.fixable, target or ""):
        click.echo(line)
    for line in targets.fixed_shape_lines(findings.spared_by_fixed_shapes):
        click.echo(line)
    for line in use.lines() if use and findings.ok else ():
        click.echo(line)
    counts = {"problem": len(findings.problems), "warning": len(findings.warnings)}
    tally = [f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count]
    click.echo(f"{printable(model)}: {', '.join(['ok'] * findings.ok + tally)}")
    return 0 if findings.ok else 1
