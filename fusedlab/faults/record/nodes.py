"""What each node of the graph has saved, noted when the node first shows."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fusedlab.faults.data import Event, Step, Unchecked
from fusedlab.faults.record.fingerprint import checksum_of_array
from fusedlab.faults.record.hidden import Replays
from fusedlab.faults.record.ledger import Ledger
from fusedlab.faults.record.saves import Keeper, Save, Write
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Interceptor, Op
from fusedlab.observe.internals import Node
from fusedlab.observe.places import Place
from fusedlab.observe.saved_hooks import Packed


class StaleInput(NamedTuple):
    """A tensor that a Function overwrote with no `mark_dirty`, and where it was used afterwards."""

    function: str
    write: Write
    used_at: Place | None


class Origin(NamedTuple):
    """Where and when a node was made."""

    op: str
    place: Place | None
    clock: int
    backwards: int  # how many backward passes had begun


@dataclass(eq=False, slots=True, weakref_slot=True)
class NodeRecord:
    """Lives in the node's metadata, and so exactly as long as the node."""

    name: str
    origin: Origin | None  # None if we did not see it made
    hook: Any
    saves: list[Save] = field(default_factory=list)
    stale_inputs: Sequence[StaleInput] = ()
    used: Sequence[Save] = ()  # by a Function's forward: its backward may read them again
    guessed: Sequence[Save] = ()  # the operands of a node that does not show what it saved
    sketches: Sequence[Tensor] = ()  # of a reentrant checkpoint's outputs
    arrays: Sequence[tuple[np.ndarray, int]] = ()  # on a Function's ctx, with their checksums
    unchecked: Unchecked | None = None
    ran_in: Event | None = None  # the latest backward that ran it
    is_freed: bool = False


