"""`fusedlab explain`: run a script as Python would, under the recorder."""

import argparse
import os
import signal
import sys
import time
import traceback
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from fusedlab.autofix.patch import Patch
from fusedlab.autofix.programs import Script
from fusedlab.autofix.rerun import ForkServer, fork_server, release_device_memory
from fusedlab.autofix.search import find_patch
from fusedlab.autofix.trial import Plan, Result
from fusedlab.cli.arguments import add_script_arguments, positive_integer, script_of
from fusedlab.cli.endings import before_sudden_exit, ending_as_python_does, stopping_after
from fusedlab.cli.ranks import Rank
from fusedlab.cli.reporter import Reporter
from fusedlab.faults.explain import fill_in, recording
from fusedlab.faults.recorder import Recorder


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "explain",
        help="run a script and name the lines behind its in-place faults",
        usage="%(prog)s [(--diff | --fix) [--choice N]] [--steps N] [--json FILE] [--html FILE] "
        "(script.py | -m module) [ARG ...]",
        allow_abbrev=False,
    )
    again = "; runs the program several more times"
    fixing = parser.add_mutually_exclusive_group()
    fixing.add_argument("--diff", action="store_true", help=f"print a proved patch{again}")
    fixing.add_argument("--fix", action="store_true", help=f"write a proved patch{again}")
    parser.add_argument(
        "--choice", type=positive_integer, metavar="N", help="take this repair of a stale graph"
    )
    add_script_arguments(parser, "stop after N optimizer steps")
    parser.set_defaults(run=run, parser=parser)


def run(arguments: argparse.Namespace) -> int:
    script, rank = script_of(arguments, "explain"), Rank.of_this_process()
    if arguments.choice and not (arguments.diff or arguments.fix):
        arguments.parser.error("--choice needs --diff or --fix")
    if rank.of > 1 and (arguments.diff or arguments.fix):
        arguments.parser.error(
            "--diff and --fix need a run in one process, as with --nproc-per-node 1"
        )
    with ExitStack() as cleanup:
        return _Run(script, arguments, rank, cleanup).status()


class _Run:
    def __init__(
        self, script: Script, arguments: argparse.Namespace, rank: Rank, cleanup: ExitStack
    ) -> None:
        self._script, self._arguments, self._rank, self._cleanup = script, arguments, rank, cleanup
        title = f"fusedlab explain {Path(script.argv[0]).name}"
        self._reporter = Reporter(title, arguments.json, arguments.html, rank)
        self._report = self._reporter.report
        self._server: ForkServer | None = None
        if arguments.diff or arguments.fix:
            self._server = cleanup.enter_context(fork_server())
            self._server.start(in_a_new_python=False)
        self._start, self._folder = time.monotonic(), os.getcwd()

    def status(self) -> int:
        with (
            suppress(BaseException),
            ending_as_python_does() if self._server else nullcontext() as self._end_script,
            self._server.backup.installed() if self._server else nullcontext(),
            recording(self._report, sys._getframe()) as recorder,
            before_sudden_exit(partial(self._exits, recorder), on_sigterm=self._rank.of > 1),
            stopping_after(self._arguments.steps, self._reporter.say),
        ):
            self._reporter.follow(recorder)
            self._script.run({})
        return self._finish()

    def _exits(self, recorder: Recorder, error: BaseException | None) -> int:
        fill_in(self._report, recorder)
        self._report.error, self._end_script = error, None  # its threads are still running
        with self._cleanup:
            return self._finish()

    def _finish(self) -> int:
        self._reporter.ended()
        has_error = self._report.error is not None
        fails = has_error or bool(self._report.findings)
        if self._server and self._report.findings:
            patch = self._patch(self._server)
            self._reporter.show(patch)
            fails = not (patch.is_written and patch.is_complete)
        self._rank.has_reported(fails, after_error=has_error)
        return int(fails)

    def _patch(self, server: ForkServer) -> Patch:
        interrupted = Patch("No patch: interrupted. `--steps N` makes each run shorter.")
        if isinstance(self._report.error, KeyboardInterrupt):
            return interrupted
        seconds = time.monotonic() - self._start
        if self._end_script:
            self._end_script()
        if self._report.error:
            traceback.clear_frames(self._report.error.__traceback__)
        release_device_memory()
        with suppress(ValueError):  # on any thread but the main one
            signal.signal(signal.SIGINT, signal.default_int_handler)  # and not the script's
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.chdir(self._folder)  # for the names in the diff

        def rerun(plan: Plan) -> Result:
            count_run()
            return server.run(self._script, plan)

        try:
            with self._reporter.progress() as count_run:
                patch = find_patch(self._report, rerun, self._arguments.steps, seconds)
        except KeyboardInterrupt:
            return interrupted
        patch = patch.choosing(self._arguments.choice)
        return patch.applied() if self._arguments.fix else patch
