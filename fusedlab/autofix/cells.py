"""A notebook's cells as Python, with the line numbers that the editor shows.

1. IPython's own transforms make the Python. The lines that they drop or join are put back, and
   `%%time`, `%%capture` and `%time` give way to the code that they run.
2. IPython compiled the earlier cells under other names and lines. While a cell is explained, each
   live function runs the same code as compiled here, so that every place is in a known cell.
"""

import ast
import asyncio
import gc
import inspect
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cache, cached_property, partial
from itertools import takewhile
from pathlib import Path
from traceback import walk_tb
from types import CodeType, FunctionType
from typing import Any

from fusedlab.autofix.source import Source
from fusedlab.observe.notebook import add_cell, cell_number
from fusedlab.observe.places import SourceLine, short_name

_OURS = ("explain", "measure")
_RUN_THEIR_CELL = (*_OURS, "time", "capture", "prun")
_TIME = re.compile(r"%time\s+")


@dataclass(frozen=True)
class Cell:
    """A cell as Python (rule 1). `source` has one line for each line that was `typed`."""

    source: Source
    typed: tuple[str, ...]
    magics: tuple[tuple[str, str], ...]  # the cell magics at its top, each with its arguments
    timed: frozenset[int]  # the lines under `%time`

    @classmethod
    def of(cls, shell: Any, typed: str, number: int) -> "Cell":
        lines = typed.rstrip().split("\n")
        top = list(takewhile(lambda line: not line.strip() or line.startswith("%%"), lines))
        magics = tuple(line[2:].partition(" ")[::2] for line in top if line.strip())
        body = lines[len(top) :]
        python = _aligned(body, shell.transform_cell("\n".join(body) + "\n").split("\n")[:-1])
        python = [f"# {line}" if line.strip() else "" for line in top] + python
        timed = _timed_lines("\n".join(python))
        for at in timed:
            python[at - 1] = _TIME.sub("", lines[at - 1], count=1)
        text = "\n".join(python) + "\n"
        file = shell.compile.cache(text, number, raw_code=f"{text}# {number}")
        add_cell(file, text, number)
        return cls(Source(file, text, cell=number), tuple(lines), magics, timed)

    @cached_property
    def statements(self) -> list[ast.stmt]:
        """The cell's statements. Empty if it is in another language, or is not valid Python."""
        with suppress(SyntaxError, ValueError):
            if all(name in _RUN_THEIR_CELL for name, _ in self.magics):
                return ast.parse(self.source.text).body
        return []

    @cached_property
    def functions(self) -> dict[object, CodeType]:
        """The code of each function and class in the cell, keyed by `_identity`.

        The cell is compiled both whole and a statement at a time, since a call such as `torch.f()`
        gets other bytecode when it is compiled together with `import torch`.
        """
        whole, found = self.statements, dict[object, CodeType]()
        for part, flags in ((p, f) for p in [whole, *([s] for s in whole)] for f in _FLAGS):
            with suppress(SyntaxError):
                code = compile(ast.Module(part, []), self.source.file, "exec", flags, True)
                found |= {_identity(each): each for each in codes_in(code)}
        return found

    def as_typed(self, text: str) -> str:
        """Put the magics back into `text`, which is this cell's Python, perhaps edited."""
        python, edited = self.source.text.split("\n")[:-1], text.split("\n")[:-1]
        moved, lines = dict(zip(python, self.typed, strict=True)), list[str]()
        for change, start, end, *new in SequenceMatcher(None, python, edited, False).get_opcodes():
            block = [moved.get(line, line) for line in edited[slice(*new)]]
            if change == "replace" and end in self.timed and block[-1] == edited[new[1] - 1]:
                block[-1] = re.sub(r"^\s*", r"\g<0>%time ", block[-1])
            lines += self.typed[start:end] if change == "equal" else block
        return "".join(f"{line}\n" for line in lines)

    def run(self, shell: Any) -> object:
        """Run the cell in the kernel, and return the value that the notebook would show."""
        ours = next(at for at, (name, _) in enumerate(self.magics) if name in _OURS)
        run: Callable[[], object] = partial(self._execute, shell)
        for name, arguments in reversed(self.magics[ours + 1 :]):
            run = partial(_under_magic, shell, partial(shell.run_cell_magic, name, arguments), run)
        value = run()
        return None if self.source.text.rstrip().endswith(";") else value

    def _execute(self, shell: Any) -> object:
        def execute(statements: list[ast.stmt]) -> object:
            return run_statements(statements, self.source.file, shell.user_ns, shell.compile.flags)

        def timed(statement: ast.stmt) -> object:
            magic = partial(shell.run_line_magic, "time")
            return _under_magic(shell, magic, partial(execute, [statement]))

        tree, actions = ast.parse(self.source.text, self.source.file), list[object]()
        for node in list(ast.walk(tree)):
            for block in (getattr(node, name, None) for name in ("body", "orelse", "finalbody")):
                for at, each in enumerate(block if isinstance(block, list) else ()):
                    if each.lineno in self.timed:
                        call = ast.parse(f"_fusedlab_timed[{len(actions)}]()").body[0]
                        block[at] = ast.increment_lineno(call, each.lineno - 1)  # type: ignore[index]
                        actions.append(partial(timed, each))
        shell.user_ns["_fusedlab_timed"] = actions
        try:
            return execute(tree.body)
        finally:
            shell.user_ns.pop("_fusedlab_timed", None)


