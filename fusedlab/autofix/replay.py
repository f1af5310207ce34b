"""A notebook's cell as a program: the statements of earlier cells that it needs, and then itself.

1. Going back from the cell, a statement is needed if it sets a name that is needed, or uses a
   needed object and so may change it. The names that it reads are then needed too.
2. A statement that failed in the kernel, or fails in the replay, is left out.
3. If that takes too long or loses the fault, only the statements that set names are replayed.
"""

import ast
import builtins
import dis
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any, NamedTuple

from fusedlab.autofix.cells import Cell, codes_in, run_statements
from fusedlab.autofix.edits import whole
from fusedlab.autofix.programs import Trees, import_edited, new_main_module
from fusedlab.autofix.source import Source
from fusedlab.autofix.trial import Plan, Result
from fusedlab.faults.data import Finding
from fusedlab.observe.notebook import add_cell

SECONDS = 20  # that the earlier cells may take in each rerun
_MOST_FAILURES = 8
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
Position = tuple[int, int, int | None, int | None]


@dataclass
class Replay:
    """A `Program`. The last source is the explained cell."""

    sources: list[Source]
    left_out: set[tuple[str, Position]]
    modules: dict[str, str]  # by the notebook's name for each, in case no known cell imports it
    flags: int
    outlives_its_run = True
    statement: tuple[str, Position] | None = None

    def run(self, edited: Trees) -> None:
        import_edited(edited)
        names, sys.argv = new_main_module(), [""]
        names.update({name: importlib.import_module(each) for name, each in self.modules.items()})
        vars(builtins).update(get_ipython=_NoShell, display=print)
        for source in self.sources:
            add_cell(source.file, source.text, source.cell or 0)
        for source in self.sources:
            for each in (edited.get(source.file) or ast.parse(source.text)).body:
                if (key := (source.file, _position(each))) not in self.left_out:
                    self.statement = None if source is self.sources[-1] else key
                    value = run_statements([each], source.file, names, self.flags)
        repr(value)  # the notebook shows it, so it is compared


class _NoShell:
    """Magics and shell commands do nothing in a replay."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


class _Names(NamedTuple):
    reads: set[str]  # before it sets them
    reads_later: set[str]  # in its functions, whenever they are called
    sets: set[str]


@dataclass
class Replayer:
    """Finds a replay that has the cell's fault, and is then the search's way to rerun."""

    shell: Any
    cells: list[Cell]  # the last is the explained one
    failed_on: dict[int, int]  # the line on which a cell raised in the kernel
    rerun: Callable[[Replay, Plan], Result]
    replay: Replay | None = None
    failed: set[tuple[str, Position]] = field(default_factory=set)  # in a replay

    def find(self, finding: Finding, seconds: float) -> str | None:
        """The reason why there is none, if so."""
        plan, reason = Plan([], SECONDS + int(5 * seconds), 2 * seconds), None
        for with_uses in (True, False):  # rule 3
            for _ in range(_MOST_FAILURES):
                replay = self._replay(with_uses)
                result = self.rerun(replay, plan)
                if result.stopped_at is None:
                    break
                self.failed.add(result.stopped_at)  # rule 2
                reason = reason or result.trouble
            if result.finding and result.stopped_at is None and _is_same(result.finding, finding):
                self.replay = replay
                return None
            reason = reason or result.trouble
        return reason or "did not have the same fault"

    def run(self, plan: Plan) -> Result:
        assert self.replay
        return self.rerun(self.replay, replace(plan, patience=plan.patience + SECONDS))

    def _replay(self, with_uses: bool) -> Replay:
        """Rule 1."""
        *earlier, cell = self.cells
        code = list(map(ast.dump, cell.statements))
        earlier = [each for each in earlier if list(map(ast.dump, each.statements)) != code]
        statements = {
            key: (statement, _names_in([statement]))
            for each in earlier
            for statement in each.statements
            if (key := (each.source.file, _position(statement))) not in self.failed
            if (statement.end_lineno or 0) < self.failed_on.get(each.source.cell or 0, sys.maxsize)
        }
        defined = {
            n for s, its in statements.values() if isinstance(s, _DEFINITIONS) for n in its.sets
        }
        own = _names_in(cell.statements)
        always, known = own.reads_later - own.sets, None
        while always != known:
            known, needed, taken = set(always), set(own.reads), set()
            for key, (statement, its) in reversed(statements.items()):
                wanted = needed | always
                may_change = _changed_by(statement) | (its.reads - defined if with_uses else set())
                if (its.sets | may_change) & wanted or "*" in its.sets or _is_a_setting(statement):
                    taken.add(key)
                    is_certain = not hasattr(statement, "body") or isinstance(
                        statement, _DEFINITIONS
                    )
                    needed = (needed - its.sets if is_certain else needed) | its.reads
                    always |= its.reads_later
        sources = [c.source for c in earlier if any(file == c.source.file for file, _ in taken)]
        namespace = self.shell.user_ns
        modules = {
            n: m.__name__ for n in needed | always if type(m := namespace.get(n)) is ModuleType
        }
        left_out = {(c.source.file, _position(s)) for c in earlier for s in c.statements} - taken
        return Replay([*sources, cell.source], left_out, modules, self.shell.compile.flags)


def _names_in(statements: list[ast.stmt]) -> _Names:
    """From the bytecode, which has settled which names are global."""
    names, flags = _Names(set(), set(), set()), ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    for statement in statements:
        try:
            code = compile(ast.Module([statement], []), "", "exec", flags, dont_inherit=True)
        except SyntaxError:
            continue
        if isinstance(statement, ast.ImportFrom) and statement.names[0].name == "*":
            names.sets.add("*")
        for each in dis.get_instructions(code):
            if each.opname in ("LOAD_NAME", "LOAD_GLOBAL") and each.argval not in names.sets:
                names.reads.add(each.argval)
            elif each.opname in ("STORE_NAME", "STORE_GLOBAL"):
                names.sets.add(each.argval)
        inner = (each for part in codes_in(code) for each in dis.get_instructions(part))
        later = {each.argval for each in inner if each.opname in ("LOAD_NAME", "LOAD_GLOBAL")}
        names.reads_later.update(later)
        names.reads.update(later - names.sets)
    return names


def _changed_by(statement: ast.stmt) -> set[str]:
    """The `net` of `net.flag = True`, or the `data` of `data[0] = x`."""
    nodes = [] if isinstance(statement, _DEFINITIONS) else ast.walk(statement)
    targets = (n for n in nodes if isinstance(n, (ast.Attribute, ast.Subscript)))
    return {ast.unparse(whole(n)).partition(".")[0] for n in targets if type(n.ctx) is ast.Store}


def _is_a_setting(statement: ast.stmt) -> bool:
    """Such as `torch.set_default_dtype(...)`, which no name carries."""
    return isinstance(statement, ast.Expr) and ast.unparse(statement).startswith("torch.set_")


def _position(statement: ast.stmt) -> Position:
    return statement.lineno, statement.col_offset, statement.end_lineno, statement.end_col_offset


def _is_same(one: Finding, other: Finding) -> bool:
    """The kernel's finding has no places in the cells that ran before the recording."""
    pairs = [(getattr(one, at), getattr(other, at)) for at in ("noticed_at", "written_at")]
    return one.kind == other.kind and all(
        (a.file, a.line) == (b.file, b.line) for a, b in pairs if a and b
    )
