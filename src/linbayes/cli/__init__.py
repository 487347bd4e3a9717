"""The command line. Commands import the numerical libraries only when they run."""

import gc
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import LazyLoader

from linbayes.cli.app import commands
from linbayes.cli.console import own_streams

# SciPy imports every package of NumPy's. These take a tenth of a short run, which never uses them.
_SELDOM_USED = ("numpy.f2py", "numpy.testing")


class _OnFirstUse:
    """A finder of modules under which the seldom used ones run only once they are used."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _SELDOM_USED else None
        if spec is not None and spec.loader is not None:
            spec.loader = LazyLoader(spec.loader)
        return spec


def main() -> None:
    """Run the command line as the whole of this process."""
    # A short run is mostly imports, whose objects are never garbage. Sparing the collector from
    # going over them, while they load and again at exit, shortens the run.
    gc.set_threshold(1_000_000)
    sys.meta_path.insert(0, _OnFirstUse)
    own_streams()
    try:
        # On Windows, click would take the ~ of a formula for a home folder, and expand patterns.
        commands(prog_name="linbayes", windows_expand_args=False)
    finally:
        gc.freeze()