class History:
    """The cells that this kernel has run. Those before `%load_ext` come from IPython's history."""

    def __init__(self, shell: Any) -> None:
        self._shell, self._running = shell, list[Any]()
        self._typed = list(enumerate(shell.history_manager.input_hist_raw))[1:]
        self.last_lines: dict[int, int] = {}  # in each cell that raised, the last line to replay
        self._cell = cache(partial(Cell.of, shell))
        shell.events.register("pre_run_cell", self._starts)
        shell.events.register("post_run_cell", self._ended)

    @property
    def running(self) -> str:
        """The whole text of the cell that is running, with its magics."""
        return self._running[0].raw_cell if self._running else ""

    def cells(self) -> list[Cell]:
        cells = []
        for number, typed in dict.fromkeys(self._typed):
            with suppress(Exception):  # IPython could not transform it, so it never ran
                cells.append(self._cell(typed, number))
        return cells

    def _starts(self, info: Any) -> None:
        self._running.append(info)

    def _ended(self, result: Any) -> None:
        if self._running and result and self._running[-1] is result.info:
            self._running.pop()
        if result and not self._running:  # `%%capture` runs its body as a cell too
            number = result.execution_count or self._shell.execution_count
            self._typed.append((number, typed := result.info.raw_cell.rstrip("\n")))
            self._note_error(result.error_in_exec, typed, number)

    def _note_error(self, error: BaseException | None, typed: str, number: int) -> None:
        frames = walk_tb(error.__traceback__) if error else ()
        lines = (line for frame, line in frames if cell_number(frame.f_code.co_filename))
        if (line := next(lines, None)) and not typed.lstrip().startswith("%%"):
            line += typed.partition(typed.lstrip())[0].count("\n")
            if isinstance(error, KeyboardInterrupt):  # that statement might never end
                starts = (each.lineno for each in self._cell(typed, number).statements)
                line = max((start for start in starts if start <= line), default=1) - 1
            self.last_lines[number] = line


@contextmanager
def functions_in_their_cells(cells: list[Cell]) -> Iterator[None]:
    """For this block, give each live function its code as compiled from these cells (rule 2)."""
    ours, number_of = {cell.source.file for cell in cells}, cache(cell_number)
    with ExitStack() as stack:
        for function in _live_functions():
            code = function.__code__
            number = number_of(code.co_filename)
            if code.co_filename in ours or not (number or code.co_filename == "<timed exec>"):
                continue
            likeliest = sorted(cells, key=lambda cell: cell.source.cell == number)[::-1]
            identity = _identity(code)
            if same := next(filter(None, (c.functions.get(identity) for c in likeliest)), None):
                stack.callback(setattr, function, "__code__", code)
                function.__code__ = same
        yield


def old_code_at(lines: list[SourceLine], cells: list[Cell]) -> str | None:
    """How the code that ran on these lines differs from what the user now sees, if it does."""
    latest = {name: (cell, code) for cell in cells for name, code in _definitions(cell).items()}
    for line in lines:
        for cell in (each for each in cells if each.source.file == line.file):
            around = (s for s in cell.statements if s.lineno <= line.line <= (s.end_lineno or 0))
            name = getattr(next(around, None), "name", None)
            if name and latest[name][1] != _definitions(cell)[name]:
                newer = latest[name][0].source.name
                return f"`{name}` was defined again in {newer}. Build what uses it again"
        if line.cell is None and line.function != "<module>" and not _is_as_on_disk(line):
            return f"{short_name(line)} has changed since it was imported. Restart the kernel"
    return None


