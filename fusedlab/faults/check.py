"""Check each saved tensor when its node runs, and keep the findings.

1. An overwritten tensor is harmless if backward never reads it, so nothing is checked earlier.
2. If its version has moved, PyTorch raises. The error is then traced to the save and the write.
3. If only its values have changed, PyTorch raises nothing, and the finding is "silent".
4. `causes.py` names the cause. A fault that comes back in a loop is one finding, with a count.
"""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

from fusedlab.faults import causes
from fusedlab.faults.causes import Cause, Evidence
from fusedlab.faults.data import BlindSpot, Event, Finding, FindingKind
from fusedlab.faults.graph_reader import GraphReader
from fusedlab.faults.saves import VersionMismatch, mismatch_in
from fusedlab.faults.trace import KeptBy, NodeRecord, SaveRecord, Trace, Write
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Interceptor, Op

MAX_FINDINGS = 100
_WITH_A_GRAPH = 5  # so many findings get a picture; each takes a walk over the whole graph
_NEIGHBOURS = 4  # events that are kept on each side of a finding's save and of its write

# Some saves serve only one input's gradient, given here by its position, or none at all.
_SERVES: dict[str, dict[str, int | None]] = {
    "MulBackward0": {"self": 1, "other": 0},
    "MmBackward0": {"self": 1, "mat2": 0},
    "BmmBackward0": {"self": 1, "mat2": 0},
    "MvBackward0": {"self": 1, "vec": 0},
    "DivBackward0": {"self": 1},
    "AddmmBackward0": {"mat1": 2, "mat2": 1},
    "ConvolutionBackward0": {"input": 1, "weight": 0},
    "NativeBatchNormBackward0": {"weight": 0},
    "NativeGroupNormBackward0": {"weight": 0},
    "NativeLayerNormBackward0": {"weight": 0, "bias": None},
}


