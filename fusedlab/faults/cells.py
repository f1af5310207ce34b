"""A notebook cell as a program. Its lines keep the numbers that the editor shows."""

import ast
import gc
import inspect
import linecache
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import takewhile
from types import CodeType, FunctionType
from typing import Any

import numpy
import torch
from IPython.utils.capture import capture_output

from fusedlab.faults.programs import Trees, import_edited
from fusedlab.observe import internals
from fusedlab.observe.notebook import file_for_cell

_BODY = "_fusedlab_cell"  # what a cell magic below ours is given to run


class Cell:
    outlives_its_run = True

    def __init__(self, shell: Any, lines_above: int, body: str, number: int) -> None:
        self._shell = shell
        lines = body.splitlines()
        top = list(takewhile(lambda line: not line.strip() or line.startswith("%%"), lines))
        self._magics = [line[2:].partition(" ") for line in top if line.strip()]
        code = "\n".join(lines[len(top) :]) + "\n"
        self._is_silenced = code.rstrip().endswith(";")
        python = shell.transform_cell(code)
        self._typed = dict(zip(python.splitlines(), code.splitlines(), strict=False))
        if python.count("\n") != code.count("\n"):  # a magic went on over several lines
            self._typed.clear()
        self._typed.update((f"# {line}", line) for line in top)
        self.text = "\n" * lines_above + "".join(f"# {line}\n" for line in top) + python
        self.file = file_for_cell(shell, self.text, number)

    def run(self, edited: Trees) -> object:
        """The value of the last expression, which the notebook would show."""
        if edited:
            import_edited(edited)
            _edit_live_functions(edited)
        run: Callable[[], object] = partial(self._execute, *self._compile(edited))
        for name, _, arguments in reversed(self._magics):
            run = partial(self._under_magic, name, arguments, run)
        value = run()
        return None if self._is_silenced else value

    def as_typed(self, text: str) -> str:
        """With this cell's magics as they were before IPython made Python of them."""
        return "".join(f"{self._typed.get(line, line)}\n" for line in text.splitlines())

    def namespace(self) -> dict[str, Any]:
        """Without IPython's own names, which hold each earlier output."""
        hidden = self._shell.user_ns_hidden
        return {name: each for name, each in self._shell.user_ns.items() if name not in hidden}

    def prepare_to_rerun(self) -> str | None:
        capture_output().__enter__()  # for good: what this process displays must not be sent
        if torch.cuda.is_initialized():
            return "would need CUDA, which a forked kernel cannot use. Try the command on a script"
        if any(map(_is_shared, gc.get_objects())):
            return "could change the notebook's data, since some of it is in shared memory"
        return None

    def _compile(self, edited: Trees) -> tuple[CodeType, CodeType]:
        statements = list((edited.get(self.file) or ast.parse(self.text, self.file)).body)
        last: ast.expr = ast.fix_missing_locations(ast.Constant(None))
        if statements and isinstance(final := statements[-1], ast.Expr):
            last, statements = final.value, statements[:-1]
        compiler = self._shell.compile  # it remembers `from __future__ import`
        return (
            compiler(ast.Module(statements, []), self.file, "exec"),
            compiler(ast.Expression(last), self.file, "eval"),
        )

    def _execute(self, statements: CodeType, last: CodeType) -> object:
        exec(statements, self._shell.user_global_ns, self._shell.user_ns)
        return eval(last, self._shell.user_global_ns, self._shell.user_ns)

    def _under_magic(self, name: str, arguments: str, run: Callable[[], object]) -> object:
        """`%%time` would compile the cell under a name of its own, with no source."""
        body = f"{_BODY}{id(run)}"
        self._shell.user_ns[body] = run
        try:
            return self._shell.run_cell_magic(name, arguments, f"{body}()")
        finally:
            self._shell.user_ns.pop(body, None)


def _is_shared(value: Any) -> bool:
    """A forked process writes through to such memory."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return internals.has_values(value) and value.is_shared()
    return issubclass(type(value), numpy.memmap) and value.mode in ("r+", "w+")


def _edit_live_functions(edited: Trees) -> None:
    """Earlier cells and imports have run already, so an edit reaches only their functions."""
    swaps = {}
    for file, tree in edited.items():
        old, new = (
            compile(each, file, "exec") for each in ("".join(linecache.getlines(file)), tree)
        )
        swaps[file] = dict(zip(_codes(old), _codes(new), strict=True))
    for function in gc.get_objects():
        if type(function) is FunctionType:
            code = function.__code__
            in_file = swaps.get(code.co_filename) or swaps.get(_real_path(code.co_filename), {})
            if code in in_file:
                function.__code__ = in_file[code]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _codes(constant)


_real_path = cache(os.path.realpath)
