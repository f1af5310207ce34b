"""`fusedlab explain`: run a script as Python would, under the recorder."""

import argparse
import os
import sys
import time
from contextlib import ExitStack, suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fusedlab.cli.arguments import output_file, positive_integer
from fusedlab.cli.endings import before_sudden_exit, stopping_after
from fusedlab.cli.ranks import Rank
from fusedlab.cli.reporter import Reporter
from fusedlab.faults.explain import fill_in, recording
from fusedlab.faults.fixes.search import find_patch
from fusedlab.faults.fixes.standby import Runner, standby
from fusedlab.faults.programs import Script, compile_file


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "explain",
        help="run a script and name the lines behind its in-place faults",
        usage="%(prog)s [--diff | --fix] [--steps N] [--json FILE] [--html FILE] "
        "(script.py | -m module) [ARG ...]",
        allow_abbrev=False,
    )
    again = "; runs the program several more times"
    mending = parser.add_mutually_exclusive_group()
    mending.add_argument("--diff", action="store_true", help=f"print a proved patch{again}")
    mending.add_argument("--fix", action="store_true", help=f"write a proved patch{again}")
    parser.add_argument(
        "--steps", type=positive_integer, metavar="N", help="stop after N optimizer steps"
    )
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write the report as JSON")
    parser.add_argument("--html", type=output_file, metavar="FILE", help="write it as one page")
    parser.add_argument("-m", action="store_true", dest="is_module", help="run a module by name")
    parser.add_argument(
        "argv", nargs=argparse.PARSER, metavar="script.py", help="and its arguments"
    )
    parser.set_defaults(run=run, parser=parser)


def run(arguments: argparse.Namespace) -> int:
    argv = arguments.argv[1:] if arguments.argv[0] == "--" else arguments.argv
    script, rank = Script(argv, arguments.is_module), Rank.of_this_process()
    if problem := _problem(script, arguments, rank):
        arguments.parser.error(problem)
    title = f"fusedlab explain {Path(argv[0]).name}"
    reporter = Reporter(title, arguments.json, arguments.html, rank)
    report, start, folder = reporter.report, time.monotonic(), os.getcwd()

    def finish() -> int:
        reporter.ended()
        fails = bool(report.findings) or report.error is not None
        if run_again and report.findings and not isinstance(report.error, KeyboardInterrupt):
            os.chdir(folder)  # for the names in the diff
            fails = not _mend(reporter, run_again, arguments, time.monotonic() - start)
        rank.has_reported(fails, after_error=report.error is not None)
        return int(fails)

    def finish_suddenly(status: int) -> int:
        fill_in(report, recorder)
        report.error = SystemExit(status) if status else None
        with stack:
            return finish()

    with ExitStack() as stack:
        mends = arguments.diff or arguments.fix
        run_again = stack.enter_context(standby(script)) if mends else None
        with (
            suppress(BaseException),
            recording(report, sys._getframe()) as recorder,
            before_sudden_exit(finish_suddenly, on_sigterm=rank.of > 1),
            stopping_after(arguments.steps, reporter.say),
        ):
            reporter.follow(recorder)
            script.run({})
        return finish()


def _mend(
    reporter: Reporter, run_again: Runner, arguments: argparse.Namespace, seconds: float
) -> bool:
    """Whether the files are mended."""
    reporter.say(
        "Looking for a patch: the program runs again, with its output and files set aside."
    )
    try:
        patch = find_patch(reporter.report, run_again, arguments.steps, seconds)
    except KeyboardInterrupt:
        reporter.say("Interrupted. No file was changed.")
        return False
    reporter.report.patch = patch = patch.applied() if arguments.fix else patch
    reporter.write_files(reporter.report)
    reporter.say(patch.verdict)
    reporter.print_diff()
    return patch.is_written


def _problem(script: Script, arguments: argparse.Namespace, rank: Rank) -> str | None:
    name, path = script.argv[0], Path(script.argv[0])
    outputs = [path.resolve() for path in (arguments.json, arguments.html) if path]
    if len({path.resolve(), *outputs}) <= len(outputs):
        return "the script, --json and --html must be different files"
    if rank.of > 1 and (arguments.diff or arguments.fix):
        return "--diff and --fix need a run in one process, as with --nproc-per-node 1"
    if script.is_module:
        package = name.partition(".")[0]
        is_found = package and (PathFinder.find_spec(package, [os.getcwd()]) or find_spec(package))
        return None if is_found else f"there is no module named {name}"
    if path.suffix == ".ipynb":
        return f"{path.name} is a notebook: use the %%explain magic in it"
    try:
        compile_file(name, {})
    except OSError as error:
        return f"cannot read {path.absolute()}: {error.strerror}"
    except (SyntaxError, ValueError) as error:
        return f"{path.name} is not valid Python: {error}"
    return None