class Nodes:
    """Gives each node that saves something a record, and a hook that says when it runs."""

    def __init__(self, ledger: Ledger, interceptor: Interceptor, prehook: Callable[..., None]):
        self._ledger, self._interceptor, self._prehook = ledger, interceptor, prehook
        self._mark, self._record = object(), object()
        self._records: weakref.WeakSet[NodeRecord] = weakref.WeakSet()
        self._replays = Replays()
        self.dirty_ctx: Node | None = None

    def origin_of(self, node: Node) -> Origin | None:
        return node.metadata.get(self._mark)

    def record_of(self, node: Node | None) -> NodeRecord | None:
        return None if node is None else node.metadata.get(self._record)

    def saves_of(self, node: Node) -> list[Save]:
        """Those that the node keeps itself, and those that a hook packed for it."""
        packed = (data for _, data in graph.saved_by(node) if isinstance(data, Packed))
        tokens = [token.save for each in packed if (token := each.tokens.get(self._interceptor))]
        return [*(record.saves if (record := self.record_of(node)) else ()), *tokens]

    def ensure_record(self, node: Node) -> NodeRecord:
        if (record := self.record_of(node)) is None:
            hook = node.register_prehook(self._prehook)
            record = NodeRecord(graph.node_name(node), self.origin_of(node), hook)
            node.metadata[self._record] = record
            self._records.add(record)
        return record

    def discover(
        self, roots: list[Node], call: Call, place: Place | None, numbers: range
    ) -> list[Node]:
        """Note the new nodes behind the roots. The call made those with the given numbers."""
        ledger = self._ledger
        origin = Origin(call.name, place, ledger.clock, ledger.backwards)
        made: dict[int, Node] = {}
        for node in graph.unvisited(roots, self._mark):
            number = internals.node_number(node)
            if number in numbers and number not in made:  # each thread has its own numbers
                made[number] = node
                self._note_new(node, origin, call)
            elif graph.leaf_of(node) is not None:
                continue
            elif ledger.passes and ledger.passes[-1].makes_graph:
                by_engine = origin._replace(op=Op.BACKWARD, place=ledger.passes[-1].event.place)
                node.metadata[self._mark] = by_engine
                self._note(node, node, None)
            else:
                self._note(node, node, None)
                if self.record_of(node) or graph.hides_saves(node):
                    self.ensure_record(node).unchecked = Unchecked.OLDER_GRAPH
        return list(made.values())

    def forget(self) -> None:
        for record in list(self._records):
            record.hook.remove()
            record.saves.clear()
            _let_go(record)

    def finish(self, record: NodeRecord, backward: Event, frees: bool) -> None:
        """The node has run."""
        record.ran_in, record.is_freed = backward, frees
        if frees:
            self._ledger.release(record.saves)
            _let_go(record)

    def _note_new(self, node: Node, origin: Origin, call: Call) -> None:
        node.metadata[self._mark] = origin
        self._ledger.last_made[origin.place] = origin.backwards
        self._note(node, node, call)
        if not graph.hides_saves(node) or call.kind == "backward":
            return
        record = self.ensure_record(node)
        if call.kind == "function" and self.dirty_ctx is not None:
            self._note(node, self.dirty_ctx, call)
        elif call.kind != "op":
            record.unchecked = Unchecked.HIDDEN
        elif graph.wraps_a_node(node) and (saves := self._replays.saves_of(call)) is not None:
            for at, name, slot in saves:
                tensor = call.tensors[at]
                save = self._ledger.save(tensor, call.name, origin.place, name, slot, known=True)
                record.saves.append(save)
        else:
            record.guessed = [
                self._ledger.save(t, call.name, origin.place, record.name, kept_by=Keeper.UNKNOWN)
                for t in (*call.tensors, *call.notes.outputs)
            ]

    def _note(self, node: Node, saver: Node, call: Call | None) -> None:
        saved = graph.saved_by(saver)
        if not saved and not isinstance(saver, BackwardCFunction):
            return
        ledger, record, name = self._ledger, self.ensure_record(node), graph.node_name(saver)
        op, place = record.origin[:2] if record.origin else ("unseen call", None)
        record.arrays = [(array, checksum_of_array(array)) for array in graph.arrays_on(saver)]
        for slot, data in saved:
            if isinstance(data, Packed) and (token := data.tokens.get(self._interceptor)):
                may_change = _may_change(saver, slot, token.save.dtype)
                may_change |= call is not None and self._may_be_statistics(token.save, call)
                ledger.attribute(token.save, name, slot, not may_change)
            elif not isinstance(data, Tensor) or internals.was_packed(saver, slot):
                record.unchecked = Unchecked.OLDER_HOOKS
            elif call and self._is_out_of_reach(data, call):
                if data.dim():  # not for the 2 in `x * 2`
                    account, label = ledger.accounts.unused_number(), f"made by {op}"
                    ledger.log(Step.SAVE, op, place, account, label, 0, name)
            else:
                kept_by = Keeper.CTX if slot.startswith(graph.CTX) else Keeper.NODE
                known = bool(call and any(data is tensor for tensor in call.tensors))
                save = ledger.save(data, op, place, name, slot, kept_by, known)
                if _may_change(saver, slot, save.dtype):
                    ledger.attribute(save, name, slot, compares_values=False)
                record.saves.append(save)

    def _may_be_statistics(self, save: Save, call: Call) -> bool:
        """A compiled region saves BatchNorm's new running statistics too, under no name."""
        if not call.is_compiled or save.account in map(self._ledger.accounts.of, call.tensors):
            return False
        return any(
            t.dim() == 1 and t.shape == save.shape and not t.requires_grad for t in call.tensors
        )

    def _is_out_of_reach(self, saved: Tensor, call: Call) -> bool:
        """Whether the op made it for its own use, as dropout does its noise. Nobody writes it."""
        return (
            call.kind == "op"
            and internals.version(saved) == 0
            and not self._ledger.accounts.has(saved)
            and not internals.in_forward_mode()
            and internals.has_values(saved)
            and saved.untyped_storage().resizable()  # an index may be a NumPy array
        )


def _let_go(record: NodeRecord) -> None:
    record.stale_inputs = record.used = record.guessed = record.sketches = record.arrays = ()


def _may_change(node: Node, slot: str, dtype: str) -> bool:
    """In training, BatchNorm never reads its statistics, and RReLU fills its noise late.

    Nor do kernels fill all of the workspace that they return for their own backward.
    """
    if slot.startswith(("running_", "noise")):
        return internals.ran_in_training(node)
    return slot.startswith(("result", "philox", "rng_state")) and dtype in ("uint8", "uint64")
