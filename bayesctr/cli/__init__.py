"""The `bayesctr` command: parse arguments, call a workflow and print its results.

The command modules import everything else lazily, so that `--help` is fast. Typer shows the
docstring of each command function as its help text.
"""

from bayesctr.cli.main import main

__all__ = ["main"]
