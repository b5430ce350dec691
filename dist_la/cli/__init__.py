"""The command line: parse, print and queue."""

from dist_la.cli.program import main

__all__ = ["main"]
