"""Turn a save and the write that spoiled it into a finding, and keep the list of them."""

from collections.abc import Callable, Sequence
from itertools import islice

from torch import Tensor

from fusedlab.faults import advice
from fusedlab.faults.causes import cause_of_write
from fusedlab.faults.choices import carriers_of, choices_for
from fusedlab.faults.data import Cause, Event, Finding, Kind, Step
from fusedlab.faults.record.crossings import Crossings
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.nodes import NodeRecord
from fusedlab.faults.record.saves import Keeper, Save, Write
from fusedlab.faults.record.snapshot import Camera
from fusedlab.faults.refusals import REFUSALS, blames_earlier_write
from fusedlab.faults.stale import survey
from fusedlab.observe.places import Place

MAX_FINDINGS = 100
_PICTURES = 5  # each takes a walk over the whole graph
_NEED_A_CHOICE = (
    Cause.CARRIED_STATE,
    Cause.OPTIMIZER_STEP,
    Cause.SECOND_BACKWARD,
    Cause.STALE_GRAPH,
)
_NEIGHBOURS = 4  # events kept on each side of a finding's save and of its write


class Findings:
    """A fault that comes back in each iteration is one finding, with a count."""

    def __init__(self, ledger: Ledger, crossings: Crossings) -> None:
        self.on_new: Callable[[Finding], None] = lambda finding: None
        self._ledger, self._crossings = ledger, crossings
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
            self._offer_choices(finding)
            finding.fix = finding.fix or advice.fix_for(finding)
            if error is not None or len(self._found) < _PICTURES:
                roots = [root for each in self._ledger.passes for root in each.roots]
                finding.graph = Camera(self._crossings.nodes).around(roots, finding.save_event)
            finding.events = self._around(anchors)
            finding.step = self._ledger.steps + 1
            self._found[key] = finding
            self.on_new(finding)
        if error is not None:
            self._raised = (id(error), str(error), self._found[key])

    def spoiled(
        self,
        kind: Kind,
        save: Save,
        write: Write,
        cause: Cause | None = None,
        node: str | None = None,
    ) -> tuple[Finding, list[Event]]:
        """A finding, and its events on the timeline. `cause` holds unless the write is a step."""
        saved, written, node = save.event, write.event, save.node or node
        is_logged = save.kept_by is not Keeper.UNKNOWN
        shared = set(save.aliases) & set(write.aliases)
        saved_again = self._ledger.last_run.get(saved.place, -1) > written.number
        finding = Finding(
            kind,
            cause=Cause.WRITE,
            tensor=_described(save.account.label or saved.tensor, save.dtype, save.shape),
            why=advice.why_needed(node, save.slot, cause),
            node=node,
            slot=save.slot,
            saved_at=saved.place,
            saved_by=saved.op,
            saved_version=saved.version,
            written_at=written.place,
            written_by=written.op,
            written_between=write.between,
            version=save.version(),
            noticed_at=self._ledger.backward_place,
            aliases=tuple(each for each in save.aliases + write.aliases if each not in shared),
            earlier_iteration=self._repeats_since(saved.number),
            save_event=saved.number if is_logged else None,
            write_event=written.number,
        )
        is_step = bool(written.place and written.place.in_optimizer) or (
            save.account.is_parameter and write.backwards > save.backwards
        )
        if written is saved:
            finding.cause = Cause.SAME_CALL
        elif not is_step:
            finding.cause = cause or cause_of_write(finding, write.aliases)
            if save.account.is_parameter:
                finding.fix = advice.fix_for_weight(finding)
        elif finding.earlier_iteration:
            finding.cause = Cause.CARRIED_STATE if saved_again else Cause.STALE_GRAPH
        else:
            finding.cause = Cause.OPTIMIZER_STEP
        return finding, [saved] * is_logged + [written, *self._backward()]

    def add_spoiled(
        self, save: Save, write: Write, cause: Cause | None = None, node: str | None = None
    ) -> None:
        finding, anchors = self.spoiled(Kind.SILENT, save, write, cause, node)
        self.add(finding, *anchors)

    def add_other_rerun(self, node: str | None, place: Place | None) -> None:
        """A checkpoint computed something else the second time, and no write explains it."""
        cause, until = Cause.CHECKPOINT_DIFFERS, self._ledger.backward_place
        finding = Finding(Kind.SILENT, cause, "what the checkpoint computes again", node=node)
        finding.saved_at, finding.written_between, finding.noticed_at = place, (place, until), until
        finding.why = advice.why_needed(node, None, cause)
        self.add(finding, *self._backward())

    def add_shared_gradient(self, gradient: Save, write: Write) -> None:
        tensor = _described("the incoming gradient", gradient.dtype, gradient.shape)
        finding = Finding(Kind.SILENT, Cause.SHARED_GRADIENT, tensor, written_between=write.between)
        finding.why = advice.why_needed(None, None, finding.cause)
        finding.noticed_at = self._ledger.backward_place
        self.add(_written(finding, write.event), write.event, *self._backward())

    def add_freed(self, record: NodeRecord | None, error: BaseException) -> None:
        """With no record, the node was freed before the recording."""
        (backward,), freeing = self._backward(), record.ran_in if record else None
        is_nested = freeing is not None and freeing.number > backward.number
        cause = Cause.SHARED_BY_CHECKPOINTS if is_nested else Cause.SECOND_BACKWARD
        finding = Finding(Kind.FREED, cause, "all that the node saved", noticed_at=backward.place)
        finding.why = advice.why_needed(None, None, cause)
        events = [save.event for save in record.saves[:1]] if record else []
        if record and record.origin:
            finding.saved_by, finding.saved_at, clock, _ = record.origin
            finding.earlier_iteration = self._repeats_since(clock - 1)
        finding.node = record.name if record else None
        finding.save_event = events[0].number if events else None
        events += [freeing] if freeing else []
        self.add(_written(finding, freeing), *events, backward, error=error)

    def add_missing_mark_dirty(self, function: str, write: Write, used_at: Place | None) -> None:
        event = write.event
        finding = Finding(
            Kind.SILENT,
            Cause.MISSING_MARK_DIRTY,
            event.tensor or "its input",
            why=f"{function} overwrote its input and did not say so. The input keeps its old "
            "history, so gradients that reach it skip the Function's backward.",
            noticed_at=used_at,
        )
        self.add(_written(finding, event), event)

    def add_refusal(self, cause: Cause, error: BaseException, tensor: Tensor, event: Event) -> None:
        account, place = self._ledger.accounts.of(tensor), event.place
        written: Event | None = event
        if blames_earlier_write(str(error)):
            events = (write.event for write in reversed(account.writes))
            written = next((each for each in events if each.kind is Step.WRITE), None)
        chain = account.chain(tensor)
        finding = Finding(
            Kind.FORBIDDEN,
            cause,
            _described(event.tensor, str(tensor.dtype).removeprefix("torch."), tensor.shape),
            REFUSALS[cause].why,
            REFUSALS[cause].fix,
            written_at=written.place if written else None,
            written_by=written.op if written else None,
            written_between=None if written else (chain[-1].place if chain else None, place),
            noticed_at=place,
            aliases=chain,
            made_at=account.made_by[1]
            if account.made_by and REFUSALS[cause].blames_maker
            else None,
            write_event=(written or event).number,
        )
        self.add(finding, written or event, event, error=error)

    def _offer_choices(self, finding: Finding) -> None:
        if finding.cause not in _NEED_A_CHOICE or not (self._ledger.passes and finding.write_event):
            return
        if stale := survey(self._ledger, self._crossings, finding.write_event):
            finding.carriers, finding.choices = (
                carriers_of(stale),
                choices_for(stale, finding.kind),
            )
            finding.fix = " Or: ".join(f"{c.do} {c.trains}" for c in finding.choices)

    def _backward(self) -> list[Event]:
        return [each.event for each in self._ledger.passes[:1]]

    def _repeats_since(self, moment: int) -> bool:
        """Whether the line that runs this backward has run another since that moment."""
        return any((each.repeats_since or 0) > moment for each in self._ledger.passes[:1])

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


def _described(name: str | None, dtype: str, shape: Sequence[int]) -> str:
    return f"{name} ({dtype}, {list(shape)})"


def _written(finding: Finding, event: Event | None) -> Finding:
    if event:
        finding.written_at, finding.written_by = event.place, event.op
        finding.write_event = event.number
    return finding
