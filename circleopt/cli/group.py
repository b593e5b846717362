"""Choosing the command: the first word names one, or else the line means `optimize`."""

from __future__ import annotations

import os
from importlib import import_module
from typing import TYPE_CHECKING

import click

from circleopt.version import __version__

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

COMMANDS = ("optimize", "passes", "inspect", "print", "diff", "check", "verify", "bench")
"""Each is the `command` of the module of that name."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"circleopt.cli.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*COMMANDS, "--version", *ctx.help_option_names):
            if args[0].isalpha() and not os.path.exists(args[0]):
                from circleopt.errors import UsageError, suggestion

                if hint := suggestion(args[0], COMMANDS):
                    raise UsageError(f"{args[0]!r} is neither a file nor a command{hint}")
            args = ["optimize", *args]
        return super().parse_args(ctx, args)

    def format_usage(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        formatter.write_usage(ctx.command_path, "IN OUT [OPTIONS]")
        formatter.write_usage(ctx.command_path, "COMMAND [ARGS]...", prefix="       ")

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        optimize = self.get_command(ctx, "optimize")
        assert optimize is not None
        options = [p for p in optimize.params if isinstance(p, click.Option)]
        parameters = [*options, *self.get_params(ctx)]
        with formatter.section("Options"):
            formatter.write_dl([row for p in parameters if (row := p.get_help_record(ctx))])
        self.format_commands(ctx, formatter)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        from click.shell_completion import CompletionItem

        return super().shell_complete(ctx, incomplete) or [CompletionItem(incomplete, type="file")]


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="circleopt %(version)s")
def circleopt() -> None:
    """Make Circle and TFLite models faster.

    IN is a .circle, .tflite, .ctxt or .onnx file. OUT's extension picks the format. Each of
    circle2circle's flags, such as --fuse_instnorm, means its --pass.
    """
