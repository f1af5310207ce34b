"""What each node of the graph has saved, noted when the node first shows."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from fusedlab.faults.data import Step
from fusedlab.faults.record.accounts import Save, Write
from fusedlab.faults.record.hidden import Replays
from fusedlab.faults.record.ledger import Ledger
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call
from fusedlab.observe.interceptor import Interceptor
from fusedlab.observe.internals import Node
from fusedlab.observe.places import Place
from fusedlab.observe.wrappers import Packed


class StaleInput(NamedTuple):
    """A tensor that a Function overwrote with no `mark_dirty`, and where it was used afterwards."""

    function: str
    write: Write
    used_at: Place | None


@dataclass(eq=False, slots=True, weakref_slot=True)
class NodeRecord:
    """Lives in the node's metadata, and so exactly as long as the node."""

    name: str
    place: Place | None
    hook: Any
    saves: list[Save] = field(default_factory=list)
    stale_inputs: list[StaleInput] = field(default_factory=list)


class Nodes:
    """Gives each node that saves something a record, and a hook that says when it runs."""

    def __init__(self, ledger: Ledger, interceptor: Interceptor, prehook: Callable[..., None]):
        self._ledger, self._interceptor, self._prehook = ledger, interceptor, prehook
        self._mark = object()
        self._records: weakref.WeakSet[NodeRecord] = weakref.WeakSet()
        self._replays = Replays()
        self.dirty_ctx: Node | None = None

    def record_of(self, node: Node) -> NodeRecord | None:
        return node.metadata.get(self._mark)

    def saves_of(self, node: Node) -> list[Save]:
        """Those that the node keeps itself, and those that a hook packed for it."""
        packed = (data for _, data in graph.saved_by(node) if isinstance(data, Packed))
        tokens = [save for each in packed if (save := each.tokens.get(self._interceptor))]
        return [*(record.saves if (record := self.record_of(node)) else ()), *tokens]

    def ensure_record(self, node: Node, place: Place | None) -> NodeRecord:
        if (record := self.record_of(node)) is None:
            record = NodeRecord(graph.node_name(node), place, node.register_prehook(self._prehook))
            node.metadata[self._mark] = record
            self._records.add(record)
        return record

    def discover(
        self, roots: list[Node], call: Call, place: Place | None, numbers: range
    ) -> list[Node]:
        """Note the new nodes behind the roots. The call made those with the given numbers."""
        made = []
        for node in graph.unvisited(roots, self._mark):
            # The engine's device threads number the nodes of a create_graph pass themselves.
            is_ours = internals.node_number(node) in numbers or (
                call.kind == "backward" and numbers
            )
            if is_ours:
                made.append(node)
                self._note(node, node, call, place)
                if node.name().endswith("CopySlices"):
                    self._note_hidden(node, call, place)
            else:
                self._note(node, node, None, None)
        return made

    def forget(self) -> None:
        for record in list(self._records):
            record.hook.remove()
            record.saves.clear()
            record.stale_inputs.clear()

    def finish(self, record: NodeRecord) -> None:
        """The node has run in a pass that does not keep the graph."""
        self._ledger.release(record.saves)
        record.stale_inputs.clear()

    def _note(self, node: Node, saver: Node, call: Call | None, place: Place | None) -> None:
        op = call.name if call else "unseen call"
        name = graph.node_name(saver)
        for slot, data in graph.saved_by(saver):
            # In training, BatchNorm never reads its statistics, and RReLU fills its noise late.
            may_change = slot.startswith(("running_", "noise")) and internals.ran_in_training(saver)
            if isinstance(data, Packed):
                if save := data.tokens.get(self._interceptor):
                    self._ledger.attribute(save, name, slot, not may_change)
            elif not isinstance(data, Tensor):
                self._interceptor.cannot_see(
                    "tensors under saved-tensor hooks that were set earlier"
                )
            elif call and self._is_out_of_reach(data, call):
                if data.dim():  # not for the 2 in `x * 2`
                    account, label = self._ledger.accounts.unused_number(), f"made by {op}"
                    self._ledger.log(Step.SAVE, op, place, account, label, 0, name)
            else:
                kept_by: Any = "ctx" if slot.startswith(graph.CTX) else "node"
                known = bool(call and any(data is tensor for tensor in call.tensors))
                save = self._ledger.save(
                    data, op, place, name, slot, kept_by, known, not may_change
                )
                self.ensure_record(node, place).saves.append(save)

    def _note_hidden(self, node: Node, call: Call, place: Place | None) -> None:
        record = self.ensure_record(node, place)
        if call.kind == "function" and self.dirty_ctx is not None:
            self._note(node, self.dirty_ctx, call, place)
        elif call.kind == "op":
            for at, name, slot in self._replays.saves_of(call):
                save = self._ledger.save(call.tensors[at], call.name, place, name, slot, known=True)
                record.saves.append(save)

    def _is_out_of_reach(self, saved: Tensor, call: Call) -> bool:
        """Whether the op made it for its own use, as dropout does its noise. Nobody writes it."""
        return (
            call.kind == "op"
            and internals.version(saved) == 0
            and not self._ledger.accounts.has(saved)
            and not internals.in_forward_mode()
        )
