"""Choosing the command: the first word names one, or else the line means `optimize`."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec

import click

from circleopt import __version__

COMMANDS = ("optimize", "passes", "inspect", "print", "diff", "check", "verify", "bench")
"""Each is the `command` of the module of that name."""


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS or not find_spec(f"circleopt.cli.{cmd_name}"):
            return None
        command: click.Command = import_module(f"circleopt.cli.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*COMMANDS, "--version", *ctx.help_option_names):
            args = ["optimize", *args]
        return super().parse_args(ctx, args)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="circleopt %(version)s")
def circleopt() -> None:
    """Make Circle and TFLite models faster."""
