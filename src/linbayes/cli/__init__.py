"""The command line. Commands import the numerical libraries only when they run."""

from linbayes.cli.app import main

__all__ = ["main"]
