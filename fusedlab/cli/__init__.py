"""The `fusedlab` command. Each module adds its subcommands with `register(subparsers)`."""

import argparse
from collections.abc import Sequence

from fusedlab.cli import bench, explain, lessons, measure


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    parser = argparse.ArgumentParser(prog="fusedlab", allow_abbrev=False)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (explain, measure, bench, lessons):
        command.register(subparsers)
    arguments = parser.parse_args(argv)
    return arguments.run(arguments)
