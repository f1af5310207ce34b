"""The edits that may repair a stale graph. They are only candidates: `choices.py` runs each.

1. A rerun that stops at the fault notes a `StaleGraph`: which lines made the loss's graph, and what
   its carriers hold. A carrier is a variable that brings the old graph into the loss.
2. From that and the syntax tree come repairs of seven kinds, one for each `Action`.
3. They are tried in the function that calls backward, and in its nearest callers.
4. A repair is dropped if one of its edits cannot be made. The rest are listed simplest first.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from fusedlab.autofix.edits import EditSite, is_path
from fusedlab.autofix.source import Edit, Source, Splice, insertion
from fusedlab.autofix.statements import Statement
from fusedlab.faults.data import Action, EventKind, Finding, FindingKind
from fusedlab.faults.trace import Trace
from fusedlab.observe import graph
from fusedlab.observe.objects import tensors_in, walk
from fusedlab.observe.places import Place, lines_to
from fusedlab.observe.variables import state_in, user_frames

_LEVELS = 3  # how many of the functions that lead to the backward are edited
_MOST_CUTS = 24
# The user sees this order only among repairs that train alike.
_SIMPLEST_FIRST = [
    *(Action.DETACH, Action.DETACH_EARLIER, Action.RETAIN_GRAPH, Action.FORWARD_AGAIN),
    *(Action.START_AFRESH, Action.STEP_LAST, Action.ONE_BACKWARD),
]
_EMPTY = re.compile(r"[\w.]+ = (0\.?0?|\[\]|\{\}|None|torch\.zeros.*)")
_LOOKS_ONLY = {"item", "detach", "data", "shape", "size", "backward", "append", "clear", "device"}


class Carried(NamedTuple):
    """A carrier, as one of the functions that lead to the backward sees it."""

    name: str
    detached: str  # code for the same value with no graph
    can_be_cleared: bool
    is_a_sum: bool  # one number, or a list
    beside: tuple[str, ...]  # for a list, the other lists of its length


@dataclass
class StaleGraph:
    """What a rerun knew when it stopped at a stale graph (rule 1)."""

    passes: int  # how many backward passes came before the one that failed
    backward: Place
    earlier_backward: Place | None
    old: list[Place]  # the lines that made the loss's nodes before the step or earlier backward
    new: list[Place]  # the lines that made the rest
    carried: list[list[Carried]]  # the carriers as each function sees them, the innermost first


@dataclass(frozen=True)
class Repair:
    action: Action
    do: str
    edits: tuple[Edit, ...]
    moves_a_step: bool = False
    series: object = None  # repairs that share it do more and more, so the first clean one ends it
    further_actions: frozenset[Action] = frozenset()  # other kinds of repair that it includes


def stale_graph_of(finding: Finding, trace: Trace, passes: int) -> StaleGraph | None:
    """Note the stale graph (rule 1). Call it while the backward that failed is on the stack."""
    if not (trace.passes and trace.backward_place):
        return None
    this, moment = trace.passes[0], finding.write_event or 0
    origins = filter(None, map(trace.origin_of, graph.behind(this.roots)))
    places = {(each.clock <= moment, each.place): None for each in origins}
    backwards = (each for each in reversed(trace.events) if each.kind is EventKind.BACKWARD)
    earlier = (each for each in backwards if each != this.event)
    names = [each.name for each in finding.carriers if each.name and each.used_at]
    return StaleGraph(
        passes,
        trace.backward_place,
        next((event.place for event in earlier), None),
        [place for is_old, place in places if place and is_old],
        [place for is_old, place in places if place and not is_old],
        [_carried(names, frame) for frame in islice(user_frames(this.frame), _LEVELS)],
    )


def _carried(names: list[str], frame: FrameType) -> list[Carried]:
    found = {}
    for name in names:
        name = re.sub(r"\[(-?\d+|\(.*\))\]$", "", name)  # such a key is for one item of many
        with suppress(Exception):
            value = eval(name, frame.f_globals, frame.f_locals)
            if tensors := tensors_in(value):
                is_a_sum = isinstance(value, list) or (tensors[0] is value and value.numel() == 1)
                can_be_cleared = isinstance(value, (list, dict))
                beside = tuple(_lists_like(value, frame)) if isinstance(value, list) else ()
                found[name] = Carried(
                    name, _detached(name, value), can_be_cleared, is_a_sum, beside
                )
    return list(found.values())


def _lists_like(carrier: list[Any], frame: FrameType) -> Iterator[str]:
    names = {**frame.f_globals, **frame.f_locals}
    for found in walk({name: each for name, each in names.items() if name[0] != "_"}, state_in):
        if type(found.value) is list and found.value is not carrier:
            yield from [found.path] * (len(found.value) == len(carrier))


def _detached(name: str, value: Any, item: str = "each") -> str:
    if isinstance(value, Tensor):
        return f"{name}.detach()"
    members = list(value.values() if isinstance(value, dict) else value)
    code = _detached(item, next(filter(tensors_in, members)), f"{item}_part")
    if not all(map(tensors_in, members)):
        code += f" if isinstance({item}, (torch.Tensor, tuple, list)) else {item}"
    if isinstance(value, dict):
        return f"{{key: {code} for key, {item} in {name}.items()}}"
    each = f"{code} for {item} in {name}"
    return f"[{each}]" if isinstance(value, list) else f"tuple({each})"


def repairs_for(
    finding: Finding, stale: StaleGraph, made: Sequence[Edit], cells: Sequence[Source]
) -> list[Repair]:
    """The repairs to try, simplest first (rule 4).

    `made` are the edits that the run already had. A notebook's `cells` may set a start value.
    """
    found: list[Repair | None] = []
    for line, carried in zip(lines_to(stale.backward), stale.carried, strict=False):
        if backward := Statement.at(line):
            found += _Repairs(finding, stale, backward, carried, made, cells).all()
    found += _retain_graph(finding)
    distinct: dict[object, Repair] = {}
    for each in filter(None, found):
        distinct.setdefault(each.edits, each)
    return sorted(distinct.values(), key=lambda each: _SIMPLEST_FIRST.index(each.action))


def without_retain_graph(stale: StaleGraph) -> list[Edit]:
    """The edits that remove `retain_graph=True`, which a repair often makes needless."""
    edits = []
    for site in filter(None, map(EditSite.at, {stale.backward, stale.earlier_backward})):
        arguments = [*getattr(site.node, "args", ()), *getattr(site.node, "keywords", ())]
        if arguments and ast.unparse(last := arguments[-1]) == "retain_graph=True":
            start = site.source.end(arguments[-2]) if arguments[1:] else site.source.start(last)
            edits.append(Edit(site.source, (Splice(start, site.source.end(last), ""),)))
    return list(dict.fromkeys(edits))


class _Repairs:
    """Builds the repairs within one of the functions that lead to the backward (rule 3)."""

    def __init__(
        self,
        finding: Finding,
        stale: StaleGraph,
        backward: Statement,
        carried: list[Carried],
        made: Sequence[Edit],
        cells: Sequence[Source],
    ) -> None:
        self._finding, self._stale, self._backward = finding, stale, backward
        self._carried, self._made, self._cells = carried, made, cells
        # A line that builds a model is no part of a forward pass.
        computed = [
            p for p in stale.old if all(each.function != "__init__" for each in lines_to(p))
        ]
        self._old, self._new = self._here(computed), self._here(stale.new)
        self._earlier = next(iter(self._here([stale.earlier_backward])), None)
        uses = self._here(each.used_at for each in finding.carriers)
        self._use = (uses or self._new or [backward])[0]
        self._names = [each.name for each in carried]

    def all(self) -> Iterator[Repair | None]:
        yield from islice(filter(None, self._detach()), _MOST_CUTS)
        yield from self._start_afresh()
        yield from self._forward_again()
        yield from self._compute_where_used()
        yield from self._step_last()
        yield self._one_backward()

    def _here(self, places: Iterable[Place | None]) -> list[Statement]:
        """The statements of this function through which the places were reached, in order."""
        return sorted(each for each in _statements(places) if each.shares_scope(self._backward))

    # Detach

    def _detach(self) -> Iterator[Repair | None]:
        places = [each.made_at for each in self._finding.carriers if each.used_at]
        makers = list(filter(None, map(Statement.at, places)))
        yield _detach_results(makers)
        if texts := [f"{each.name} = {each.detached}" for each in self._carried]:
            what, loop = _listed(self._names), next(iter(self._backward.loops), None)
            if any(loop is None or loop in each.nest for each in self._old):  # it is made anew
                for each in takewhile(lambda each: each != loop, self._backward.nest):
                    is_later = each != self._backward and each.parent
                    when = f"each pass through {each.parent}" if is_later else "each backward"
                    do = f"Detach {what} after {when}."
                    yield _repair(Action.DETACH, do, _at_end_of(each.block, texts))
            use = self._use.beside(self._backward)
            yield _repair(Action.DETACH, f"Detach {what} before {use}.", use.preceded_by(texts))
        attributes = {name.rpartition(".")[2] for name in self._names if "." in name}
        stores = [
            each
            for each in _statements(self._stale.old)
            if any(name.rpartition(".")[2] in attributes for name in each.writes)
        ]
        yield _detach_results(stores)
        for statement in dict.fromkeys([*_statements(places), *reversed(self._old)]):
            yield _detach_results([statement])
            yield from self._detach_reads(statement)

    def _detach_reads(self, maker: Statement) -> Iterator[Repair | None]:
        """Detach a statement's result where it is used: at each use, then at all of one loss's."""
        reads: dict[Action, list[tuple[Statement, ast.expr]]] = {}
        for each in Statement.all_in(self._backward.source):
            in_this_loss = each in (*self._old, *self._new)
            computes = in_this_loss or each.stored_values or each == self._earlier
            if each.shares_scope(maker) and computes and not _is_compound(each):
                is_earlier = not in_this_loss and self._earlier not in (None, self._backward)
                found = reads.setdefault(Action.DETACH_EARLIER if is_earlier else Action.DETACH, [])
                found += ((each, read) for read in _reads(each.node, maker.writes))
        for action, found in reads.items():
            for group in filter(None, [*([each] for each in found), found * (len(found) > 1)]):
                edits = (
                    EditSite(s.source, read, s.node).calling(read, "detach") for s, read in group
                )
                what = _listed(dict.fromkeys(each.code_of(read) for each, read in group))
                lines = _lines_named(list(dict.fromkeys(each for each, _ in group)))
                yield _repair(action, f"Detach {what} where it is used on {lines}.", *edits)

    # Start afresh

    def _start_afresh(self) -> Iterator[Repair | None]:
        resets = {each.name: text for each in self._carried if (text := self._reset(each))}
        for function in {each.function for each in _statements(self._stale.old)}:
            if function and any("cache" in ast.unparse(d) for d in function.node.decorator_list):
                resets[function.node.name] = f"{function.node.name}.cache_clear()"
        sums = [each.name for each in self._carried if each.is_a_sum and each.name in resets]
        beside = self._lists_filled_beside()
        loops = dict.fromkeys([*self._backward.loops, *self._use.loops])
        for names in filter(None, dict.fromkeys([(*sums, *beside), (*sums,), (*resets,)])):
            texts = [(resets | beside)[name] for name in names]
            rest = [each for each in self._carried if each.name not in names]
            detached = [f"{each.name} = {each.detached}" for each in rest]
            after = [_at_end_of(self._backward.block, detached)] if rest else []
            also = f", and detach {_listed(each.name for each in rest)}" if rest else ""
            for outer in loops or filter(None, [self._backward.function]):
                do = f"Reset {_listed(names)} each time the body of {outer} starts{also}."
                first = next(each for each in outer.body if not _is_a_docstring(each))
                series = outer if names != (*resets,) or names == (*sums,) else None
                yield _repair(
                    Action.START_AFRESH, do, first.preceded_by(texts), *after, series=series
                )
            if self._backward.parent not in (*loops, self._backward.function):
                do = f"Reset {_listed(names)} after each backward{also}."
                edit = _at_end_of(self._backward.block, texts + detached)
                yield _repair(Action.START_AFRESH, do, edit)

    def _reset(self, carried: Carried) -> str | None:
        """The code that gives a carrier the value that it started with, if that can be found."""
        owner, _, attribute = carried.name.rpartition(".")
        in_the_graph = _statements([*self._stale.old, *self._stale.new])
        sources = {self._backward.source, *self._cells, *(each.source for each in in_the_graph)}
        starts = []
        for statement in sorted(s for source in sources for s in Statement.all_in(source)):
            function = statement.function and statement.function.node
            if statement in in_the_graph or set(statement.loops) & {*self._backward.loops[:1]}:
                continue
            if statement.shares_scope(self._backward) and statement < self._backward:
                starts += _values_for(carried.name, statement)
            elif owner and function and isinstance(function, ast.ClassDef):
                starts[:0] = _values_for(attribute, statement)
            elif owner and function and function.name == "__init__":
                values = _values_for(f"self.{attribute}", statement)
                starts[:0] = (re.sub(r"\bself\b", lambda _: owner, each) for each in values)
        if carried.can_be_cleared and starts[-1:] in ([], ["[]"], ["{}"]):
            return f"{carried.name}.clear()"
        return f"{carried.name} = {starts[-1]}" if starts else None

    def _lists_filled_beside(self) -> dict[str, str]:
        """The code that clears each list that grows with a carrier, as rewards do with log-probs.

        A list that only a log reads is left alone.
        """
        backward = Statement.at(self._stale.backward) or self._backward
        start = backward.loops[-1] if backward.loops else backward.function
        before = [
            each
            for each in Statement.all_in(backward.source)
            if each.shares_scope(backward) and (not start or start < each) and each < backward
            if each not in backward.nest and each.call[1] != "append"
        ]
        simple = [each for each in before if not _is_compound(each)]
        read = {name.rpartition(".")[2] for each in simple for name in each.reads}
        heads = (each.node.iter for each in before if isinstance(each.node, ast.For))
        read |= {word for each in heads for word in re.findall(r"\w+", ast.unparse(each))}
        read -= {
            name for each in simple if isinstance(each.node, ast.Assign) for name in each.writes
        }
        names = (name for each in self._carried for name in each.beside if name not in self._names)
        return {name: f"{name}.clear()" for name in names if name.rpartition(".")[2] in read}

    # Forward again

    def _forward_again(self) -> Iterator[Repair | None]:
        """Run the statement that made the carrier again, then with more and more before it."""
        use = self._use.beside(self._backward)
        needed = {*self._names} or use.reads
        again: list[Statement] = []
        waiting = [_outside_own_loops(each, use) for each in self._old if each != self._use]
        for statement in sorted(set(waiting), reverse=True):
            if not statement.writes & needed:
                continue
            again.insert(0, statement)
            needed |= statement.reads
            if (statements := self._with_start_values(again)) is not None:
                yield self._run_again(statements, use)

    def _with_start_values(self, statements: list[Statement]) -> list[Statement] | None:
        """The statements, with those that set their start values, such as `total = 0`.

        None if running them again would read what they have overwritten, as `x = 2 * x` does.
        """
        overwritten, starts = {name for each in statements for name in each.writes}, []
        for statement in statements:
            for name in statement.reads & overwritten - _loop_variables(statement):
                before = [s for s in statement.block if s < statement and name in s.writes]
                if not (before and _EMPTY.fullmatch(ast.unparse(before[-1].node))):
                    return None
                starts.append(before[-1])
            overwritten -= statement.writes
        return sorted({*starts, *statements})

    def _run_again(self, statements: list[Statement], use: Statement) -> Repair | None:
        texts, last = [each.text(self._made) for each in statements], statements[-1]
        steps = [each for each in last.block if each.call[1] == "step" and last < each]
        if is_for_the_next_iteration := use < last and bool(steps):
            edit, where = steps[-1].followed_by(texts), f"after the step on {steps[-1]}"
        else:
            edit, where = use.preceded_by(texts), f"just before {use}"
        end = steps[-1] if is_for_the_next_iteration else use
        between = [each for each in end.block if statements[0] < each < end]
        written = {name for each in statements for name in each.writes}
        can_move = all(each in end.block for each in statements) and not any(
            each.reads & written for each in between if each not in statements
        )
        lines = _lines_named(statements)
        do = f"Move {lines} to {where}." if can_move else f"Run {lines} again {where}."
        removals = [each.removed() for each in statements if can_move]
        return _repair(Action.FORWARD_AGAIN, do, edit, *removals, series=self)

    def _compute_where_used(self) -> Iterator[Repair | None]:
        """Compute again, where it is used, what `__init__` computed from the weights only once."""
        built = _statements(
            Place.of(each) for each in self._stale.old if each.function == "__init__"
        )
        names = {name for each in built for name in each.writes}
        for use in [each for each in sorted(_statements(self._stale.new)) if each.reads & names][
            :1
        ]:
            edit = use.preceded_by(each.text(self._made) for each in sorted(built))
            do = f"Compute {_listed(sorted(names))} again just before {use}."
            yield _repair(Action.FORWARD_AGAIN, do, edit)

    # Step last, and one backward

    def _steps_between(self) -> list[Statement]:
        """The steps between the old forward pass and the backward, each with its `zero_grad`."""
        backward, found = self._backward, list[Statement]()
        writer = [each.beside(backward) for each in self._here([self._finding.written_at])]
        is_written = self._finding.kind is not FindingKind.FREED
        for each in backward.block:
            if self._old and self._old[0] < each < backward:
                owner, name = each.call
                clears = name == "zero_grad" and any(step.call[0] == owner for step in found)
                if name in ("step", "update") or clears or (is_written and each in writer):
                    found.append(each)
        return found

    def _step_last(self) -> Iterator[Repair | None]:
        if not (steps := self._steps_between()):
            return
        backward = self._backward
        edits = [backward.followed_by(each.text(self._made) for each in steps)]
        edits += [each.removed() for each in steps]
        edits += [edit for each in _retain_graph(self._finding)[:1] if each for edit in each.edits]
        do = f"Move the step on {steps[0]} to after the backward on {backward}"
        later = [each for each in backward.block if backward < each and each.call[1] == "step"]
        if later and backward.call[1] == "backward":
            call = later[0].node.value
            optimizer = ast.unparse(call.args[0]) if call.args else later[0].call[0]
            weights = f'[p for group in {optimizer}.param_groups for p in group["params"]]'
            only = _with_argument(backward.source, backward.node.value, "inputs", weights)
            text = f"{do}, and keep that backward to the weights of `{optimizer}`."
            yield _repair(Action.STEP_LAST, text, *edits, only, moves_a_step=True)
        yield _repair(Action.STEP_LAST, f"{do}.", *edits, moves_a_step=True)

    def _one_backward(self) -> Repair | None:
        backward, earlier = self._backward, self._earlier
        if earlier is None or {backward.call[1], earlier.call[1]} != {"backward"}:
            return None
        calls = backward.node.value, earlier.node.value
        if any(c.args or any(k.arg == "gradient" for k in c.keywords) for c in calls):
            return None  # a plain sum would drop the factor in `backward(-one)`
        loss, call = backward.code_of(backward.node.value.func.value), backward.node.value
        later = [each for each in backward.block if backward < each]
        if earlier == backward and (loop := backward.parent) and loop in backward.loops:
            last = max((at for at, s in enumerate(later, 1) if s.call[1] == "step"), default=0)
            moved = later[:last]
            name = "losses" if "losses" not in backward.source.text else "losses_of_the_loop"
            texts = [f"sum({name}).backward()", *(each.text(self._made) for each in moved)]
            edits = [loop.preceded_by([f"{name} = []"]), loop.followed_by(texts)]
            edits.append(backward.replacing(call, f"{name}.append({loss})"))
            do = f"Add up the losses of the loop on {loop}, for one backward and step after it."
        elif earlier < backward and earlier in backward.block:
            between = (each for each in backward.block if earlier < each < backward)
            if any(each.writes & earlier.reads for each in between):
                return None
            moved = [each for each in self._steps_between() if each.call[1] != "zero_grad"]
            texts = [each.text() for each in moved if each.text() not in map(Statement.text, later)]
            both = " + ".join(map(_summand, (earlier, backward)))
            edits = [earlier.removed(), backward.replacing(call, f"({both}).backward()")]
            edits += [backward.followed_by(texts)] if texts else []
            do = f"Add up the losses of {earlier} and {backward}, for one backward."
        else:
            return None
        removals = [each.removed() for each in moved]
        return _repair(Action.ONE_BACKWARD, do, *edits, *removals, moves_a_step=bool(moved))


def _summand(backward: Statement) -> str:
    loss = backward.node.value.func.value
    code = backward.code_of(loss)
    return code if is_path(loss) or isinstance(loss, ast.Call) else f"({code})"


def _retain_graph(finding: Finding) -> list[Repair | None]:
    line = finding.written_at if finding.kind is FindingKind.FREED else None
    statement, site = Statement.at(line), EditSite.at(line)
    if not (statement and site and isinstance(call := site.node, ast.Call)):
        return []
    warnings = {"create_graph": " Later losses then train through its result, so they differ."}
    flags = ["retain_graph", *["create_graph"] * ast.unparse(call.func).endswith("grad")]
    return [
        _repair(
            Action.RETAIN_GRAPH,
            f"Pass `{flag}=True` on {statement}.{warnings.get(flag, '')}",
            _with_argument(site.source, call, flag, "True"),
        )
        for flag in flags
    ]


def _repair(action: Action, do: str, *edits: Edit | None, **more: Any) -> Repair | None:
    whole = tuple(filter(None, edits))
    return Repair(action, do, whole, **more) if edits and len(whole) == len(edits) else None


def _detach_results(statements: list[Statement]) -> Repair | None:
    statements = list(dict.fromkeys(statements))
    edits = [
        EditSite(each.source, value, each.node).calling(value, "detach")
        for each in statements
        for value in each.stored_values
    ]
    do = f"Detach the result of {_lines_named(statements)}."
    return _repair(Action.DETACH, do, *edits)


def _with_argument(source: Source, call: ast.Call, name: str, value: str) -> Edit:
    for each in call.keywords:
        if each.arg == name:
            return Edit(source, (Splice(source.start(each.value), source.end(each.value), value),))
    if arguments := [*call.args, *call.keywords]:
        return Edit(source, (insertion(max(map(source.end, arguments)), f", {name}={value}"),))
    return Edit(source, (insertion(source.end(call) - 1, f"{name}={value}"),))


def _at_end_of(block: list[Statement], texts: list[str]) -> Edit | None:
    leaves = isinstance(block[-1].node, (ast.Return, ast.Continue, ast.Break))
    return block[-1].preceded_by(texts) if leaves else block[-1].followed_by(texts)


def _reads(node: ast.AST, names: set[str]) -> Iterator[ast.expr]:
    """The expressions, such as `h` or `logits[i]`, where these names go into a computation."""
    inner: Any = node
    while isinstance(inner, ast.Subscript):
        inner = inner.value
    is_read = isinstance(getattr(node, "ctx", None), ast.Load)
    if is_read and is_path(inner) and ast.unparse(inner) in names:
        yield node  # type: ignore[misc]
    elif not (is_read and getattr(node, "attr", None) in _LOOKS_ONLY and is_path(inner.value)):
        for child in ast.iter_child_nodes(node):
            yield from _reads(child, names)


def _values_for(name: str, statement: Statement) -> list[str]:
    """The code that the statement assigns to a name: the `0` of `h, total = None, 0`."""
    node, pairs = statement.node, []
    if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
        for target in getattr(node, "targets", None) or [node.target]:  # type: ignore[union-attr]
            is_paired = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
            value: Any = node.value
            pairs += (
                [*zip(target.elts, value.elts, strict=False)] if is_paired else [(target, value)]
            )
    return [ast.unparse(value) for target, value in pairs if ast.unparse(target) == name]


def _statements(places: Iterable[Place | None]) -> list[Statement]:
    lines = dict.fromkeys(line for place in places for line in lines_to(place))
    return list(dict.fromkeys(filter(None, map(Statement.at, lines))))


def _outside_own_loops(statement: Statement, use: Statement) -> Statement:
    return [statement, *(loop for loop in statement.loops if loop not in use.nest)][-1]


def _loop_variables(statement: Statement) -> set[str]:
    """The names that a loop assigns before it reads them."""
    if not isinstance(statement.node, ast.For):
        return set()
    own = {ast.unparse(each) for each in ast.walk(statement.node.target)}
    read: set[str] = set()
    for each in statement.body:
        read |= each.reads
        own |= each.writes - read
    return own


def _is_compound(statement: Statement) -> bool:
    return hasattr(statement.node, "body")


def _is_a_docstring(statement: Statement) -> bool:
    return isinstance(statement.node, ast.Expr) and isinstance(statement.node.value, ast.Constant)


def _lines_named(statements: list[Statement]) -> str:
    """The statements' lines in words, such as "lines 3, 4 and 7"."""
    *others, last = [str(each).removeprefix("line ") for each in statements] or [""]
    return f"lines {', '.join(others)} and {last}" if others else f"line {last}"


def _listed(names: Iterable[str]) -> str:
    return " and ".join(f"`{name}`" for name in names)
