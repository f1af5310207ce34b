"""Fix one fault after another, until the program runs clean and agrees with its reference.

1. The reference is a rerun with snapshots (`compare.py`). It runs twice, and has to repeat itself.
2. An edit fixes a mechanical fault if that finding is gone and the run agrees with the reference.
3. No reference says what a stale graph should compute. It gets `choices`, on top of the patch.
"""

import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from fusedlab.autofix.choices import ChoiceSearch, MechanicalFault
from fusedlab.autofix.edits import candidates
from fusedlab.autofix.patch import Patch
from fusedlab.autofix.source import Edit, Source, changes_of
from fusedlab.autofix.trial import Plan, Result
from fusedlab.faults.causes import row_of
from fusedlab.faults.data import Choice, Finding, FindingKind
from fusedlab.faults.display.text import headline
from fusedlab.faults.explain import Explanation
from fusedlab.observe.places import Place

MAX_RUNS = 300
SECONDS = 10.0  # how much training a proof covers, beyond the length of the first run
PATIENCE = 60
Runner = Callable[[Plan], Result]


class NoProof(Exception):
    """Raised with the reason why no patch can be proved."""


def find_patch(
    report: Explanation,
    run: Runner,
    steps: int | None,
    seconds: float,
    cells: Sequence[Source] = (),
) -> Patch:
    """Search for a patch for the first run's `report`. That run took `seconds`.

    The choices for a stale graph are also added to its finding in the report.
    """
    try:
        for finding in report.findings:
            _require_a_repair(finding)
        if report.blind_spots and not cells:  # a replay sees the earlier cells too
            raise NoProof("nothing can be proved, as some of the run could not be seen.")
        return _Search(run, steps, seconds, cells).patch(report)
    except NoProof as reason:
        return Patch(f"No patch: {reason}")


