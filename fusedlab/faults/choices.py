"""The ways to mend a loss that leads into an old graph. Only its author knows which is meant."""

import ast
from collections.abc import Iterable, Sequence

from fusedlab.faults.data import Action, Carrier, Choice, Kind
from fusedlab.faults.stale import Link, Survey, Weights, line_beside, lines_of
from fusedlab.observe.places import Place, SourceLine, short_name
from fusedlab.observe.syntax import names_in, statement_at
from fusedlab.observe.variables import Holding, owners_of

_MAX_NAMED = 6
_DETACHED = {
    Holding.TENSOR: "{0}.detach()",
    Holding.TUPLE: "tuple(each.detach() for each in {0})",
    Holding.LIST: "[each.detach() for each in {0}]",
}


def carriers_of(survey: Survey) -> tuple[Carrier, ...]:
    found: dict[object, Carrier] = {}
    for made, used, variable, _ in survey.links[:_MAX_NAMED]:
        name, made_at = variable and variable.name, made.place
        if variable and (line := line_beside(made_at, variable.line)):
            made_at = Place.of(line)
        used_at = used and (Place.of(variable.line) if variable else used.place)
        found.setdefault(name or made_at, Carrier(name, made_at, used_at))
    return tuple(found.values())


def choices_for(survey: Survey, kind: Kind) -> tuple[Choice, ...]:
    """The likeliest first."""
    words = _Words(survey)
    if any(link.is_recurrent for link in survey.links):
        return words.detach(), words.one_backward()
    is_stepped = bool(survey.old.keys() & survey.steps.keys())
    choices = [words.forward_again()]
    if survey.afresh:  # or a detached loss would train nothing
        # A loop has stepped, and left these weights alone: nobody trains them.
        is_target = words.repeats and not survey.lost.keys() & survey.steps.keys()
        is_likely = bool(survey.steps) and (not survey.lost or is_target)
        choices.insert(0 if is_likely else 1, words.detach())
    if kind is Kind.FREED and not is_stepped:
        choices.insert(len(choices) if survey.steps else 0, words.retain_graph())
    elif not words.repeats and (steps := words.movable_steps()):
        if survey.follows_a_backward and not words.unstepped:
            choices.append(words.one_backward())
        elif kind is not Kind.FREED:
            choices.append(words.step_last(steps))
    return tuple(choices)


class _Words:
    """Each choice as an edit that can be followed to the letter, and what it trains."""

    def __init__(self, survey: Survey) -> None:
        assert survey.backward.event.place, "a survey has one"
        self._survey, self._backward = survey, survey.backward.event.place
        self._weights = survey.old | survey.afresh
        self.unstepped = {key: w for key, w in self._weights.items() if key not in survey.steps}
        self.repeats = (survey.backward.repeats_since or 0) >= survey.links[0].made.clock

    def detach(self) -> Choice:
        survey = self._survey
        edits = list(dict.fromkeys(map(self._detaching, survey.links)))[:_MAX_NAMED]
        if any(link.is_recurrent for link in survey.links):
            trains = "The values carry over, and each gradient stops where its iteration began."
        elif survey.lost:
            lost, rest = self._named(survey.lost), self._named(survey.afresh)
            trains = f"This loss then trains {rest}, and gives {lost} no gradient."
        else:
            old = self._named(survey.old)
            trains = f"The old values are then constants, and the new forward pass trains {old}."
        return Choice(Action.DETACH, _sentence([*edits, *self._unretain()]), trains)

    def forward_again(self) -> Choice:
        survey, first = self._survey, self._survey.links[0].used
        edit = "run the old forward pass again for this loss"
        for use in lines_of(first.place if first else self._backward):
            lines = [line for place in survey.old_places if (line := line_beside(place, use))]
            if len(lines) == len(survey.old_places) and _start(use) not in map(_start, lines):
                edit = f"run {self._lines(lines)} again just before {self._lines([use])}"
                break
        trains = f"The gradient then reaches {self._named(self._weights)}, at their present values."
        edits = [edit, *self._clearing(), *self._unretain()]
        return Choice(Action.FORWARD_AGAIN, _sentence(edits), trains)

    def retain_graph(self) -> Choice:
        earlier = self._survey.earlier_backward
        line = self._lines(lines_of(earlier and earlier.place)[:1] or [self._backward])
        edit = f"pass `retain_graph=True` to the backward on {line}"
        trains = (
            f"Each loss then gives {self._named(self._survey.old)} a gradient, and they add up."
        )
        if clearing := self._clearing():
            trains = f"The gradient then reaches {self._named(self._weights)}."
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

    def _detaching(self, link: Link) -> str:
        variable = link.variable
        if variable is None or variable.holding not in _DETACHED:
            return f"detach what {self._lines(lines_of(link.made.place)[:1])} makes, once it is old"
        name, use = variable.name, variable.line
        detached, made = _DETACHED[variable.holding].format(name), line_beside(link.made.place, use)
        if not link.is_recurrent and variable.holding is Holding.TENSOR and name in names_in(use):
            return f"write `{detached}` for `{name}` on {self._lines([use])}"
        # The line that uses a state may run several times for one backward.
        backward = line_beside(self._backward, use)
        is_state = name in names_in(made, ast.Store) or name not in names_in(use)
        if link.is_recurrent and backward and (is_state or variable.holding is Holding.LIST):
            return f"put `{name} = {detached}` just after {self._lines([backward])}"
        return f"put `{name} = {detached}` just before {self._lines([use])}"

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
        names = [f"`{name}`" for name in owners.names[:_MAX_NAMED]]
        is_complete = owners.is_complete and len(owners.names) <= _MAX_NAMED
        return _listed(names + ["other weights" if names else "its weights"] * (not is_complete))

    def _lines(self, lines: Iterable[SourceLine]) -> str:
        """Such as "lines 3 and 5", with the file unless backward is in it too."""
        starts = {_start(line): line for line in lines}
        if not starts:
            return "the old forward pass"
        one = next(iter(starts.values()))
        file = "" if one.file == self._backward.file else f" of {short_name(one)}"
        return f"line{'s' * (len(starts) > 1)} {_listed(list(map(str, sorted(starts))))}{file}"


def _start(line: SourceLine) -> int:
    statement = statement_at(line)
    return statement.lineno if statement else line.line


def _listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def _sentence(edits: list[str]) -> str:
    text = "; ".join(edits)
    return f"{text[0].upper()}{text[1:]}."
