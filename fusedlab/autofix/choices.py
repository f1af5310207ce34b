"""The choices for a stale graph: repairs that were run, ranked by what the runs measured.

1. Each candidate runs for a few backward passes. Only those that run clean go on.
2. *The program as written* is a run with snapshots and retained graphs, so nothing stops it. Both
   it and each repair are measured: which loss term gives gradient to which parameter.
3. The repair that is closest to the program as written comes first: see `_Measured.rank`.
4. If none is clean and loses nothing, the best of those that got further are repaired again.
5. Those that are left run for longer, and are offered if they are still clean.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from fusedlab.autofix.compare import is_within_rounding
from fusedlab.autofix.patch import diff_of
from fusedlab.autofix.repairs import Repair, StaleGraph, repairs_for, without_retain_graph
from fusedlab.autofix.source import Edit, Source, changes_of
from fusedlab.autofix.training import Parameter, Term, Training
from fusedlab.autofix.trial import Result
from fusedlab.faults.data import Action, Choice

_CUTS = (Action.DETACH, Action.DETACH_EARLIER)
_NEGLIGIBLE = 1e-4  # a gradient this much smaller than another is only rounding
_MOST, _MOST_OF_A_KIND, _ROUNDS = 7, 2, 4
Pair = tuple[Term, Parameter]
Run = Callable[..., Result]  # takes edits, and the fields of a `Plan`


class MechanicalFault(Exception):
    """A repair has uncovered one. It has to be patched first."""

    def __init__(self, edits: list[Edit], result: Result) -> None:
        self.edits, self.result = edits, result


@dataclass(frozen=True)
class _Measured:
    repair: Repair
    training: Training | None
    lost: set[Pair]
    gained: set[Pair]
    is_outdated: bool  # some gradient comes from weights as they were before a step
    agrees_for: int  # the backward passes whose losses are those of the program as written

    @property
    def rank(self) -> tuple[int, ...]:
        """Each term trains what it did, from the present weights, and the losses stay longest."""
        is_changed = bool(self.lost or self.gained) or self.training is None
        cuts_gradient = self.repair.action in _CUTS and is_changed
        changes = len(self.lost | self.gained)
        return is_changed, cuts_gradient, self.is_outdated, changes, -self.agrees_for

    def trains_like(self, other: "_Measured") -> bool:
        if not (self.training and other.training) or self.repair.action != other.repair.action:
            return False
        ours, theirs = (_norms(each.training, lambda _: 0, sum) for each in (self, other))
        is_alike = ours.keys() == theirs.keys() and _agreement(
            self.training, other.training
        ) == len(self.training.losses)
        return is_alike and all(math.isclose(ours[key], theirs[key], rel_tol=1e-4) for key in ours)


class ChoiceSearch:
    """`patch` fixes the program's mechanical faults, and `stopped` is its run."""

    def __init__(
        self, run: Run, patch: list[Edit], stopped: Result, cells: Sequence[Source]
    ) -> None:
        assert stopped.stale_graph
        self._run, self._patch, self._stopped, self._cells = run, patch, stopped, cells
        self._stale: StaleGraph = stopped.stale_graph
        self._short: dict[str, Any] = {"passes": 2 * self._stale.passes + 8, "is_brief": True}
        self._written = self._training([], frozenset(), snapshots=True)

    def choices(self, seconds: float) -> list[tuple[Choice, list[Edit]]]:
        """Each with all its edits. The long runs share the `seconds`."""
        found, best = [], _best_of(self._search(None, self._stopped, _ROUNDS))
        while best and len(found) < _MOST:
            measured = best.pop(0)
            long = {"seconds": seconds / (len(found) + len(best) + 1)}
            edits, simpler = [*self._patch, *measured.repair.edits], []
            if measured.repair.action not in (Action.RETAIN_GRAPH, Action.ONE_BACKWARD):
                simpler = without_retain_graph(self._stale)
            if simpler and (result := self._run([*edits, *simpler], **long)).passed:
                edits += simpler
            elif not (result := self._run(edits, **long)).passed:
                if result.finding and not result.stale_graph:
                    raise MechanicalFault([*measured.repair.edits], result)
                if measured.repair.edits and self._is_further(result, self._stopped):
                    self._short["passes"] = 2 * result.stale_graph.passes + 8  # type: ignore[union-attr]
                    self._written = self._training([], frozenset(), snapshots=True)
                    best[:0] = _best_of(self._search(measured.repair, result, 1))[:1]
                continue
            trains = f"{self._describe(measured)} It ran clean {result.extent}."
            diff = diff_of(changes_of(edits))
            found.append((Choice(measured.repair.action, measured.repair.do, trains, diff), edits))
        return found

    def _search(self, done: Repair | None, stopped: Result, rounds: int) -> list[_Measured]:
        assert stopped.finding and stopped.stale_graph
        made = [*self._patch, *(done.edits if done else ())]
        clean, further, ended = [], [], set()
        for repair in repairs_for(stopped.finding, stopped.stale_graph, made, self._cells):
            if repair.series in ended or set(repair.edits) & set(made):
                continue
            repair = _both(done, repair)
            result = self._run([*self._patch, *repair.edits], **self._short)
            if result.passed:  # rule 1
                ended |= {repair.series} - {None}
                clean.append(self._measure(repair))
            elif result.finding and not result.stale_graph and _is_in_old_text(result):
                raise MechanicalFault([*repair.edits], result)
            elif self._is_further(result, stopped):
                further.append((repair, result))
        if rounds > 1 and not any(each.rank[:3] == (False,) * 3 for each in clean):  # rule 4
            results = dict(further)
            measured = [self._measure(repair, snapshots=True) for repair in list(results)[:8]]
            for each in _best_of(measured)[: 2 if done else 3]:
                clean += _best_of(self._search(each.repair, results[each.repair], rounds - 1))[:2]
                if any(each.rank[:3] == (False,) * 3 for each in clean):
                    break
        return clean

    def _is_further(self, result: Result, before: Result) -> bool:
        """It stopped in a later pass, or in the same one for other variables."""
        if not (result.finding and result.stale_graph and before.finding and before.stale_graph):
            return False
        now, then = ({each.name for each in r.finding.carriers} for r in (result, before))  # type: ignore[union-attr]
        is_later = result.stale_graph.passes - before.stale_graph.passes
        is_elsewhere = result.stale_graph.backward.span != before.stale_graph.backward.span
        return is_later >= 0 and (is_elsewhere or bool(then - now))

    # Rule 2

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
            return _Measured(repair, None, set(), set(), repair.moves_a_step, 0)
        # Earlier iterations are left out, where no repair has taken effect yet.
        fault = 0 if repair.action is Action.ONE_BACKWARD else self._stale.passes
        repeated = {each.term for each in written.gradients if each.backward >= fault}
        before, after = (
            _norms(each, lambda term: fault * (term in repeated), max)
            for each in (written, training)
        )
        lost, gained = _missing(before, after), _missing(after, before)
        if repair.action in _CUTS:  # an old term that is detached stays in the loss, to no effect
            lost |= _carried(written) - _carried(training)
        is_outdated = repair.moves_a_step or any(each.is_outdated for each in training.gradients)
        return _Measured(repair, training, lost, gained, is_outdated, _agreement(written, training))

    def _describe(self, measured: _Measured) -> str:
        training, written = measured.training, self._written
        if not (training and written):
            return "What it trains could not be measured."
        labels = training.labels | written.labels
        every = {each.parameter for run in (training, written) for each in run.gradients}
        norms = _norms(training, lambda _: 0, max)
        pairs = {pair for pair in norms if pair not in measured.lost or pair in _carried(written)}
        sentences = [_pairs(pairs, "trains", labels, every) or "Nothing is trained"]
        if measured.lost:
            now = {pair: pair in pairs for pair in measured.lost}
            gone = _pairs({p for p in now if not now[p]}, "no longer trains", labels, every)
            earlier = _pairs({p for p in now if now[p]}, "stops training", labels, every)
            earlier = earlier and f"from its second backward on, {earlier}"
            lost = "; ".join(filter(None, [gone, earlier]))
            sentences.append(f"Lost against the program as written: {lost}")
        else:
            sentences.append("No gradient is lost against the program as written")
        if measured.gained:
            sentences.append(f"New: {_pairs(measured.gained, 'trains', labels, every)}")
        if measured.is_outdated:
            sentences.append("Some gradient comes from the weights as they were before a step")
        elif measured.repair.action is Action.DETACH and any(
            each.is_outdated for each in written.gradients
        ):
            sentences.append("The detached values are those from before a step")
        return " ".join(f"{each}." for each in sentences)


