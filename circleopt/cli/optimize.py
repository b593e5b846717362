"""`circleopt IN OUT`."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import click

from circleopt.cli.edits import Edits, apply_edits, edit_options, load_for
from circleopt.errors import CircleOptWarning
from circleopt.verification.verdict import VerificationError

_Function = Callable[..., Any]


class _WithFlags(click.Command):
    """Reads each of circle2circle's flags, which all have an underscore, as its `--pass`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = {name for parameter in self.params for name in parameter.opts}
        for index, word in enumerate(args[: args.index("--")] if "--" in args else args):
            flag = word.partition("=")[0]
            if flag.startswith("--") and "_" in flag and flag not in own:
                from circleopt.passes.registry import require_flag

                require_flag(flag.removeprefix("--"))
                args[index] = f"--pass={word.removeprefix('--')}"
        return super().parse_args(ctx, args)


def _names(_: click.Context, __: click.Parameter, lists: Iterable[str]) -> list[str]:
    return [name.strip() for names in lists for name in names.split(",")]


def _signatures(_: click.Context, __: click.Parameter, texts: list[str]) -> Any:
    if texts:
        from circleopt.edit.signatures import parse_signatures

        return parse_signatures(texts)
    return None


def _pass_names(_: click.Context, __: click.Parameter, start: str) -> list[str]:
    from circleopt.passes.registry import list_passes

    return [row.name for row in list_passes() if row.name.startswith(start)]


def _passes(flag: str, name: str, help: str) -> Callable[[_Function], _Function]:
    listed: dict[str, Any] = {"multiple": True, "callback": _names, "shell_complete": _pass_names}
    return click.option(flag, name, metavar="NAME", help=help, **listed)


