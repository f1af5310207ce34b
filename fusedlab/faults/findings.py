"""Turn a save and the write that spoiled it into a finding, and keep the list of them."""

from collections.abc import Callable
from itertools import islice

from torch import Tensor

from fusedlab.faults import advice
from fusedlab.faults.causes import cause_of_write
from fusedlab.faults.data import Cause, Event, Finding, Kind, Step
from fusedlab.faults.graph import Graph
from fusedlab.faults.record.accounts import Save, Write
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.refusals import REFUSALS, blames_earlier_write
from fusedlab.observe.places import Place

MAX_FINDINGS = 100
_PICTURES = 5  # each takes a walk over the whole graph
_NEIGHBOURS = 4  # events kept on each side of a finding's save and of its write


class Findings:
    """A fault that comes back in each iteration is one finding, with a count."""

    def __init__(self, ledger: Ledger, picture: Callable[[Finding], Graph | None]) -> None:
        self.on_new: Callable[[Finding], None] = lambda finding: None
        self._ledger, self._picture = ledger, picture
        self._found: dict[tuple[object, ...], Finding] = {}
        self._raised: tuple[int, str, Finding] | None = None  # not the error: it holds tensors

    def in_order(self, error: BaseException | None) -> list[Finding]:
        """The finding that ended the run comes first."""
        first = None
        while error is not None and first is None:
            first, error = self.of_error(error), error.__cause__ or error.__context__
        return sorted(self._found.values(), key=lambda finding: finding is not first)

    def of_error(self, error: BaseException) -> Finding | None:
        if self._raised and self._raised[:2] == (id(error), str(error)):
            return self._raised[2]
        return None

    def add(self, finding: Finding, *anchors: Event, error: BaseException | None = None) -> None:
        places = (finding.saved_at, finding.written_at)
        lines = (place and (place.innermost.file, place.innermost.line) for place in places)
        key = (finding.kind, finding.cause, finding.node, *lines)
        if key in self._found:
            self._found[key].count += 1
        elif error is not None or len(self._found) < MAX_FINDINGS:
            finding.fix = finding.fix or advice.fix_for(finding)
            if error is not None or len(self._found) < _PICTURES:
                finding.graph = self._picture(finding)
            finding.events = self._around(anchors)
            finding.step = self._ledger.steps + 1
            self._found[key] = finding
            self.on_new(finding)
        if error is not None:
            self._raised = (id(error), str(error), self._found[key])

    def spoiled(self, kind: Kind, save: Save, write: Write, node: str | None) -> Finding:
        backward, _, repeats_since = next(iter(self._ledger.passes), (None, None, None))
        saved, written = save.event, write.event
        shared = set(save.aliases) & set(write.aliases)
        saved_again = self._ledger.last_run.get(saved.place, -1) > written.number
        finding = Finding(
            kind,
            cause=Cause.WRITE,
            tensor=f"{save.account.label or saved.tensor} ({save.dtype}, {list(save.shape)})",
            why=advice.why_needed(node, save.slot),
            node=node,
            slot=save.slot,
            saved_at=saved.place,
            saved_by=saved.op,
            saved_version=saved.version,
            written_at=written.place,
            written_by=written.op,
            written_between=write.between,
            version=save.version(),
            noticed_at=backward.place if backward else None,
            aliases=tuple(each for each in save.aliases + write.aliases if each not in shared),
            earlier_iteration=repeats_since is not None and repeats_since > saved.number,
            save_event=saved.number,
            write_event=written.number,
        )
        is_step = bool(written.place and written.place.in_optimizer) or (
            save.account.is_parameter and write.backwards > save.backwards
        )
        if written is saved:
            finding.cause = Cause.SAME_CALL
        elif not is_step:
            finding.cause = cause_of_write(finding)
        elif finding.earlier_iteration:
            finding.cause = Cause.CARRIED_STATE if saved_again else Cause.STALE_GRAPH
        else:
            finding.cause = Cause.OPTIMIZER_STEP
        return finding

    def add_missing_mark_dirty(self, function: str, write: Write, used_at: Place | None) -> None:
        event = write.event
        finding = Finding(
            "silent",
            Cause.MISSING_MARK_DIRTY,
            event.tensor or "its input",
            why=f"{function} overwrote its input and did not say so. The input keeps its old "
            "history, so gradients that reach it skip the Function's backward.",
            written_at=event.place,
            written_by=event.op,
            noticed_at=used_at,
            write_event=event.number,
        )
        self.add(finding, event)

    def add_refusal(self, cause: Cause, error: BaseException, tensor: Tensor, event: Event) -> None:
        account, place = self._ledger.accounts.of(tensor), event.place
        written: Event | None = event
        if blames_earlier_write(str(error)):
            events = (write.event for write in reversed(account.writes))
            written = next((each for each in events if each.kind is Step.WRITE), None)
        chain = account.chain(tensor)
        finding = Finding(
            "forbidden",
            cause,
            f"{event.tensor} ({str(tensor.dtype).removeprefix('torch.')}, {list(tensor.shape)})",
            REFUSALS[cause].why,
            REFUSALS[cause].fix,
            written_at=written.place if written else None,
            written_by=written.op if written else None,
            written_between=None if written else (chain[-1].place if chain else None, place),
            noticed_at=place,
            aliases=chain,
            write_event=(written or event).number,
        )
        self.add(finding, written or event, event, error=error)

    def _around(self, anchors: tuple[Event, ...]) -> tuple[Event, ...]:
        events = self._ledger.events
        first = self._ledger.clock - len(events)
        near = {anchor.number: anchor for anchor in anchors}
        for anchor in anchors:
            start, stop = (
                max(anchor.number + n - first, 0) for n in (-_NEIGHBOURS, _NEIGHBOURS + 1)
            )
            near.update((event.number, event) for event in islice(events, start, stop))
        return tuple(near[number] for number in sorted(near))
