"""Each repair of a loss that leads into an old graph, in words to be followed to the letter."""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from fusedlab.faults.data import Action, Choice
from fusedlab.faults.stale import Link, Survey, Weights, line_beside, line_to_repeat, lines_of
from fusedlab.observe.calls import Op
from fusedlab.observe.places import SourceLine, short_name
from fusedlab.observe.syntax import (
    callee_at,
    can_run_again,
    last_word_on,
    lines_of_statement,
    lines_reading,
    names_in,
    outside_inner_loops,
    statement_at,
)
from fusedlab.observe.variables import Holding, owners_of

MAX_NAMED = 6
_PASSED_WHOLE = (Holding.TENSOR, Holding.TUPLE)  # the others are changed item by item
_DETACHED = {
    Holding.TENSOR: "{0}.detach()",
    Holding.TUPLE: "tuple(each.detach() for each in {0})",
    Holding.LIST: "[each.detach() for each in {0}]",
    Holding.DICT: "{{key: each.detach() for key, each in {0}.items()}}",
    Holding.TUPLES: "[tuple(each.detach() for each in state) for state in {0}]",
}


class Repairs:
    """Each choice as an edit that can be followed to the letter, and what it trains."""

    def __init__(self, survey: Survey) -> None:
        assert survey.backward.event.place, "a survey has one"
        self._survey, self._backward = survey, survey.backward.event.place
        self._weights = survey.old | survey.afresh
        self.unstepped = {key: w for key, w in self._weights.items() if key not in survey.steps}
        self.repeats = (survey.backward.repeats_since or 0) >= survey.links[0].made.clock

    @cached_property
    def outlasts_a_step(self) -> bool:
        """Whether a retained graph may be used again after a step inside the loop."""
        return self.repeats and self._survey.will_be_stepped

    def detach(self) -> Choice:
        survey = self._survey
        edits = list(dict.fromkeys(map(self._detaching, survey.links)))
        if rest := len(edits[MAX_NAMED:]):
            edits[MAX_NAMED:] = [f"do the same for {rest} more"]
        if any(link.is_recurrent for link in survey.links):
            trains = "The values carry over, and each gradient stops where its iteration began."
            if survey.lost:
                trains += f" Later losses then give {self._named(survey.lost)} no gradient."
            name = next(filter(None, map(_collected_in, survey.links)), None)
            if name and not any(map(self._resetting, survey.links)):
                trains += (
                    f" If `{name}` should hold one iteration only, start it afresh in each "
                    "instead, with whatever is collected beside it."
                )
        elif all(link.is_a_term for link in survey.links):
            trains = "That term of the loss is then a constant, and trains nothing."
        elif survey.lost:
            lost, kept = self._named(survey.lost), self._named(survey.afresh)
            trains = f"This loss then gives {kept} a gradient, and {lost} none."
            if cut := {key: weight for key, weight in survey.old.items() if key in survey.afresh}:
                trains += f" Nor does any reach {self._named(cut)} through the old graph."
        else:
            kept = self._named(survey.afresh)
            trains = f"The old values are then constants, and the new forward pass trains {kept}."
        return Choice(Action.DETACH, _sentence([*edits, *self._unretain()]), trains)

    def start_afresh(self) -> list[Choice]:
        """If there is a sum of losses, or a list that each iteration appends to."""
        links = self._survey.links
        if not any(map(self._resetting, links)):
            return []
        edits = [self._resetting(link) or self._detaching(link) for link in links]
        trains = (
            "Each loss then holds its own iteration alone. Reset it below any line that still "
            "reads the old values, and do the same for whatever is collected beside it."
        )
        edits = [*dict.fromkeys(edits), *self._unretain()]
        return [Choice(Action.START_AFRESH, _sentence(edits), trains)]

    def detach_earlier(self) -> list[Choice]:
        """If the earlier loss was for another network, and read the variable in one place."""
        survey, edits = self._survey, []
        is_for_another = not self.repeats and survey.lost == survey.old
        if not (is_for_another and survey.earlier_backward):
            return []
        uses = (each.variable.line for each in survey.links if each.variable)
        own = {line for each in uses for line in lines_of_statement(each)}
        for made, _, variable, *_ in survey.links:
            if variable is None or variable.holding is not Holding.TENSOR:
                return []
            name, use = variable.name, variable.line
            start, end = (line_beside(each.place, use) for each in (made, survey.earlier_backward))
            is_named = start and name in names_in(start, ast.Store)
            reads = lines_reading(name, start, end) if start and end and is_named else []
            reads = [line for line in reads if line not in own]
            if len(reads) != 1:
                return []
            line = self._lines([replace(use, line=reads[0], span=None)])
            edits.append(f"write `{name}.detach()` for `{name}` on {line}")
        trains = (
            f"The earlier loss then gives {self._named(survey.old)} no gradient, and this one does."
        )
        return [Choice(Action.DETACH_EARLIER, _sentence([*dict.fromkeys(edits)]), trains)]

    def lines_to_run_again(self) -> tuple[list[SourceLine], SourceLine] | None:
        """Those of the old forward pass, and the line to put them before, if a copy will do."""
        places, first = self._survey.old_places, self._survey.links[0].used
        uses = lines_of(first.place if first else self._backward)
        for use in uses:
            lines = [line for place in places if (line := line_to_repeat(place, use))]
            if len(lines) == len(places) and _start(use) not in map(_start, lines):
                return (lines, use) if can_run_again(lines, use) else None
        is_built = uses and all(place.function == "__init__" for place in places)
        return ([*places], uses[0]) if is_built else None

    def forward_again(self) -> Choice:
        edit = "run the old forward pass again for this loss"
        if found := self.lines_to_run_again():
            edit = f"run {self._lines(found[0])} again just before {self._lines(found[1:])}"
        trains = f"The gradient then reaches {self._named(self._weights)}, at their present values."
        edits = [edit, *self._clearing(), *self._unretain()]
        return Choice(Action.FORWARD_AGAIN, _sentence(edits), trains)

    def retain_graph(self) -> Choice:
        earlier = self._survey.earlier_backward
        line = self._lines(lines_of(earlier and earlier.place)[:1] or [self._backward])
        if earlier and (callee_at(earlier.place) or "").rpartition(".")[2] == "grad":
            trains = (
                "The loss then also trains through the gradient that this call returns, as a "
                "penalty or a PDE's residual must. With `retain_graph=True` that is a constant."
            )
            return Choice(Action.RETAIN_GRAPH, f"Pass `create_graph=True` on {line}.", trains)
        edit = f"pass `retain_graph=True` to the backward on {line}"
        trains = (
            f"Each loss then gives {self._named(self._survey.old)} a gradient, and they add up."
        )
        if clearing := self._clearing():
            trains = f"The gradient then reaches {self._named(self._weights)}."
        if self.outlasts_a_step:
            trains += " After a step, the old graph's values are stale, even if nothing raises."
        return Choice(Action.RETAIN_GRAPH, _sentence([edit, *clearing]), trains)

    def one_backward(self) -> Choice:
        edit = "add up the losses, and run one backward and one step after the last of them"
        trains = "That step then has each loss's whole gradient, and all graphs stay until then."
        return Choice(Action.ONE_BACKWARD, _sentence([edit]), trains)

    def movable_steps(self) -> list[SourceLine]:
        """None can be moved alone if a helper takes it for the one loss and for the other."""
        places = {event.place for event in self._survey.steps.values()}
        lines = [line_beside(place, self._backward) for place in places]
        is_beside = all(
            p and p.in_optimizer and p.callers == self._backward.callers for p in places
        )
        return [line for line in lines if line] if is_beside else []

    def step_last(self, steps: list[SourceLine]) -> Choice:
        edits = [f"move {self._lines(steps)} to just after {self._lines([self._backward])}"]
        owners = owners_of(self.unstepped, self._weights, self._survey.backward.frame)
        if self._survey.follows_a_backward:
            inputs = ", ".join(owners.parameters + ["..."] * (not owners.is_complete))
            edits.append(f"pass `inputs=[{inputs}]` to that backward")
            whom = self._named(self.unstepped)
            trains = f"This loss then trains only {whom}, through the weights before the step."
        else:
            trains = "The step then takes this loss's gradient."
        return Choice(Action.STEP_LAST, _sentence(edits + self._clearing()), trains)

    def _resetting(self, link: Link) -> str | None:
        name, variable = _collected_in(link), link.variable
        if not (name and variable and (backward := line_beside(self._backward, variable.line))):
            return None
        callee = callee_at(backward) or ""
        if variable.holding is Holding.LIST and isinstance(statement_at(link.made.place), ast.Expr):
            code = f"{name}.clear()"
        elif callee == f"{name}.backward" or callee.startswith(f"({name} / "):
            code = f"{name} = 0"
        else:
            return None
        return f"put `{code}` just after {self._lines([backward])}"

    def _detaching(self, link: Link) -> str:
        variable = link.variable
        if variable is None or variable.holding not in _DETACHED:
            return f"detach what {self._lines(lines_of(link.made.place)[:1])} makes, once it is old"
        name, use = variable.name, variable.line
        detached, made = _DETACHED[variable.holding].format(name), line_beside(link.made.place, use)
        is_assigned, is_read = name in names_in(made, ast.Store), name in names_in(use)
        is_tensor, is_made_once = variable.holding is Holding.TENSOR, not link.is_recurrent
        if made and self.repeats and is_assigned and is_made_once:
            if is_tensor and self._survey.comes_from_inputs:  # as the points of a PDE do
                return (
                    f"put `{name} = {detached}.requires_grad_()` just after {self._lines([made])}"
                )
            if not is_read:  # it has been passed on by then, as to a dataset
                return f"put `{name} = {detached}` just after {self._lines([made])}"
        if is_made_once and is_tensor and is_read:
            return f"write `{detached}` for `{name}` on {self._lines([use])}"
        # The line that uses a state may run several times for one backward. A detach must not.
        backward = line_beside(self._backward, use)
        start = outside_inner_loops(use, backward)
        if link.is_recurrent and backward:
            is_kept = is_assigned or not is_read or "." in name
            is_kept = is_kept or variable.holding not in _PASSED_WHOLE
            if last := last_word_on(name, start, backward) or (backward if is_kept else None):
                return f"put `{name} = {detached}` just after {self._lines([last])}"
        return f"put `{name} = {detached}` just before {self._lines([start])}"

    def _clearing(self) -> list[str]:
        """The earlier loss went through both networks, and was meant for the one that stepped."""
        survey = self._survey
        if self.repeats or not (survey.steps and survey.earlier_backward):
            return []
        left = {k: w for k, w in self.unstepped.items() if k in survey.old and w.grad is not None}
        calls = owners_of(left, self._weights, survey.backward.frame).clearing
        earlier = self._lines(lines_of(survey.earlier_backward.place)[:1])
        edit = f"put `{'; '.join(calls)}` just after {earlier}, which leaves its gradient there"
        return [edit] if calls else []

    def _unretain(self) -> list[str]:
        backward = self._survey.backward
        is_needless = self.repeats and backward.keeps_graph and not backward.makes_graph
        return [f"drop `retain_graph=True` on {self._lines([self._backward])}"] * is_needless

    def _named(self, weights: Weights) -> str:
        owners = owners_of(weights, self._weights, self._survey.backward.frame)
        names = [f"`{name}`" for name in owners.names[:MAX_NAMED]]
        is_complete = owners.is_complete and len(owners.names) <= MAX_NAMED
        return _listed(
            names + ["other weights" if names else "unnamed weights"] * (not is_complete)
        )

    def _lines(self, lines: Iterable[SourceLine]) -> str:
        """Such as "lines 3 and 5", with the file unless backward is in it too."""
        starts = {_start(line): line for line in lines}
        if not starts:
            return "the old forward pass"
        one = next(iter(starts.values()))
        file = "" if one.file == self._backward.file else f" of {short_name(one)}"
        return f"line{'s' * (len(starts) > 1)} {_listed(list(map(str, sorted(starts))))}{file}"