def _best_of(measured: list[_Measured]) -> list[_Measured]:
    """In rank order. Of each action: no two that train alike, and none that changes more."""
    kept: list[_Measured] = []
    for each in sorted(measured, key=lambda each: each.rank):
        same = [other for other in kept if other.repair.action == each.repair.action]
        is_worse = any((o.lost | o.gained) < (each.lost | each.gained) for o in same)
        if len(same) < _MOST_OF_A_KIND and not is_worse and not any(map(each.trains_like, same)):
            kept.append(each)
    return kept


def _both(first: Repair | None, second: Repair) -> Repair:
    if first is None:
        return second
    return replace(
        first,
        do=f"{first.do} {second.do}",
        edits=(*first.edits, *second.edits),
        moves_a_step=first.moves_a_step or second.moves_a_step,
        series=second.series,
    )


def _is_in_old_text(result: Result) -> bool:
    """A line that a repair has put in has no code under its columns."""
    assert result.finding
    places = filter(None, (result.finding.saved_at, result.finding.written_at))
    return all(not each.columns or each.columns[0] < each.columns[1] for each in places)


def _norms(
    training: Training | None, since: Callable[[Term], int], total: Callable[..., float]
) -> dict[Pair, float]:
    norms: dict[Pair, list[float]] = {}
    for each in training.gradients if training else ():
        if each.backward >= since(each.term):
            norms.setdefault((each.term, each.parameter), []).append(each.norm)
    return {pair: total(values) for pair, values in norms.items()}


