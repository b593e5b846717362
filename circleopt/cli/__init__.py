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
    for name in {"SIGTERM", "SIGHUP"} & vars(signal).keys():  # so that no temporary file stays
        if signal.getsignal(getattr(signal, name)) is signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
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
        except OSError as error:  # files have errors of ours, so this is a full or closed stdout
            click.echo(f"error: {error.strerror or error}", err=True)
            return BAD_INPUT
        except Exception as error:
            if isinstance(error, CircleOptError) and not isinstance(error, InternalError):
                click.echo(f"error: {error}", err=True)
                return BAD_INPUT
            sys.excepthook(type(error), error, error.__traceback__)
            click.echo(f"error: this is a bug in circleopt: {error}", err=True)
            return OUR_BUG


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    click.echo(f"warning: {message}", err=True)
