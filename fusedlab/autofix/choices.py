"""The choices for a stale graph: repairs that were run, ranked by what the runs measured.

1. Each candidate runs for a few backward passes. Only those that run clean go on.
2. *The program as written* is a run with snapshots and retained graphs, so nothing stops it. Both
   it and each repair are measured: which loss term gives gradient to which parameter.
3. The repair that is closest to the program as written comes first: see `_Measured.rank`.
4. If none is clean and loses nothing, the best of those that got further are repaired again.
5. Those that are left run for longer, and are offered if they are still clean.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile
from typing import Any

from fusedlab.autofix.compare import is_within_rounding
from fusedlab.autofix.patch import diff_of
from fusedlab.autofix.repairs import Repair, StaleGraph, repairs_for, without_retain_graph
from fusedlab.autofix.source import Edit, Source, changes_of
from fusedlab.autofix.training import NEGLIGIBLE, Parameter, Term, Training
from fusedlab.autofix.trial import Result
from fusedlab.faults.causes import row_of
from fusedlab.faults.data import Action, Choice

_CUTS = (Action.DETACH, Action.DETACH_EARLIER)
_MOST, _MOST_OF_A_KIND, _ROUNDS = 7, 2, 4
Pair = tuple[Term, Parameter]
Run = Callable[..., Result]  # takes edits, and the fields of a `Plan`


class MechanicalFault(Exception):
    """Raised when the best repair's run stops at a fault that `--fix` can patch.

    The caller patches that fault first, and then searches for choices again.
    """

    def __init__(self, edits: list[Edit], result: Result) -> None:
        self.edits, self.result = edits, result


@dataclass
class _Measured:
    """A repair, and what its run trained, compared with the program as written."""

    repair: Repair
    training: Training | None
    norms: dict[Pair, float]  # each pair's largest gradient norm, from the fault on
    is_outdated: bool  # some gradient comes from weights as they were before a step
    agrees_for: int  # how many backward passes have the losses of the program as written
    vanished: set[Pair] = field(default_factory=set)  # no gradient here, but in another run
    lost: set[Pair] = field(default_factory=set)
    gained: set[Pair] = field(default_factory=set)

    @property
    def rank(self) -> tuple[int, ...]:
        """The sort key, lowest first (rule 3).

        In order of weight, a repair is better if it leaves fewer layers with no gradient, if each
        loss term trains the same parameters as before, if it changes that by other means than a
        detach, if fewer terms train nothing, if no gradient comes from outdated weights, if fewer
        gradients are lost or gained, and if its losses stay the same for longer.
        """
        is_changed = bool(self.lost or self.gained) or self.training is None
        cuts_gradient = self.repair.action in _CUTS and is_changed
        changes = len(self.lost | self.gained)
        layers, terms = len(self.untrained_layers), len(self.useless_terms)
        return layers, is_changed, cuts_gradient, terms, self.is_outdated, changes, -self.agrees_for

    @property
    def is_faithful(self) -> bool:
        """Whether each term trains what it did before, from the present weights."""
        return not any(self.rank[:5])

    @property
    def actions(self) -> set[Action]:
        return {self.repair.action, *self.repair.further_actions}

    @property
    def trained(self) -> set[Pair]:
        return {pair for pair, norm in self.norms.items() if norm} - self.vanished

    @property
    def untrained_layers(self) -> set[str]:
        """Layers, since a bias alone may rightly have no gradient."""
        return {each.layer for _, each in self.vanished} - {each.layer for _, each in self.trained}

    @property
    def useless_terms(self) -> set[Term]:
        return {term for term, _ in self.vanished} - {term for term, _ in self.trained}

    def trains_like(self, other: "_Measured") -> bool:
        if not (self.training and other.training) or self.norms.keys() != other.norms.keys():
            return False
        pairs = ((norm, other.norms[pair]) for pair, norm in self.norms.items())
        has_same_losses = _agreement(self.training, other.training) == len(self.training.losses)
        return has_same_losses and all(math.isclose(*each, rel_tol=1e-4) for each in pairs)


class ChoiceSearch:
    """Finds the choices. `patch` fixes the mechanical faults, and `stopped` is its run."""

    def __init__(
        self, run: Run, patch: list[Edit], stopped: Result, cells: Sequence[Source]
    ) -> None:
        assert stopped.stale_graph
        self._run, self._patch, self._stopped, self._cells = run, patch, stopped, cells
        self._stale: StaleGraph = stopped.stale_graph
        self._largest: dict[Pair, float] = {}  # each pair's largest gradient norm in any run
        self._look_past(self._stale)

    def choices(self, seconds: float) -> list[tuple[Choice, list[Edit]]]:
        """The repairs that stay clean in a long run (rule 5), each with all its edits.

        The long runs share the `seconds`.
        """
        found: list[tuple[Choice, list[Edit]]] = []
        best = self._best_of(self._search(None, self._stopped, _ROUNDS))[:_MOST]
        seconds /= len(best) or 1
        while best:
            measured = best.pop(0)
            repair, edits = measured.repair, [*self._patch, *measured.repair.edits]
            needs_graph = repair.action in (Action.RETAIN_GRAPH, Action.ONE_BACKWARD)
            simpler = [] if needs_graph else without_retain_graph(self._stale)
            if simpler and (result := self._run([*edits, *simpler], seconds=seconds)).passed:
                edits += simpler
            elif not (result := self._run(edits, seconds=seconds)).passed:
                if _is_mechanical(result) and not found:
                    raise MechanicalFault([*repair.edits], result)
                if result.stale_graph and _is_further(result, self._stopped):  # a later fault
                    self._look_past(result.stale_graph)
                    best[:0] = self._best_of(self._search(repair, result, 1))[:1]
                continue
            trains = f"{self._describe(measured)} It ran clean {result.extent}."
            choice = Choice(repair.action, repair.do, trains, diff_of(changes_of(edits)))
            found.append((choice, edits))
        return found

    def _look_past(self, stale: StaleGraph) -> None:
        """Make the short runs go well past this fault, and measure the program as written."""
        self._short: dict[str, Any] = {"passes": 2 * stale.passes + 8, "is_brief": True}
        self._written = self._training([], frozenset(), snapshots=True)

    def _search(self, done: Repair | None, stopped: Result, rounds: int) -> list[_Measured]:
        finding, stale = stopped.finding, stopped.stale_graph
        made = [*self._patch, *(done.edits if done else ())]
        clean, further, ended = [], dict[Repair, Result](), set[object]()
        for repair in repairs_for(finding, stale, made, self._cells) if finding and stale else ():
            if repair.series in ended or set(repair.edits) & set(made):
                continue
            alone, repair = repair, _both(done, repair)
            result = self._run([*self._patch, *repair.edits], **self._short)
            if result.passed:  # rule 1
                ended |= {repair.series} - {None}
                clean.append(self._measure(repair))
                if done and self._run([*self._patch, *alone.edits], **self._short).passed:
                    shorter = self._measure(alone)
                    clean[-1] = shorter if shorter.trains_like(clean[-1]) else clean[-1]
            elif _is_further(result, stopped) or _is_mechanical(result):
                further[repair] = result
        if rounds > 1 and not any(each.is_faithful for each in self._best_of(clean)):  # rule 4
            measured = [self._measure(repair, snapshots=True) for repair in list(further)[:8]]
            for each in self._best_of(measured)[: 2 if done else 3]:
                if _is_mechanical(further[each.repair]):
                    if all(each.rank < other.rank for other in clean):
                        raise MechanicalFault([*each.repair.edits], further[each.repair])
                    continue
                more = self._best_of(self._search(each.repair, further[each.repair], rounds - 1))
                clean += more[:2]
                if more and more[0].is_faithful:
                    break
        return clean

    # Measuring and ranking (rules 2 and 3)

    def _training(
        self, edits: Iterable[Edit], terms: frozenset[Term], snapshots: bool
    ) -> Training | None:
        options = {"known_terms": terms, "snapshots": snapshots, "retains_graphs": snapshots}
        return self._run([*self._patch, *edits], **options, **self._short).training

    def _measure(self, repair: Repair, snapshots: bool = False) -> _Measured:
        written = self._written
        terms = frozenset(each.term for each in written.gradients) if written else frozenset()
        training = self._training(repair.edits, terms, snapshots)
        if not (written and training):
            return _Measured(repair, None, {}, repair.moves_a_step, 0)
        is_outdated = repair.moves_a_step or any(each.is_outdated for each in training.gradients)
        norms = self._norms(training, repair)
        return _Measured(repair, training, norms, is_outdated, _agreement(written, training))

    def _norms(self, training: Training, repair: Repair) -> dict[Pair, float]:
        """The largest gradient norm for each term and parameter, from the fault on.

        A term's iterations before the fault are left out, as no repair has taken effect there.
        """
        fault = 0 if repair.action is Action.ONE_BACKWARD else self._stale.passes
        written = self._written.gradients if self._written else []
        repeated = {each.term for each in written if each.backward >= fault}
        norms: dict[Pair, float] = {}
        for backward, term, parameter, norm, *_ in training.gradients:
            if backward >= fault or term not in repeated:
                for table in (norms, self._largest):
                    table[term, parameter] = max(table.get((term, parameter), 0), norm)
        return norms

    def _compare(self, measured: _Measured) -> None:
        """Set which gradients the repair has `lost` and `gained`.

        One that cancels to nearly zero is lost too, unless it cancels in the program as written,
        as that of a critic's last bias does under a Wasserstein loss.
        """
        if not (self._written and measured.training):
            return
        before, after = self._norms(self._written, measured.repair), measured.norms
        of_term: dict[Term, float] = {}
        for (term, _), norm in self._largest.items():
            of_term[term] = max(of_term.get(term, 0), norm)
        large = {p: n for p, n in self._largest.items() if n > NEGLIGIBLE * of_term[p[0]]}
        cancelled = {p for p, norm in large.items() if after.get(p, 0) < NEGLIGIBLE * norm}
        absent = {pair for pair in before if pair not in after and self._largest[pair]}
        measured.vanished = absent | (cancelled & before.keys())
        measured.lost = {p for p in measured.vanished if before[p] >= NEGLIGIBLE * self._largest[p]}
        measured.gained = {pair for pair, norm in after.items() if norm and pair not in before}
        if measured.repair.action in _CUTS:  # an old term that is detached stays in the loss
            measured.lost |= (
                _carried(self._written) - _carried(measured.training)
            ) & measured.trained

    def _best_of(self, measured: list[_Measured]) -> list[_Measured]:
        """Sort by rank. Drop a repair if one of the same kind trains alike or changes less."""
        for each in measured:
            self._compare(each)
        kept: list[_Measured] = []
        for each in sorted(measured, key=lambda each: each.rank):
            same = [other for other in kept if other.actions == each.actions]
            is_worse = any((o.lost | o.gained) < (each.lost | each.gained) for o in same)
            if len(same) < _MOST_OF_A_KIND and not (is_worse or any(map(each.trains_like, same))):
                kept.append(each)
        return kept

    def _describe(self, measured: _Measured) -> str:
        training, written, lost = measured.training, self._written, measured.lost
        if not (training and written):
            return "What it trains could not be measured."
        every = {each.parameter for run in (training, written) for each in run.gradients}
        said = partial(_sentence, labels=training.labels | written.labels, every=every)
        # These still train in their own iteration, and only no longer in later ones.
        idle = lost & measured.trained
        sentences = [said(measured.trained, "train{s}") or "Nothing is trained"]
        parts = [said(lost - idle, "no longer train{s}")]
        parts.append(said(idle, "add{s} to later losses without training"))
        if text := "; ".join(filter(None, parts)):
            sentences.append(f"Lost against the program as written: {text}")
        else:
            sentences.append("No gradient is lost against the program as written")
        terms, layers = measured.useless_terms, measured.untrained_layers
        if zero := {(t, p) for t, p in measured.vanished - lost if t in terms or p.layer in layers}:
            sentences.append(f"As in that program, {said(zero, 'fail{s} to train')}")
        if measured.gained:
            sentences.append(f"New: {said(measured.gained, 'train{s}')}")
        is_reordered = measured.repair.moves_a_step or measured.repair.action is Action.ONE_BACKWARD
        if measured.agrees_for < self._stale.passes and not is_reordered:
            sentences.append("It also changes the losses that came before the fault")
        is_written_outdated = any(each.is_outdated for each in written.gradients)
        if measured.is_outdated:
            sentences.append("Some gradient comes from the weights as they were before a step")
        elif measured.repair.action is Action.DETACH and is_written_outdated:
            sentences.append("The detached values are those from before a step")
        return " ".join(f"{each}." for each in sentences)


def _is_further(result: Result, before: Result) -> bool:
    """Whether this run stopped no earlier than `before`, at another backward or other variables."""
    if not (result.finding and result.stale_graph and before.finding and before.stale_graph):
        return False
    now, then = ({c.name for c in each.carriers} for each in (result.finding, before.finding))
    is_elsewhere = result.stale_graph.backward.span != before.stale_graph.backward.span
    is_later = result.stale_graph.passes >= before.stale_graph.passes
    return is_later and (is_elsewhere or bool(then - now))


def _is_mechanical(result: Result) -> bool:
    """Whether the run stopped at a fault that `--fix` may patch, in the user's own text.

    A line that a repair has put in does not count. Its place has an empty span of columns.
    """
    if not (result.finding and row_of(result.finding).is_mechanical):
        return False
    places = filter(None, (result.finding.saved_at, result.finding.written_at))
    return all(not each.columns or each.columns[0] < each.columns[1] for each in places)


def _both(first: Repair | None, second: Repair) -> Repair:
    if first is None:
        return second
    return replace(
        first,
        do=f"{first.do} {second.do}",
        edits=(*first.edits, *second.edits),
        moves_a_step=first.moves_a_step or second.moves_a_step,
        series=second.series,
        further_actions=(first.further_actions | {second.action}) - {first.action},
    )


def _carried(training: Training) -> set[Pair]:
    """The terms whose old results stand in a loss beside the new ones, as in a running total."""
    old, new = (
        {each[:3] for each in training.gradients if each.is_carried is is_carried}
        for is_carried in (True, False)
    )
    return {(term, parameter) for _, term, parameter in old & new}


def _agreement(one: Training, other: Training) -> int:
    """For how many backward passes, from the start, two runs have the same losses."""
    pairs = zip(one.losses, other.losses, strict=False)
    agree = (len(a) == len(b) and all(map(is_within_rounding, a, b)) for a, b in pairs)
    return len(list(takewhile(bool, agree)))


def _sentence(pairs: set[Pair], verb: str, labels: dict[Term, str], every: set[Parameter]) -> str:
    """Put the pairs into words, such as "`a` and `b` train `net`; `c` trains `net.head`"."""
    terms_by_names: dict[str, dict[str, None]] = {}
    for term, label in labels.items():
        if parameters := {parameter for each, parameter in pairs if each == term}:
            names = ", ".join(f"`{name}`" for name in _shortest_names(parameters, every))
            terms_by_names.setdefault(names, {})[f"`{label}`"] = None
    return "; ".join(
        f"{' and '.join(terms)} {verb.format(s='s' * (len(terms) == 1))} {names}"
        for names, terms in terms_by_names.items()
    )


def _shortest_names(parameters: set[Parameter], every: set[Parameter]) -> Iterator[str]:
    """Name the parameters briefly: a network's or a layer's name stands for all of its own."""
    others = [each.parts for each in every - parameters]
    names: dict[str, None] = {}
    for parts in sorted(each.parts for each in parameters):
        sizes = (n for n in range(1, len(parts)) if all(o[:n] != parts[:n] for o in others))
        first, *rest = parts[: next(sizes, len(parts))]
        names[first + "".join(f"[{p}]" if p.isdigit() else f".{p}" for p in rest)] = None
    yield from list(names)[:5]
    if len(names) > 5:
        yield "..."
