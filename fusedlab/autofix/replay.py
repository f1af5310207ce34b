"""A notebook's cell as a program: the statements of earlier cells that it needs, and then itself.

1. Going back from the cell, a statement is needed if it sets a name that is needed. The names that
   it reads, also through the functions that it calls, are then needed too.
2. The replay is checked: its variables have to be like the kernel's before the cell (`state.py`).
   If they are not, the statements that use a needed object, and so may change it, are added.
3. What failed, and earlier attempts at the same cell, take part only in that check. They have left
   their marks in the kernel, but a notebook that is run from the top has none of them.
"""

import ast
import builtins
import dis
import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, NamedTuple

from fusedlab.autofix import state
from fusedlab.autofix.cells import Cell, codes_in, run_statements
from fusedlab.autofix.edits import whole
from fusedlab.autofix.programs import Trees, import_edited, new_main_module
from fusedlab.autofix.source import Source
from fusedlab.autofix.trial import Plan, Result
from fusedlab.faults.data import Finding
from fusedlab.observe.notebook import add_cell
from fusedlab.observe.tracebacks import summary

SECONDS = 60  # how long the earlier cells may take in each rerun
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
Key = tuple[str, int, int, int | None, int | None]  # a statement's file and position


@dataclass
class Replay:
    """The `Program` that replays a notebook. The last source is the explained cell."""

    sources: list[Source]
    left_out: set[Key]
    names: set[str]  # the variables that the cell needs
    modules: dict[str, str]  # by the notebook's name for each, in case no known cell imports it
    flags: int
    corrections: dict[str, Any] | None = None  # until they are known, a run is the check of rule 2
    outlives_its_run = True
    is_starting = True

    def run(self, edited: Trees) -> tuple[state.State, dict[Key, str]] | None:
        """Replay the cells.

        The check of rule 2 stops before the last, and returns the state and each statement's error.
        """
        import_edited(edited)
        namespace, sys.argv, errors = new_main_module(), [""], dict[Key, str]()
        namespace |= {name: importlib.import_module(each) for name, each in self.modules.items()}
        vars(builtins).update(get_ipython=_NoShell, display=print)
        trees = {each.file: edited.get(each.file) or ast.parse(each.text) for each in self.sources}
        for source in self.sources:
            add_cell(source.file, source.text, source.cell or 0)
        *earlier, (file, cell) = trees.items()
        for name, tree in earlier:
            stops = ""  # the kernel's cell ended at a fault too, but perhaps not at another error
            for each in (each for each in tree.body if _key(name, each) not in self.left_out):
                try:
                    if stops:
                        errors[_key(name, each)] = stops
                    else:
                        run_statements([each], name, namespace, self.flags)
                except Exception as error:
                    if self.corrections is not None:
                        raise
                    errors[_key(name, each)] = summary(error)
                    stops = summary(error) if type(error) is RuntimeError else ""
        if self.corrections is None:
            return state.state_of(namespace, self.names), errors
        state.correct(namespace, self.names, self.corrections)
        self.is_starting = False
        repr(run_statements(cell.body, file, namespace, self.flags))  # the output is compared
        return None