@click.command("optimize", cls=_WithFlags)
@click.argument("source", metavar="IN", type=click.Path(readable=False))
@click.argument("destination", metavar="OUT", type=click.Path(readable=False))
@click.option(
    "-O",
    "level",
    type=click.Choice(["0", "1"]),
    help="-O1 is the default pipeline; -O0 runs no pass.",
)
@_passes("--pass", "passes", "Run only these passes; repeatable, or comma-separated.")
@_passes("--skip", "skip", "Leave out these passes.")
@click.option("--verify", is_flag=True, help="Compare the result with IN on LiteRT before writing.")
@click.option(
    "--data",
    metavar="X",
    type=click.Path(),
    help="Inputs for --verify and --quantize: an .npz file, or for --quantize a folder of samples.",
)
@click.option(
    "--quantize",
    "mode",
    metavar="MODE",
    help="fp16, dynamic-int8 or weights-int4; with --data, also int8 or int16x8.",
)
@click.option(
    "--max-error", metavar="E", type=float, help="The relative error that --quantize may add."
)
@click.option("--io-type", metavar="TYPE", help="int8, uint8 or int16 inputs and outputs.")
@click.option(
    "--target",
    metavar="T",
    help="Suit the model to a device: ethos-n, ethos-n-uint8, ethos-u55, ethos-u85, litert-cpu, "
    "litert-gpu, one, onert or tflite-micro.",
)
@click.option("--partition", is_flag=True, help="Outline what the target runs into functions.")
@click.option("--arena", metavar="SIZE", help="Fit tflite-micro's arena: min, or a size like 96k.")
@click.option("--strip", is_flag=True, help="Drop all that the runtime does not read.")
@click.option(
    "--signature",
    "signatures",
    metavar="NAME:AXIS=SIZE,...",
    multiple=True,
    callback=_signatures,
    help="Write a form with these axes frozen; repeatable. The forms share their weights.",
)
@edit_options
@click.option("--drop-unknown-fields", is_flag=True, help="Lose fields of a newer schema.")
@click.option("--report", metavar="FILE.html", type=click.Path(), help="Write a page on the run.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@click.option("-q", "--quiet", is_flag=True, help="Print no summary and no progress.")
@click.option("-v", "--verbose", is_flag=True, help="Also print what each pass did.")
def command(
    source: str,
    destination: str,
    level: str | None,
    passes: list[str],
    skip: list[str],
    verify: bool,
    data: str | None,
    mode: str | None,
    max_error: float | None,
    io_type: str | None,
    target: str | None,
    partition: bool,
    arena: str | None,
    strip: bool,
    signatures: dict[str, dict[str, int]] | None,
    edits: Edits,
    drop_unknown_fields: bool,
    report: str | None,
    as_json: bool,
    quiet: bool,
    verbose: bool,
) -> int:
    """Optimize IN and write the result to OUT.

    IN is a .circle, .tflite, .ctxt or .onnx file. OUT's extension picks the format. Each of
    circle2circle's flags, such as --fuse_instnorm, means its --pass.
    """
    from circleopt import files
    from circleopt.cli.progress import ProgressBar
    from circleopt.cli.summary import summary_lines
    from circleopt.driver.fixed_shapes import spared_by_fixed_shapes
    from circleopt.driver.optimize import optimize
    from circleopt.files.paths import extension
    from circleopt.formats import c_source
    from circleopt.report.summary import Figures, Summary
    from circleopt.targets import find_target

    if level == "0" and passes:
        raise click.UsageError("-O0 runs no pass, so it cannot go with --pass or a pass's flag")
    if "mute_warnings" in passes:
        warnings.simplefilter("ignore", CircleOptWarning)
    if report and os.path.realpath(report) in map(os.path.realpath, (source, destination)):
        raise click.UsageError("--report needs a file of its own")
    if mode is None and (max_error is not None or io_type is not None):
        raise click.UsageError("--max-error and --io-type go with --quantize")
    files.require_writable(destination)
    as_source = extension(destination) in c_source.EXTENSIONS
    if target is None and (arena is not None or as_source):
        target = "tflite-micro"
    try:
        with ProgressBar(not quiet) as progress:
            with files.blaming(source):
                module, edits = load_for(edits, source, drop_unknown_fields)
                loaded = Figures.of(module, None if target is None else find_target(target))
                old_size = files.stored_size(source)
                notes = apply_edits(module, edits)
                files.convert(module, files.format_for(destination, module))
                run: Callable[..., Summary] = optimize
                if mode is not None:
                    from circleopt.driver.quantize import quantize

                    run = partial(quantize, mode=mode, max_error=max_error, io_type=io_type)
                summary = run(
                    module,
                    passes=[] if level == "0" else passes or None,
                    skip=skip,
                    target=target,
                    partition=partition,
                    signatures=signatures,
                    arena=arena,
                    strip=strip,
                    verify=verify and (any(edits) or not os.path.isfile(source) or source),
                    data=data,
                    report=report,
                    listeners=[progress],
                    progress=lambda text: setattr(progress, "activity", text),
                )._replace(before=loaded)
            progress.activity = "writing"
            files.save(module, destination)
            if target and (fit := summary.target) and (as_json or not quiet):
                spared = spared_by_fixed_shapes(module, target, len(fit.rejections))
                summary = summary._replace(target=fit._replace(spared_by_fixed_shapes=spared))
    except VerificationError as error:
        click.echo(f"{error}\nerror: {destination} was not written", err=True)
        if as_json:
            click.echo(json.dumps({"verdict": error.verdict.as_json(), "pass": error.pass_name}))
        return 1
    sizes = old_size, os.path.getsize(destination)
    if as_source:  # what counts is the flash that it takes
        sizes = old_size, sum(map(len, files.serialize(module, "tflite")))
    if as_json:
        facts = summary.as_json()
        facts["before"]["file_bytes"], facts["after"]["file_bytes"] = sizes
        click.echo(json.dumps(facts))
    elif not quiet:
        if summary.target and extension(destination) == ".ctxt":  # text is larger in any case
            summary = summary._replace(target=summary.target._replace(replaced=()))
        lines = summary_lines(summary, sizes, per_pass=verbose, partitioned=partition)
        click.echo("\n".join(lines))
    for note in notes:  # the caller cannot use the model without these
        click.echo(note, err=as_json or quiet)
    return 0