def run_statements(statements: list[ast.stmt], file: str, names: Any, flags: int) -> object:
    """Run statements as IPython does: with top-level `await`, and returning the last value."""
    last: ast.expr = ast.fix_missing_locations(ast.Constant(None))
    if statements and isinstance(final := statements[-1], ast.Expr):
        last, statements = final.value, statements[:-1]
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    for code in (
        compile(ast.Module(statements, []), file, "exec", flags, dont_inherit=True),
        compile(ast.Expression(last), file, "eval", flags, dont_inherit=True),
    ):
        value = eval(code, names)
        if code.co_flags & inspect.CO_COROUTINE:
            with ThreadPoolExecutor(1) as thread:  # the kernel's own loop is waiting for us
                value = thread.submit(asyncio.run, value).result()
    return value


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """The code objects of the functions and classes inside `code`, at any depth."""
    for constant in filter(inspect.iscode, code.co_consts):
        yield constant
        yield from codes_in(constant)


# With `from __future__ import annotations`, and without.
_FLAGS = [ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | future for future in (0x1000000, 0)]


def _identity(code: CodeType) -> object:
    """A key that is equal for the same function, in whichever file and line it starts."""
    constants = (_identity(each) if inspect.iscode(each) else each for each in code.co_consts)
    if not code.co_flags & inspect.CO_OPTIMIZED:  # a class body has its line among its constants
        constants = (each for each in constants if not isinstance(each, int))
    return code.co_qualname, code.co_code, code.co_names, code.co_linetable, *constants


def _live_functions() -> list[FunctionType]:
    return [each for each in gc.get_objects() if type(each) is FunctionType]


def _is_as_on_disk(line: SourceLine) -> bool:
    running = {
        _identity(code)
        for code in (function.__code__ for function in _live_functions())
        if (code.co_filename, code.co_name) == (line.file, line.function)
    }
    try:
        now = compile(Path(line.file).read_bytes(), line.file, "exec", dont_inherit=True)
    except (OSError, SyntaxError):
        return not Path(line.file).exists()
    return not running or bool(running & set(map(_identity, codes_in(now))))


def _definitions(cell: Cell) -> dict[str, str]:
    return {each.name: ast.dump(each) for each in cell.statements if hasattr(each, "name")}


def _aligned(typed: list[str], python: list[str]) -> list[str]:
    """Pad the Python to the typed lines, with a blank for each line that a transform joined."""
    lines: list[str] = []
    for _, start, end, *new in SequenceMatcher(None, typed, python, False).get_opcodes():
        block = python[slice(*new)]
        lines += block + [""] * (end - start - len(block))
    return lines if len(lines) == len(typed) else (python + [""] * len(typed))[: len(typed)]


def _timed_lines(python: str) -> frozenset[int]:
    """The lines with a `%time` outside any function, where it only runs its statement."""
    try:
        nodes: list[Any] = list(ast.walk(ast.parse(python)))
    except (SyntaxError, ValueError):
        return frozenset()
    inside = {each for node in nodes if hasattr(node, "decorator_list") for each in ast.walk(node)}
    calls = (node for node in nodes if isinstance(node, ast.Call) and node not in inside)
    start = "get_ipython().run_line_magic('time',"
    return frozenset(call.lineno for call in calls if ast.unparse(call).startswith(start))


def _under_magic(shell: Any, magic: Callable[[str], object], run: Callable[[], object]) -> object:
    """Call `run` under a magic such as `%time`, and raise its error afterwards.

    Given the code itself, the magic would compile it under another name, and might hide the error.
    """
    name, errors = f"_fusedlab_run_{id(run)}", list[BaseException]()

    def run_and_keep_error() -> object:
        try:
            return run()
        except BaseException as error:
            errors.append(error)
            return None

    shell.user_ns[name], result = run_and_keep_error, shell.displayhook.exec_result
    try:
        value = magic(f"{name}()")
    finally:
        shell.user_ns.pop(name, None)
        shell.displayhook.exec_result = result  # `%%capture` runs a cell of its own
    if errors:
        raise errors.pop()
    return value
