"""The command line: arguments and printing, nothing else.

Command modules import the rest of circleopt inside their functions, so that `--help` is quick.
"""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import click

from circleopt.cli.group import circleopt
from circleopt.errors import CircleOptError, CircleOptWarning, InternalError

SAID_NO, BAD_INPUT, OUR_BUG, INTERRUPTED = 1, 2, 3, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    # Folding does little linear algebra, and starting BLAS's threads takes longer than that.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    with warnings.catch_warnings():
        warnings.simplefilter("default", CircleOptWarning)
        warnings.showwarning = _show_warning
        try:
            return circleopt.main(arguments, "circleopt", standalone_mode=False) or 0
        except click.ClickException as error:
            error.show()
            return error.exit_code
        except click.Abort:
            return INTERRUPTED
        except Exception as error:
            if isinstance(error, CircleOptError) and not isinstance(error, InternalError):
                click.echo(f"error: {error}", err=True)
                return BAD_INPUT
            traceback.print_exc()
            click.echo(f"error: this is a bug in circleopt: {error}", err=True)
            return OUR_BUG


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