def _missing(norms: dict[Pair, float], others: dict[Pair, float]) -> set[Pair]:
    """The pairs that the others lack, or where their gradient cancels to nothing."""
    largest: Counter[Term] = Counter()
    for (term, _), norm in norms.items():
        largest[term] = max(largest[term], norm)  # type: ignore[assignment]
    return {
        pair
        for pair, norm in norms.items()
        if (pair not in others and norm > 0)
        or (others.get(pair, 0) < _NEGLIGIBLE * norm and norm > _NEGLIGIBLE * largest[pair[0]])
    }


def _carried(training: Training) -> set[Pair]:
    return {(each.term, each.parameter) for each in training.gradients if each.is_carried}


def _agreement(one: Training, other: Training) -> int:
    pairs = zip(one.losses, other.losses, strict=False)
    agree = (len(a) == len(b) and all(map(is_within_rounding, a, b)) for a, b in pairs)
    return len(list(takewhile(bool, agree)))


def _pairs(pairs: set[Pair], verb: str, labels: dict[Term, str], every: set[Parameter]) -> str:
    """Such as "`a` and `b` train `net`; `c` trains `net.head`"."""
    terms_by_names: dict[str, dict[str, None]] = {}
    for term, label in labels.items():
        if parameters := {parameter for each, parameter in pairs if each == term}:
            names = ", ".join(f"`{name}`" for name in _shortest_names(parameters, every))
            terms_by_names.setdefault(names, {})[f"`{label}`"] = None
    plural = verb.replace("trains", "train").replace("stops", "stop")
    return "; ".join(
        f"{' and '.join(terms)} {verb if len(terms) == 1 else plural} {names}"
        for names, terms in terms_by_names.items()
    )


def _shortest_names(parameters: set[Parameter], every: set[Parameter]) -> Iterator[str]:
    """A network's name stands for all its parameters, and so does a layer's."""
    others = [each.parts for each in every - parameters]
    names = {}
    for parts in sorted(each.parts for each in parameters):
        sizes = (n for n in range(1, len(parts)) if all(o[:n] != parts[:n] for o in others))
        first, *rest = parts[: next(sizes, len(parts))]
        names[first + "".join(f"[{p}]" if p.isdigit() else f".{p}" for p in rest)] = None
    yield from list(names)[:5]
    if len(names) > 5:
        yield "..."
