"""The command line: arguments and printing, nothing else.

Command modules import the rest of circleopt inside their functions, so that `--help` is quick.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from circleopt.cli.group import circleopt
from circleopt.errors import CircleOptError, CircleOptWarning, InternalError

BAD_INPUT, OUR_BUG, INTERRUPTED = 2, 3, 130


def run() -> NoReturn:
    """The `circleopt` process."""
    # Folding does little linear algebra, and starting BLAS's threads takes longer than that.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Little but the graph is ever allocated, and the collector would walk it again and again.
    gc.set_threshold(1_000_000)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no temporary file stays
    status = main()
    gc.freeze()
    sys.exit(status)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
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
        except MemoryError:
            click.echo("error: out of memory", err=True)
            return BAD_INPUT
        except Exception as error:
            if isinstance(error, CircleOptError) and not isinstance(error, InternalError):
                click.echo(f"error: {error}", err=True)
                return BAD_INPUT
            sys.excepthook(type(error), error, error.__traceback__)
            click.echo(f"error: this is a bug in circleopt: {error}", err=True)
            return OUR_BUG


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