def is_a_cache(link: Link) -> bool:
    op = link.made.op
    is_write = op == Op.SET_ITEM or (op.endswith("_") and not op.endswith("__"))
    return is_write and not _collected_in(link)


def _collected_in(link: Link) -> str | None:
    """The name of a list that grows or of a running total, which may only lack a reset."""
    if link.variable is None or not link.is_recurrent:
        return None
    name = link.variable.name
    is_added_to = name in names_in(link.variable.line, ast.Store)  # and divided afterwards, say
    places = (link.made.place, link.variable.line if is_added_to else None)
    return name if any(map(_collects, places)) or link.variable.holding is Holding.LIST else None


def _collects(place: SourceLine | None) -> bool:
    match statement_at(place):
        case ast.AugAssign(op=ast.Add() | ast.Sub()) | ast.Expr(
            ast.Call(ast.Attribute(attr="append"))
        ):
            return True
        case ast.Assign([target], ast.BinOp(left, ast.Add() | ast.Sub())):
            return ast.unparse(target) == ast.unparse(left)
    return False


def _start(line: SourceLine) -> int:
    return min(lines_of_statement(line), default=line.line)


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _sentence(edits: list[str]) -> str:
    text = "; ".join(edits)
    return f"{text[0].upper()}{text[1:]}."
