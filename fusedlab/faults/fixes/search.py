"""Mend one fault after another, until the program runs clean and agrees with its reference."""

from fusedlab.faults.data import Finding
from fusedlab.faults.display.wording import headline
from fusedlab.faults.explain import Explanation
from fusedlab.faults.fixes.candidates import MECHANICAL, candidates
from fusedlab.faults.fixes.patch import Patch
from fusedlab.faults.fixes.source import Edit, changes_of
from fusedlab.faults.fixes.standby import Runner
from fusedlab.faults.fixes.trace import Moment, Seen
from fusedlab.faults.fixes.trial import Plan, Result
from fusedlab.observe.places import Place

MAX_RUNS = 200
SECONDS = 10.0  # of training that a proof covers, beyond the length of the first run
_PATIENCE = 60


class NoProof(Exception):
    """Why there is no patch."""


def find_patch(report: Explanation, run: Runner, steps: int | None, seconds: float) -> Patch:
    """`report` is that of the first run, and `seconds` is how long it took."""
    try:
        for finding in report.findings:
            _require_mechanical(finding)
        if report.blind_spots:
            raise NoProof("nothing can be proved, as some of the run could not be seen.")
        return _Search(run, steps, seconds).patch()
    except NoProof as reason:
        return Patch(f"No patch: {reason}")


class _Search:
    def __init__(self, run: Runner, steps: int | None, seconds: float) -> None:
        self._runner, self._steps, self._seconds = run, steps, seconds
        self._reference: list[Moment] | None = None
        self._runs = 0
        self._mended: set[object] = set()

    def patch(self) -> Patch:
        self._reference = self._run_reference().moments
        if seen := self._run_reference().differs_in:
            raise NoProof(
                f"nothing can be proved, as the program is not repeatable: {seen} differs between "
                "two runs with the same seeds."
            )
        edits: list[Edit] = []
        result = self._run(edits)
        if result.trouble:
            raise NoProof(f"nothing can be proved, as a further run {result.trouble}.")
        if result.finding is None:
            raise NoProof(
                "nothing can be proved, as the fault did not come again in a further run."
            )
        while result.finding:
            edit, result = self._mend(edits, result.finding, result.writer_built_at)
            edits.append(edit)
        for edit in edits[:-1]:  # a later edit may have made it needless
            fewer = [each for each in edits if each is not edit]
            edits = fewer if self._run(fewer).passed else edits
        return Patch(_proved(self._reference), changes_of(edits))

    def _run_reference(self) -> Result:
        result = self._run([], snapshots=True)
        if result.trouble:
            raise NoProof(f"nothing can be proved, as the reference run {result.trouble}.")
        return result

    def _mend(
        self, edits: list[Edit], finding: Finding, built_at: Place | None
    ) -> tuple[Edit, Result]:
        """An edit that removes this finding and keeps the program's meaning, and its run."""
        _require_mechanical(finding)
        self._mended.add(_identity(finding))
        partial = []
        for edit in candidates(finding, built_at):
            if edit in edits:
                continue
            result = self._run([*edits, edit])
            if result.passed:
                return edit, result
            if result.finding is None or _identity(result.finding) in self._mended:
                continue
            if _shares_a_place(finding, result.finding):  # another edit may mend both
                partial.append((edit, result))
            elif self._keeps_meaning([*edits, edit]):
                return edit, result
        for edit, result in partial:
            if self._keeps_meaning([*edits, edit]):
                return edit, result
        if finding.written_at and finding.written_at.library:
            raise NoProof(
                f"the write is in an installed package, which is never edited. {headline(finding)}"
            )
        raise NoProof(
            f"no edit that was tried mends this and keeps every result. {headline(finding)}"
        )

    def _keeps_meaning(self, edits: list[Edit]) -> bool:
        """Snapshots carry the run past the faults that are left, so all of it can be compared."""
        return self._run(edits, snapshots=True).passed

    def _run(self, edits: list[Edit], snapshots: bool = False) -> Result:
        self._runs += 1
        if self._runs > MAX_RUNS:
            raise NoProof(f"{MAX_RUNS} runs were not enough to mend every fault.")
        seconds, patience = SECONDS + self._seconds, _PATIENCE + int(5 * self._seconds)
        plan = Plan(changes_of(edits), snapshots, self._reference, self._steps, seconds, patience)
        return self._runner(plan)


def _require_mechanical(finding: Finding) -> None:
    if finding.kind == "forbidden":
        raise NoProof(
            "PyTorch refuses this, so there is no reference run to prove an edit against. "
            + headline(finding)
        )
    if finding.cause not in MECHANICAL or finding.kind not in ("overwritten", "silent"):
        raise NoProof(
            "only you can say what the program should do here, so no edit can be proved right. "
            + headline(finding)
        )


def _identity(finding: Finding) -> object:
    """The aliases tell apart two slices that one call saves, as in `cell(h[0], h[1])`."""
    places = finding.saved_at, finding.written_at, *(alias.place for alias in finding.aliases)
    return finding.node, finding.slot, *map(_route, places)


def _shares_a_place(first: Finding, second: Finding) -> bool:
    pairs = (first.saved_at, second.saved_at), (first.written_at, second.written_at)
    return any(_route(one) == _route(other) for one, other in pairs)


def _route(place: Place | None) -> object:
    return place and (place.module, *((line.file, line.span) for line in (place, *place.callers)))


def _proved(reference: list[Moment]) -> str:
    passes = sum(moment.seen is Seen.GRADIENTS for moment in reference)
    extent = f"{passes} backward pass{'es' * (passes > 1)}"
    extent = (
        f"up to the end of its first {extent}"
        if reference[-1].seen is Seen.CUT
        else f"to its end ({extent})"
    )
    return (
        f"Proved: with this patch the program runs clean {extent}. Its values, gradients and "
        "buffers equal those of a reference run in which every save is a snapshot."
    )
