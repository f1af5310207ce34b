"""`fusedlab measure`: run a script as Python would, and report its memory and its leaks."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from fusedlab.cli.arguments import add_script_arguments, script_of
from fusedlab.cli.endings import before_sudden_exit, stopping_after
from fusedlab.cli.ranks import Rank
from fusedlab.cli.reporter import Output
from fusedlab.memory.find_leaks import GrowthWatch, LeakReport, watching_growth
from fusedlab.memory.growth import GrowthListener
from fusedlab.memory.sites import Site


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "measure",
        help="run a script, and report a step's memory and what grows from step to step",
        usage="%(prog)s [--steps N] [--json FILE] [--html FILE] (script.py | -m module) [ARG ...]",
        allow_abbrev=False,
    )
    add_script_arguments(parser, "stop after N optimizer steps, or with none N calls of a model")
    parser.set_defaults(run=run, parser=parser)


def run(arguments: argparse.Namespace) -> int:
    script, rank, report = script_of(arguments, "measure"), Rank.of_this_process(), LeakReport()
    title = f"fusedlab measure {Path(script.argv[0]).name}"
    output = Output(title, arguments.json, arguments.html, rank)

    def finish() -> int:
        output.write_files(report)
        output.say(str(report))
        fails = bool(report.leaks) or report.error is not None
        rank.has_reported(fails, after_error=report.error is not None)
        return int(fails)

    def exits(error: BaseException | None) -> int:
        watch.finish(error)
        return finish()

    with (
        suppress(BaseException),
        watching_growth(report, sys._getframe()) as watch,
        before_sudden_exit(exits, on_sigterm=rank.of > 1),
        stopping_after(arguments.steps, output.say, partial(_each_step, watch)),
    ):
        script.run({})
    return finish()


class _StepCounter(GrowthListener):
    def __init__(self, watch: GrowthWatch, callback: Callable[[object], None]) -> None:
        self._watch, self._callback = watch, callback

    def step_ended(self, risen: list[Site], by: Optimizer | Site | None) -> None:
        if isinstance(by, Optimizer) or (by and not self._watch.settled.has_optimizer):
            try:
                self._callback(by)
            except BaseException:
                self._watch.finish(None)  # before the script's functions return
                raise


@contextmanager
def _each_step(watch: GrowthWatch, callback: Callable[[object], None]) -> Iterator[None]:
    watch.recorder.listeners.append(_StepCounter(watch, callback))
    yield
