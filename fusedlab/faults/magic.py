"""`%%explain`: run a notebook cell under the recorder, and show the report."""

import sys
from typing import Any

from IPython.core.error import UsageError

from fusedlab.faults.explain import Explanation, recording


def register(shell: Any) -> None:
    def explain(line: str, cell: str) -> Explanation:
        """Run the cell, catch its error, and name the lines behind each in-place fault."""
        if line.strip():
            raise UsageError("%%explain takes no arguments")
        # The first line keeps the numbers as the editor shows them.
        source = "# %%explain\n" + shell.transform_cell(cell)
        code = compile(source, shell.compile.cache(source, shell.execution_count), "exec")
        report = Explanation()
        try:
            with recording(report, sys._getframe()):
                exec(code, shell.user_global_ns, shell.user_ns)
        except Exception as error:
            if report.error is not error:
                raise
        return report

    shell.register_magic_function(explain, "cell")
