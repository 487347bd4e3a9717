"""The command line. Commands import the numerical libraries only when they run."""

import gc

from linbayes.cli.app import commands
from linbayes.cli.console import own_streams


def main() -> None:
    """Run the command line as the whole of this process."""
    # A short run is mostly imports, whose objects are never garbage. Sparing the collector from
    # going over them, while they load and again at exit, shortens the run.
    gc.set_threshold(200_000)
    own_streams()
    try:
        # On Windows, click would take the ~ of a formula for a home folder, and expand patterns.
        commands(prog_name="linbayes", windows_expand_args=False)
    finally:
        gc.freeze()
