"""`%%explain`: run a notebook cell under the recorder, and show the report."""

import sys
import traceback
from typing import Any

from IPython.core.error import UsageError

from fusedlab.faults.explain import Explanation, recording
from fusedlab.observe.places import cell_number


def register(shell: Any) -> None:
    def explain(line: str, cell: str) -> Explanation:
        """Run the cell, catch its error, and name the lines behind each in-place fault."""
        if line.strip():
            raise UsageError("%%explain takes no arguments")
        # The first line keeps the numbers as the editor shows them.
        source = "# %%explain\n" + shell.transform_cell(cell)
        code = compile(source, shell.compile.cache(source, _running_cell(shell)), "exec")
        report = Explanation()
        try:
            with recording(report, sys._getframe()):
                exec(code, shell.user_global_ns, shell.user_ns)
        except Exception as error:
            if report.error is not error:
                raise
        return report

    shell.register_magic_function(explain, "cell")


def _running_cell(shell: Any) -> int:
    """Not `shell.execution_count`, which some releases of IPython have moved on by now."""
    numbers = (cell_number(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(None))
    return next((number for number in numbers if number is not None), shell.execution_count)