class _Search:
    def __init__(
        self, run: Runner, steps: int | None, seconds: float, cells: Sequence[Source]
    ) -> None:
        self._runner, self._steps, self._seconds, self._cells = run, steps, seconds, cells
        self._edits: list[Edit] = []
        self._fixed: set[object] = set()
        self._runs, self._retains_graphs = 0, False

    def patch(self, report: Explanation) -> Patch:
        start = time.monotonic()
        result = self._run([])
        self._seconds = max(self._seconds, time.monotonic() - start)
        if result.trouble:
            raise NoProof(f"nothing can be proved, as a rerun {result.trouble}.")
        if result.finding is None:
            raise NoProof("nothing can be proved, as the fault did not come again in a rerun.")
        result = self._fix_all([], result)
        if result.finding is None:
            for edit in self._edits[:-1]:  # a later edit may have made it needless
                fewer = [each for each in self._edits if each is not edit]
                if self._run(fewer, expected=self._reference.moments).passed:
                    self._edits = fewer
            verdict = f"Proved: with this patch the program runs clean {self._agreement}"
            return Patch(verdict, changes_of(self._edits), is_complete=True)
        choices = self._choices(result)
        _add_choices(report, result.finding, [choice for choice, _ in choices])
        changes = [changes_of(edits) for _, edits in choices]
        count = (
            f"{len(choices)} repairs" if choices[1:] else "One repair" if choices else "No repair"
        )
        offer = f"{count} ran clean" + ", and `--choice N` takes one." * bool(choices)
        offer += "." * (not choices)
        if self._edits:
            left = "A stale graph is left, where only you can say what the program should do."
            verdict = f"Proved: this patch fixes a fault, and was compared {self._agreement} {left}"
            return Patch(f"{verdict} {offer}", changes_of(self._edits), changes)
        reason = "only you can say what the program should do here."
        return Patch(f"No patch: {reason} {offer}", choices=changes)

    def _choices(self, stopped: Result) -> list[tuple[Choice, list[Edit]]]:
        """The choices for a stale graph (rule 3). A fault that a repair uncovers is patched."""
        while stopped.stale_graph:
            try:
                return ChoiceSearch(self._run, [*self._edits], stopped, self._cells).choices(
                    SECONDS
                )
            except MechanicalFault as fault:
                self._fix_all(fault.edits, fault.result)
                stopped = self._run(self._edits)
        return []

    @cached_property
    def _reference(self) -> Result:
        """The reference run, which has to give the same results twice (rule 1)."""
        first = self._run([], snapshots=True)
        if "RuntimeError" in (first.trouble or ""):  # perhaps from a graph that was freed
            self._retains_graphs = True
            first = self._run([], snapshots=True)
        second = first if first.trouble else self._run([], snapshots=True, expected=first.moments)
        if second.trouble:
            raise NoProof(f"nothing can be proved, as the reference run {second.trouble}.")
        if second.differs_in:
            raise NoProof(
                f"nothing can be proved, as the program is not repeatable: {second.differs_in} "
                "differs between two runs with the same seeds."
            )
        return first

    @property
    def _agreement(self) -> str:
        return (
            f"{self._reference.extent}. Its values, gradients and buffers equal those of a "
            "reference run in which every saved tensor is a snapshot."
        )

    def _fix_all(self, repair: list[Edit], result: Result) -> Result:
        """Patch mechanical faults until a run is clean or stops at a stale graph, and return it.

        `repair` has the edits that get these runs past an earlier stale graph.
        """
        while result.finding and not row_of(result.finding).has_choices:
            edit, result = self._fix(repair, result.finding, result.writer_built_at)
            self._edits.append(edit)
        return result

    def _fix(
        self, repair: list[Edit], finding: Finding, built_at: Place | None
    ) -> tuple[Edit, Result]:
        """Find an edit that fixes this finding (rule 2), and return it with its run."""
        _require_a_repair(finding)
        self._fixed.add(_identity(finding))
        expected = None if repair else self._reference.moments
        partial = []
        for edit in candidates(finding, built_at):
            if edit in self._edits:
                continue
            result = self._run([*self._edits, edit, *repair], expected=expected)
            if result.passed and not repair:
                return edit, result
            if result.differs_in or result.trouble:
                continue
            if result.finding and _identity(result.finding) in self._fixed:
                continue
            if result.finding and _shares_a_place(finding, result.finding):
                partial.append((edit, result))  # another edit may fix both
            elif self._keeps_meaning(edit):
                return edit, result
        for edit, result in partial:
            if self._keeps_meaning(edit):
                return edit, result
        if finding.written_at and finding.written_at.library:
            raise NoProof(
                f"the write is in an installed package, which is never edited. {headline(finding)}"
            )
        raise NoProof(
            f"no edit that was tried fixes this and keeps every result. {headline(finding)}"
        )

    def _keeps_meaning(self, edit: Edit) -> bool:
        """Whether the edit keeps every result. Snapshots get the run past the remaining faults."""
        expected = self._reference.moments
        return self._run([*self._edits, edit], snapshots=True, expected=expected).passed

    def _run(self, edits: list[Edit], is_brief: bool = False, **options: Any) -> Result:
        self._runs += 1
        if self._runs > MAX_RUNS:
            raise NoProof(f"{MAX_RUNS} runs were not enough to fix every fault.")
        patience = (PATIENCE // 6 if is_brief else PATIENCE) + int(5 * self._seconds)
        seconds = options.pop("seconds", SECONDS) + self._seconds
        options.setdefault("retains_graphs", self._retains_graphs)
        return self._runner(Plan(changes_of(edits), patience, seconds, self._steps, **options))


def _require_a_repair(finding: Finding) -> None:
    if finding.kind is FindingKind.FORBIDDEN:
        raise NoProof(
            "PyTorch refuses this, so there is no reference run to prove an edit against. "
            + headline(finding)
        )
    row = row_of(finding)
    if not (row.is_mechanical or row.has_choices):
        raise NoProof(
            "only you can say what the program should do here, so no edit can be proved right. "
            + headline(finding)
        )


def _add_choices(report: Explanation, found: Finding, choices: list[Choice]) -> None:
    """Put the choices into the report. Add the finding too, if the first run never reached it."""
    stale = [each for each in report.findings if row_of(each).has_choices]
    if not stale:
        report.findings.append(found)
    if choices:
        finding = (stale or [found])[0]
        finding.choices = tuple(choices)
        finding.fix = " Or: ".join(f"{each.do} {each.trains}" for each in choices)


def _identity(finding: Finding) -> object:
    """A key for one fault. Aliases tell apart two slices in one call, as in `cell(h[0], h[1])`."""
    places = finding.saved_at, finding.written_at, *(alias.place for alias in finding.aliases)
    return finding.node, finding.slot, *map(_route, places)


def _shares_a_place(first: Finding, second: Finding) -> bool:
    pairs = (first.saved_at, second.saved_at), (first.written_at, second.written_at)
    return any(_route(one) == _route(other) for one, other in pairs)


def _route(place: Place | None) -> object:
    return place and (place.module, *((line.file, line.span) for line in (place, *place.callers)))