class Checker:
    def __init__(self, trace: Trace, interceptor: Interceptor) -> None:
        self.trace, self.interceptor = trace, interceptor
        self.on_finding: list[Callable[[Finding], None]] = []
        # The last few nodes that began to run, newest first. Several devices may run nodes at once.
        self.latest: deque[NodeRecord] = deque(maxlen=4)
        self._findings: dict[tuple[object, ...], Finding] = {}
        self._raised: tuple[int, str, Finding] | None = None  # by id, as errors hold tensors

    def check(self, record: NodeRecord) -> None:
        """Check the saved tensors of a node that is about to run (rule 1)."""
        trace, cannot_see = self.trace, self.interceptor.cannot_see
        self.latest.appendleft(record)
        if record.blind_spot:
            cannot_see(record.blind_spot)
        if [save for save in record.operands if trace.change_in(save) or not save.is_readable]:
            cannot_see(BlindSpot.HIDDEN)
        for save in record.saves:
            if not save.is_readable:
                cannot_see(BlindSpot.UNREADABLE)
            if save.will_raise():
                trace.update(save)
            elif (write := trace.change_in(save)) and save.kept_by is not KeptBy.CTX:
                self.report_if_used(save, write)

    # Version errors (rule 2)

    def explain_version_error(self, error: BaseException) -> None:
        if (mismatch := mismatch_in(error)) is None:
            return
        for each in self.trace.saves:
            if each.shape == mismatch.shape and each.will_raise():
                self.trace.update(each)  # no node runs for a checkpoint's input
        if save := self._save_that_failed(mismatch):
            write = self.write_from(save, mismatch.expected)
            self.report(FindingKind.OVERWRITTEN, save, write, error=error, versions=mismatch[1:])
            return
        finding = Finding(
            FindingKind.OVERWRITTEN,
            Cause.UNSEEN_WRITE,
            f"a tensor of shape {list(mismatch.shape)}",
            why="The node that failed does not show what it saved.",
            saved_version=mismatch.expected,
            version=mismatch.version,
            written_between=(None, self.trace.backward_place),
        )
        self.add(finding, error=error)

    def write_from(self, save: SaveRecord, version: int) -> Write:
        """The write that moved the saved tensor's counter on from this version."""
        write = save.storage.write_from(version)
        if save.event.version == version:
            write = save.overwritten_by or write
        elif save.event.place and (write is None or write.event.place is save.event.place):
            return Write(save.event)  # it had moved already when the node was first seen
        unseen = save.event._replace(op=Op.UNSEEN, place=None)
        return write or Write(unseen, between=(save.event.place, self.trace.backward_place))

    def _save_that_failed(self, mismatch: VersionMismatch) -> SaveRecord | None:
        shape, version, expected = mismatch
        for record in self.latest:
            # A node that has finished may hold a later state of the same tensor.
            has_finished = any(record.ran_in is each.event for each in self.trace.passes)
            matches = {
                save: (save.event.version == expected, save.shape == shape)
                for save in (*record.saves, *record.operands)
                if save.kept_by is not KeptBy.CTX and save.version() == version
            }
            if any(map(all if has_finished else any, matches.values())):
                return max(matches, key=matches.__getitem__)
        # No node holds a checkpoint's input, nor what a hook with a check of its own has packed.
        others = [
            save
            for save in self.trace.saves
            if (save.shape, save.event.version, save.version()) == (shape, expected, version)
            and save.kept_by in (KeptBy.NODE, KeptBy.HOOK)
        ]
        for node in ("checkpoint", *(record.name for record in islice(self.latest, 1))):
            others = [save for save in others if save.node == node] or others
        lines = {(s.event.place, s.overwritten_by and s.overwritten_by.event.place) for s in others}
        return others[0] if len(lines) == 1 else None

    # Silent faults (rule 3)

    def report_if_used(self, save: SaveRecord, write: Write) -> None:
        """Report a silent fault, unless the running node skips the gradient that needs the save."""
        if (node := internals.running_node()) is None:
            return
        name = graph.node_name(node)
        serves = _SERVES.get(name, {}) if save.node == name else {}
        if save.slot not in serves:
            save.node = save.node or name
            self.report(FindingKind.SILENT, save, write)
        elif (position := serves[save.slot]) is not None:

            def node_has_run(gradients: tuple[Any, ...]) -> None:
                if gradients[position] is not None:
                    self.interceptor.tell(self.report, FindingKind.SILENT, save, write)

            graph.after_next_run(node, node_has_run)

    # Findings (rule 4)

    def report(
        self,
        kind: FindingKind,
        save: SaveRecord,
        write: Write,
        suspected: Cause | None = None,
        error: BaseException | None = None,
        versions: Sequence[int | None] = (),
    ) -> None:
        """Make a finding from a save and a write, name its cause, and keep it.

        `versions` has the present version and the expected one, if PyTorch's error named them.
        """
        saved, written = save.event, write.event
        is_logged = save.kept_by is not KeptBy.UNKNOWN
        shared = set(save.aliases) & set(write.aliases)
        version, saved_version = versions or (save.version(), saved.version)
        finding = Finding(
            kind,
            Cause.WRITE,
            described(save.storage.label or saved.tensor, save.dtype, save.shape),
            node=save.node,
            slot=save.slot,
            saved_at=saved.place,
            saved_by=saved.op,
            saved_version=saved_version,
            written_between=write.between,
            version=version,
            aliases=tuple(each for each in save.aliases + write.aliases if each not in shared),
            earlier_iteration=self.is_in_later_iteration(saved.number),
            save_event=saved.number if is_logged else None,
        )
        finding.blame(written)
        is_weight = save.storage.is_parameter
        evidence = Evidence(
            finding,
            write.aliases,
            is_same_call=saved.place is written.place is not None
            and written.number <= saved.number,
            is_weight=is_weight,
            is_step=bool(written.place and written.place.in_optimizer)
            or (is_weight and write.backward_count > save.backward_count),
            is_saved_again=self.trace.last_run.get(saved.place, -1) > written.number,
            is_in_backward=write.in_backward,
        )
        causes.diagnose(evidence, suspected)
        self.add(finding, *[saved] * is_logged, written, error=error)

    def add(self, finding: Finding, *events: Event, error: BaseException | None = None) -> None:
        """Keep a finding, with the timeline around `events`. `error` is what it explains."""
        places = (finding.saved_at, finding.written_at)
        lines = (place and (place.innermost.file, place.innermost.line) for place in places)
        key = (finding.kind, finding.cause, finding.node, *lines)
        if key in self._findings:
            self._findings[key].count += 1
        elif error is not None or len(self._findings) < MAX_FINDINGS:
            trace = self.trace
            causes.add_advice(finding)
            if error is not None or len(self._findings) < _WITH_A_GRAPH:
                roots = [root for each in trace.passes for root in each.roots]
                with closing(GraphReader(trace)) as reader:
                    finding.graph = reader.read_around(roots, finding.save_event)
            finding.noticed_at = finding.noticed_at or trace.backward_place
            finding.events = self._around([*events, *(each.event for each in trace.passes[:1])])
            finding.step = trace.step_count + 1
            self._findings[key] = finding
            for callback in self.on_finding:
                callback(finding)
        if error is not None:
            self._raised = (id(error), str(error), self._findings[key])

    def findings(self, error: BaseException | None) -> list[Finding]:
        """All the findings, with the one that explains the error first."""
        first = None
        while error is not None and first is None:
            first, error = self.finding_for(error), error.__cause__ or error.__context__
        return sorted(self._findings.values(), key=lambda finding: finding is not first)

    def finding_for(self, error: BaseException) -> Finding | None:
        if self._raised and self._raised[:2] == (id(error), str(error)):
            return self._raised[2]
        return None

    def is_in_later_iteration(self, event: int) -> bool:
        """Whether the line that runs this backward has run another since that event."""
        return any((each.previous or 0) > event for each in self.trace.passes[:1])

    def _around(self, events: list[Event]) -> tuple[Event, ...]:
        kept = self.trace.events
        first = self.trace.clock - len(kept)
        near = {event.number: event for event in events}
        for event in events:
            start, stop = (
                max(event.number + n - first, 0) for n in (-_NEIGHBOURS, _NEIGHBOURS + 1)
            )
            near.update((each.number, each) for each in islice(kept, start, stop))
        return tuple(near[number] for number in sorted(near))


def described(name: str | None, dtype: object, shape: Sequence[int]) -> str:
    return f"{name} ({str(dtype).removeprefix('torch.')}, {list(shape)})"
