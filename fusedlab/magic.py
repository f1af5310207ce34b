"""`%%explain` and `%%measure`: run a notebook cell under a recorder, and show the report."""

import re
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from fusedlab.autofix.cells import Cell, History, functions_in_their_cells, old_code_at
from fusedlab.autofix.patch import Patch
from fusedlab.autofix.replay import Replay, Replayer
from fusedlab.autofix.rerun import ForkServer, fork_server, release_device_memory
from fusedlab.autofix.search import find_patch
from fusedlab.autofix.source import Change, diff
from fusedlab.autofix.trial import Plan, Result
from fusedlab.faults.explain import Explanation, recording
from fusedlab.memory.find_leaks import LeakReport, watching_growth
from fusedlab.observe.notebook import cell_number
from fusedlab.observe.tracebacks import from_file

_OPTIONS = re.compile(r"(?:(--diff|--fix)(?:\s+--choice[\s=]+([1-9]\d*))?)?")


def register(shell: Any) -> None:
    magic = _Magic(shell)
    shell.register_magic_function(magic.explain, "cell", "explain")
    shell.register_magic_function(magic.measure, "cell", "measure")


class _Magic:
    def __init__(self, shell: Any) -> None:
        self._shell, self._history = shell, History(shell)

    def explain(self, line: str, body: str) -> Explanation:
        """Run the cell, and name the lines behind each in-place fault.

        `%%explain --diff` shows a proved patch, or the choices for a stale graph. `--fix` shows
        the fixed cell, and `--fix --choice 2` the cell with that choice. They run the cell again,
        with the earlier statements that it needs, in processes that change and send nothing.
        """
        if not (options := _OPTIONS.fullmatch(line.strip())):
            raise UsageError(
                f"%%explain takes --diff, --fix or nothing, then perhaps --choice N, but got {line}"
            )
        cell = self._cell("explain", line, body)
        choice = int(options[2]) if options[2] else None
        try:
            return self._explain([*self._history.cells(), cell], options[1], choice)
        except BaseException as error:
            error.__traceback__ = from_file(error.__traceback__, cell.source.file)
            raise

    def measure(self, line: str, body: str) -> LeakReport:
        """Run the cell's loop, and report a step's memory, what grows, and who holds it."""
        if line.strip():
            raise UsageError(f"%%measure takes no options, but got {line}")
        cell, report = self._cell("measure", line, body), LeakReport()
        try:
            with (
                functions_in_their_cells([*self._history.cells(), cell]),
                watching_growth(report, sys._getframe()),
            ):
                value = cell.run(self._shell)
        except BaseException as error:  # it stops Run All, after the report
            display(report)
            error.__traceback__ = from_file(error.__traceback__, cell.source.file)
            raise
        if value is not None:
            display(value)
        return report

    def _cell(self, magic: str, line: str, body: str) -> Cell:
        typed = self._history.running
        if not typed.rstrip().endswith(body.rstrip()) or f"%%{magic}" not in typed:
            typed = f"%%{magic} {line}\n{body}"  # it was called as a function
        return Cell.of(self._shell, typed, self._number())

    def _number(self) -> int:
        """The running cell's number. Some IPython releases have already moved `execution_count`."""
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_stack(None)]
        numbers = (number for number in map(cell_number, files[::-1]) if number is not None)
        return next(numbers, self._shell.execution_count)

    def _explain(self, cells: list[Cell], option: str | None, choice: int | None) -> Explanation:
        replayer = Replayer(self._shell, cells, self._history.last_lines) if option else None
        report, start = Explanation(), time.monotonic()
        with fork_server() if option else nullcontext() as server:
            with server.backup.installed() if server else nullcontext():
                self._run(cells, report)
            places = (p for each in report.findings for p in (each.written_at, each.saved_at) if p)
            if old_code := old_code_at(list(places), cells):
                unseen = f"the source that ran, as the kernel holds old code: {old_code}"
                report.blind_spots.append(unseen)
            if not (server and replayer and report.findings):
                return report
            if old_code:
                report.patch = Patch(f"No patch: the kernel holds old code. {old_code}.")
                return report
            try:
                patch = self._search(server, replayer, report, time.monotonic() - start)
            except KeyboardInterrupt:
                patch = Patch("No patch: interrupted.")
        by_file = {each.source.file: each for each in cells}
        for finding in report.findings:
            if any(each.diff for each in finding.choices):
                diffs = (_shown(changes, by_file, "--diff") for changes in patch.choices)
                pairs = zip(finding.choices, diffs, strict=True)
                here = f" of {cells[-1].source.name}"
                finding.choices = tuple(
                    replace(each, do=each.do.replace(here, ""), diff=text) for each, text in pairs
                )
        patch = patch.choosing(choice)
        patch = patch.applied() if option == "--fix" else patch
        report.patch = replace(patch, as_cells=_shown(patch.changes, by_file, option))
        return report

    def _run(self, cells: list[Cell], report: Explanation) -> None:
        """Run the cell under the recorder. An error that the report does not explain is raised."""
        try:
            with functions_in_their_cells(cells), recording(report, sys._getframe()):
                value = cells[-1].run(self._shell)
        except BaseException as error:
            if report.error is error and report._error_is_explained:
                traceback.clear_frames(error.__traceback__)  # or the report would keep tensors
                return
            if report.findings:
                display(replace(report, error=None))
            raise
        if value is not None:
            display(value)

    def _search(
        self, server: ForkServer, replayer: Replayer, report: Explanation, seconds: float
    ) -> Patch:
        release_device_memory()
        server.start(in_a_new_python=True)
        with self._progress() as count_run:

            def rerun(replay: Replay, plan: Plan) -> Result:
                count_run()
                return server.run(replay, plan)

            if isinstance(replay := replayer.find(rerun, report.findings[0]), str):
                return Patch(
                    "No patch: nothing can be proved, as a replay of the cells that this one needs "
                    f"{replay}. Restart the kernel and run them, or try the command on a script."
                )
            sources = replay.sources
            patch = find_patch(report, partial(rerun, replay), None, seconds, sources)
        if (patch.changes or patch.choices) and sources[1:]:
            earlier = ", ".join(f"[{each.cell}]" for each in sources[:-1])
            replayed = f"Each run first replayed what it needs from cell{'s' * bool(sources[2:])}"
            return replace(patch, verdict=f"{patch.verdict} {replayed} {earlier}.")
        return patch

    @contextmanager
    def _progress(self) -> Iterator[Callable[[], None]]:
        handle = display({}, raw=True, display_id=True) if hasattr(self._shell, "kernel") else None
        runs = count(1)

        def show(data: dict[str, str]) -> None:
            if handle:
                handle.update(data, raw=True)

        try:
            yield lambda: show({"text/plain": f"Trying edits: run {next(runs)}"})
        finally:
            show({})


def _shown(changes: list[Change], cells: dict[str, Cell], option: str | None) -> str:
    parts = []
    for change in changes:
        old, new = change.old, change.new
        if cell := cells.get(old.file):
            old, new = (replace(each, text=cell.as_typed(each.text)) for each in (old, new))
        if cell and option == "--fix":
            lines = (line for line in new.text.splitlines() if not line.startswith("%%explain"))
            text = "\n".join(lines).strip("\n")
            parts.append(f"# {new.name}, fixed\n{text}\n")
        else:
            parts.append(diff(old, new))
    return "\n".join(parts)
