"""`%%explain`: run a notebook cell under the recorder, and show the report."""

import contextlib
import dataclasses
import sys
import time
import traceback
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from fusedlab.faults.cells import Cell
from fusedlab.faults.explain import Explanation, recording
from fusedlab.faults.fixes.patch import diff
from fusedlab.faults.fixes.search import find_patch
from fusedlab.faults.fixes.source import Change
from fusedlab.faults.fixes.standby import standby
from fusedlab.observe.notebook import cell_number
from fusedlab.observe.tracebacks import from_file


def register(shell: Any) -> None:
    shell.register_magic_function(_Magic(shell).explain, "cell", "explain")


class _Magic:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._whole_cell = ""
        shell.events.register("pre_run_cell", self._cell_starts)

    def explain(self, line: str, body: str) -> Explanation:
        """Run the cell, and name the lines behind each in-place fault.

        `%%explain --diff` shows a proved patch, and `%%explain --fix` the mended cell. Both run
        the cell again several times, in copies of the kernel that are thrown away.
        """
        option = line.strip()
        if option not in ("", "--diff", "--fix"):
            raise UsageError(f"%%explain takes --diff, --fix or nothing, but got {option}")
        cell = Cell(self._shell, self._lines_above(body), body, self._number())
        try:
            return _explain(cell, option)
        except BaseException as error:
            error.__traceback__ = from_file(error.__traceback__, cell.file)
            raise

    def _cell_starts(self, info: Any) -> None:
        self._whole_cell = info.raw_cell

    def _lines_above(self, body: str) -> int:
        whole, body = self._whole_cell.rstrip(), body.rstrip()
        return whole.removesuffix(body).count("\n") if whole.endswith(body) else 1

    def _number(self) -> int:
        """Not `shell.execution_count`, which some releases of IPython have moved on by now."""
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        numbers = (number for number in map(cell_number, files) if number is not None)
        return next(numbers, self._shell.execution_count)


def _explain(cell: Cell, option: str) -> Explanation:
    report = Explanation()
    with standby(cell) if option else contextlib.nullcontext() as run_again:
        start = time.monotonic()
        _run(cell, report)
        if not (run_again and report.findings):
            return report
        patch = find_patch(report, run_again, None, time.monotonic() - start)
    patch = patch.applied() if option == "--fix" else patch
    shown = (_shown(change, cell, option) for change in patch.changes)
    report.patch = dataclasses.replace(patch, shown="\n".join(shown))
    return report


def _shown(change: Change, cell: Cell, option: str) -> str:
    old, new = (
        dataclasses.replace(each, text=cell.as_typed(each.text))
        for each in (change.old, change.new)
    )
    if option == "--fix" and new.cell is not None:
        return f"# {new.name}, mended\n{new.text.strip()}\n"
    return diff(old, new)


def _run(cell: Cell, report: Explanation) -> None:
    """The report takes the place of an error that it explains. Any other stops Run All."""
    try:
        with recording(report, sys._getframe()):
            value = cell.run({})
    except BaseException as error:
        if report.error is error and report._error_is_explained:
            return
        if report.findings:
            display(dataclasses.replace(report, error=None))
        raise
    if value is not None:
        display(value)
