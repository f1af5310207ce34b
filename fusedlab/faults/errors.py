"""The errors that backward raises: find the save that each one speaks of, and what spoiled it."""

import re
from typing import NamedTuple

from torch import Tensor

from fusedlab.faults.data import Cause, Finding, Kind
from fusedlab.faults.findings import Findings
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.nodes import NodeRecord
from fusedlab.faults.record.saves import Keeper, Save, Write
from fusedlab.observe import internals
from fusedlab.observe.calls import Op

_VERSION_ERROR = re.compile(
    r"modified by an inplace operation: \[\S+ \[([\d, ]*)\]\].*?"
    r"is at version (\d+); expected version (\d+)",
    re.DOTALL,
)
_FREED_ERROR = "Trying to backward through the graph a second time"
_DETACHED_ERROR = "saved tensor that has been detached in-place"


class Mismatch(NamedTuple):
    """What a version error says."""

    shape: tuple[int, ...]
    version: int
    expected: int


def mismatch_in(error: BaseException) -> Mismatch | None:
    if match := _VERSION_ERROR.search(str(error)):
        return Mismatch(tuple(map(int, re.findall(r"\d+", match[1]))), int(match[2]), int(match[3]))
    return None


class Errors:
    """Reads the ledger after an error, and adds the finding that explains it."""

    def __init__(self, ledger: Ledger, findings: Findings) -> None:
        self._ledger, self._findings = ledger, findings

    def explain(self, error: BaseException, latest: list[NodeRecord]) -> None:
        """`latest` has the nodes that began to run last, the very last one first."""
        if mismatch := mismatch_in(error):
            self._overwritten(error, mismatch, latest)
        elif cached := internals.stale_checkpoint_entry(error):
            self._cache_overwritten(error, *cached)
        elif _FREED_ERROR in str(error) and self._ledger.passes:
            # The others in `latest` may have been freed by this very pass.
            record = latest[0] if latest and latest[0].is_freed else None
            self._findings.add_freed(record, error)
        elif _DETACHED_ERROR in str(error):
            self._detached(error, latest)

    def _detached(self, error: BaseException, latest: list[NodeRecord]) -> None:
        saves = (save for record in latest for save in (*record.saves, *record.guessed))
        # A weight that was detached has had no history to lose, so it comes last.
        detached = (save for save in saves if save.detached_by)
        save = min(detached, key=lambda save: save.account.is_parameter, default=None)
        if save and save.detached_by:
            cause = Cause.DETACHED_SAVE
            finding, anchors = self._findings.spoiled(Kind.FORBIDDEN, save, save.detached_by, cause)
            self._findings.add(finding, *anchors, error=error)

    def _overwritten(
        self, error: BaseException, mismatch: Mismatch, latest: list[NodeRecord]
    ) -> None:
        if save := self._save_that_failed(latest, *mismatch):
            write = self._write_that_bumped(save, mismatch.expected)
            finding, anchors = self._findings.spoiled(Kind.OVERWRITTEN, save, write)
        else:
            finding, anchors = self._unknown(mismatch), [p.event for p in self._ledger.passes]
        finding.saved_version, finding.version = mismatch.expected, mismatch.version
        self._findings.add(finding, *anchors, error=error)

    def _cache_overwritten(self, error: BaseException, tensor: Tensor, expected: int) -> None:
        """A selective checkpoint keeps an op's output from the moment that it is made."""
        account = self._ledger.accounts.of(tensor)
        op, place = account.made_by or ("an op", None)
        node = "selective checkpoint"
        save = self._ledger.save(tensor, op, place, node, "output", Keeper.UNKNOWN)
        write = account.write_from(expected) or self._unseen(save)
        finding, anchors = self._findings.spoiled(Kind.OVERWRITTEN, save, write)
        finding.saved_version = expected
        self._findings.add(finding, *anchors, error=error)

    def _save_that_failed(
        self, latest: list[NodeRecord], shape: tuple[int, ...], version: int, expected: int
    ) -> Save | None:
        for record in latest:
            # A node that is through with its saves may hold a later state of the same tensor.
            agrees = all if any(record.ran_in is p.event for p in self._ledger.passes) else any
            ranks = {
                save: (save.event.version == expected, save.shape == shape)
                for save in (*record.saves, *record.guessed)
                if save.kept_by is not Keeper.CTX and save.version() == version
            }
            if any(map(agrees, ranks.values())):
                return max(ranks, key=ranks.__getitem__)
        # No running node holds a checkpoint's input, nor what a hook with a check of its own does.
        others = [
            save
            for save in self._ledger.saves
            if (save.shape, save.event.version, save.version()) == (shape, expected, version)
            and save.kept_by in (Keeper.NODE, Keeper.HOOK)
        ]
        for node in ("checkpoint", *(record.name for record in latest[:1])):
            others = [save for save in others if save.node == node] or others
        culprits = {(s.event.place, s.bumped_by and s.bumped_by.event.place) for s in others}
        return others[0] if len(culprits) == 1 else None

    def _write_that_bumped(self, save: Save, expected: int) -> Write:
        if save.event.version == expected:
            return save.bumped_by or save.account.write_from(expected) or self._unseen(save)
        # It had moved already when we first saw the node.
        write = save.account.write_from(expected)
        if save.event.place and (write is None or write.event.place is save.event.place):
            return Write(save.event)
        return write or self._unseen(save)

    def _unseen(self, save: Save) -> Write:
        event = save.event._replace(op=Op.UNSEEN, place=None)
        return Write(event, between=(save.event.place, self._ledger.backward_place))

    def _unknown(self, mismatch: Mismatch) -> Finding:
        return Finding(
            Kind.OVERWRITTEN,
            Cause.UNSEEN_WRITE,
            f"a tensor of shape {list(mismatch.shape)}",
            why="The node that failed does not show what it saved.",
            written_between=(None, self._ledger.backward_place),
            noticed_at=self._ledger.backward_place,
        )
