"""What surrounds every command: plain errors, notices and a cluster."""

from __future__ import annotations

import io
import json
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

import click

from linbayes.display.progress import progress_bar
from linbayes.errors import ConvergenceWarning, DataWarning, InputError, visible

if TYPE_CHECKING:
    from linbayes.io.interop import Data


def tell(message: str) -> None:
    """Print a message on standard error, with any control characters made visible."""
    click.echo("\n".join(map(visible, message.split("\n"))), file=sys.stderr)


class Command(click.Command):
    """A command that warns when a flag that takes one value is given twice."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        typed = self.make_parser(ctx).parse_args(list(args))[2]
        for flag in dict.fromkeys(typed):
            if typed.count(flag) > 1 and not flag.multiple:
                tell(f"Warning: {flag.opts[-1]} was given twice. The last one is used.")
        return super().parse_args(ctx, args)


def own_streams() -> None:
    """Take over the process's standard output and error, which only its own `main` may do."""
    # Unbuffered output may write only part of its text, and say nothing.
    if isinstance(getattr(sys.stdout, "buffer", None), io.RawIOBase):
        sys.stdout = open(sys.stdout.fileno(), "w", encoding=sys.stdout.encoding, closefd=False)  # noqa: SIM115
    # A damaged file can make polars print a panic, which we report in our own words.
    if sys.stderr is not None:
        sys.stderr = open(os.dup(2), "w", 1, sys.stderr.encoding, "backslashreplace")  # noqa: SIM115
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def print_json(content: object) -> None:
    click.echo(json.dumps(content, indent=2, allow_nan=False))


def _abandon_unwritten_output() -> None:
    """Drop output that can't be written, or the interpreter would retry at exit and print why."""
    try:
        sys.stdout.flush()
    except OSError:
        with suppress(OSError):
            sys.stdout.close()


@contextmanager
def plain_messages() -> Iterator[None]:
    """Show each warning once on standard error, and bad input as one message with status 2."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(
                encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace"
            )
    shown: set[str] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            tell(f"Warning: {visible(str(message))}")

    # Leaving by an exception lets a half-written file be removed.
    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    previous = {
        number: signal.signal(number, lambda number, _: sys.exit(128 + number))
        for number in endings
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", DataWarning)
            warnings.simplefilter("always", ConvergenceWarning)
            warnings.showwarning = show
            yield
            sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        tell(f"Error: {error.filename or 'The output'} can't be written or read: {error.strerror}.")
        _abandon_unwritten_output()
        sys.exit(2)
    except InputError as error:
        tell(f"Error: {error}")
        sys.exit(2)
    except MemoryError:
        tell("Error: There is not enough memory for this model. Use fewer columns or levels.")
        sys.exit(2)
    except KeyboardInterrupt:
        tell("Interrupted.")
        sys.exit(130)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


@contextmanager
def located(data: str, workers: int | None, scheduler: str | None) -> Iterator[Data]:
    """Yield the data as `fit` should be given it: for a cluster to read, if one is asked for.

    The cluster's client, or else a progress bar, lasts as long as the block.
    """
    if workers is None and scheduler is None:
        with progress_bar():
            yield data
        return
    if workers is not None and scheduler is not None:
        raise InputError("Give --workers or --scheduler, not both.")
    from linbayes.io.open import OnCluster
    from linbayes.parallel.dask import import_dask

    distributed = import_dask("distributed")
    with ExitStack() as stack:
        quiet = {"distributed.admin.tick.limit": "1h", "logging": {"distributed": "critical"}}
        stack.enter_context(import_dask().config.set(quiet))
        address = scheduler or stack.enter_context(
            distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                silence_logs=50,
            )
        )
        try:
            stack.enter_context(distributed.Client(address, timeout=10))
        except (OSError, ValueError) as error:
            raise InputError(f"No Dask scheduler answers at {scheduler}.") from error
        yield OnCluster(data)