class _NoShell:
    """Magics and shell commands do nothing in a replay."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **kwargs: None


class _Names(NamedTuple):
    reads: set[str]  # the names that it reads before it sets them
    sets: set[str]
    reads_later: set[str]  # the names that its functions read, whenever they are called
    sets_later: set[str]


class Replayer:
    """Finds a `Replay`. Make it before the last cell runs. `last_lines` is where cells raised."""

    def __init__(self, shell: Any, cells: list[Cell], last_lines: dict[int, int]) -> None:
        *self._earlier, self._cell = cells
        self._flags = shell.compile.flags
        self._namespace = {
            name: value
            for name, value in shell.user_ns.items()
            if not name.startswith("__") and name not in shell.user_ns_hidden
        }
        self._statements = {
            _key(each.source.file, statement): (statement, _names_in([statement]))
            for each in self._earlier
            for statement in each.statements
            if statement.lineno <= last_lines.get(each.source.cell or 0, sys.maxsize)
        }
        self._defined = {
            name: its
            for statement, its in self._statements.values()
            for name in (its.sets if isinstance(statement, _DEFINITIONS) else ())
        }
        self._names = self._through_functions(_names_in(self._cell.statements)).reads
        self._names |= self._needed(with_uses=False)[1]
        self._names = {name for name in self._names if not name.startswith("__")}
        self._names |= state.sharing_memory(self._namespace, self._names)
        self._state = state.state_of(self._namespace, self._names)

    def find(self, rerun: Callable[[Replay, Plan], Result], finding: Finding) -> Replay | str:
        """A replay that has the cell's fault, or else the reason why there is none."""
        code, plan = list(map(ast.dump, self._cell.statements)), Plan([], SECONDS, SECONDS)
        attempts = {c.source.file for c in self._earlier if [*map(ast.dump, c.statements)] == code}
        reason = ""
        for with_uses in (False, True):  # rule 2
            taken = self._needed(with_uses)[0]
            result = rerun(self._replay(taken), replace(plan, is_observed=False))
            if result.trouble:
                return reason or result.trouble
            found, errors = result.value
            if isinstance(corrections := state.corrections(self._state, found), str):
                causes = [text for key, text in errors.items() if key[0] not in attempts]
                reason = f"left `{corrections}` unlike the kernel's"
                reason += f", after {causes[0].partition('. ')[0]}" if causes else ""
                continue
            kept = {key for key in taken if key[0] not in attempts and key not in errors}  # rule 3
            replay = replace(self._replay(kept), corrections=corrections)
            result = rerun(replay, plan)
            if result.finding and _is_same(result.finding, finding):
                return replay
            reason = result.trouble or "did not have the same fault"
        return reason

    def _replay(self, taken: set[Key]) -> Replay:
        sources = [c.source for c in self._earlier if any(k[0] == c.source.file for k in taken)]
        every = {_key(cell.source.file, each) for cell in self._earlier for each in cell.statements}
        read = self._names.union(*(self._statements[key][1].reads for key in taken))
        values = {name: self._namespace.get(name) for name in read}
        modules = {name: each.__name__ for name, each in values.items() if type(each) is ModuleType}
        return Replay(
            [*sources, self._cell.source], every - taken, self._names, modules, self._flags
        )

    def _needed(self, with_uses: bool) -> tuple[set[Key], set[str]]:
        """The statements to replay (rule 1), and the global names that their functions read."""
        always, known, taken = set[str](), None, set[Key]()
        while always != known:
            known, needed = set(always), set(self._names)
            for key, (statement, its) in reversed(self._statements.items()):
                if not isinstance(statement, _DEFINITIONS):
                    its = self._through_functions(its)
                changes = _changed_by(statement) | its.sets
                changes |= its.reads - self._defined.keys() if with_uses else set()
                if changes & (needed | always) or "*" in its.sets or _is_a_setting(statement):
                    taken.add(key)
                    is_certain = isinstance(statement, (*_DEFINITIONS, ast.Assign))
                    needed = (needed - its.sets if is_certain else needed) | its.reads
                    always |= its.reads_later
        return taken, always

    def _through_functions(self, names: _Names) -> _Names:
        """Add the global names that are read and set by the functions that this code may call."""
        reads, sets = list(names.reads), set(names.sets)
        for name in reads:  # the list grows during the loop
            if called := self._defined.get(name):
                reads += called.reads_later - {*reads}
                sets |= called.sets_later
        return names._replace(reads=set(reads), sets=sets)


def _names_in(statements: list[ast.stmt]) -> _Names:
    """The global names that statements read and set. Their bytecode says which are global."""
    names, flags = _Names(set(), set(), set(), set()), ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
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
        inner = [each for part in codes_in(code) for each in dis.get_instructions(part)]
        later = {each.argval for each in inner if each.opname in ("LOAD_NAME", "LOAD_GLOBAL")}
        names.reads_later.update(later)
        names.sets_later.update(each.argval for each in inner if each.opname == "STORE_GLOBAL")
        names.reads.update(later - names.sets)
    return names


def _changed_by(statement: ast.stmt) -> set[str]:
    """The names whose objects a statement assigns into: the `net` of `net.flag = True`."""
    nodes = [] if isinstance(statement, _DEFINITIONS) else ast.walk(statement)
    targets = (n for n in nodes if isinstance(n, (ast.Attribute, ast.Subscript)))
    return {ast.unparse(whole(n)).partition(".")[0] for n in targets if type(n.ctx) is ast.Store}


def _is_a_setting(statement: ast.stmt) -> bool:
    """Whether it sets global state that no name shows, as `torch.set_default_dtype(...)` does."""
    return isinstance(statement, ast.Expr) and ast.unparse(statement).startswith("torch.set_")


def _key(file: str, node: ast.stmt) -> Key:
    return file, node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def _is_same(one: Finding, other: Finding) -> bool:
    """Whether two findings are one fault. A place that either lacks is not compared.

    The kernel's finding has no places in the cells that ran before the recording.
    """
    pairs = [(getattr(one, at), getattr(other, at)) for at in ("noticed_at", "written_at")]
    return one.kind == other.kind and all(
        (a.file, a.line) == (b.file, b.line) for a, b in pairs if a and b
    )
