"""The observer behind `explain` and `watch`. It notes in the trace what each call writes and saves.

1. A call has written to each argument whose version has moved.
2. An output in the same storage as an argument is an alias.
3. Each new node behind the outputs is asked what it saved. If anything, it gets a prehook.
4. When the node runs, the prehook calls the checker. So does an error from PyTorch.
5. Whatever is rarer is left to the `detectors`, which are told of the same events.
"""

import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fusedlab.faults.check import Checker
from fusedlab.faults.data import BlindSpot, EventKind
from fusedlab.faults.detectors.base import CallEffects, DetectorHost
from fusedlab.faults.detectors.function_reads import FunctionReads
from fusedlab.faults.detectors.gradients import GradientAccumulation, SharedGradients
from fusedlab.faults.detectors.hooks import HooksAndCheckpoints
from fusedlab.faults.detectors.numpy_writes import NumpyWrites
from fusedlab.faults.detectors.refusals import Refusals
from fusedlab.faults.detectors.uncounted_writes import UncountedWrites
from fusedlab.faults.detectors.undeclared_writes import UndeclaredWrites
from fusedlab.faults.graph import values_of
from fusedlab.faults.saves import NodeSave, by_copy_slices, saves_in, saves_through_view
from fusedlab.faults.stale_graph import StaleGraphs
from fusedlab.faults.trace import BackwardPass, KeptBy, NodeOrigin, NodeRecord, PrivateSave, Trace
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Interceptor, Op, tensors_in
from fusedlab.observe.internals import Node, never_compiled
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.patches import observing
from fusedlab.observe.places import Locator
from fusedlab.observe.steps import after_each_step
from fusedlab.observe.storages import EXPORTS, is_shared_with_outside

DETECTORS = (
    UncountedWrites,
    UndeclaredWrites,
    FunctionReads,
    HooksAndCheckpoints,
    GradientAccumulation,
    SharedGradients,
    Refusals,
    StaleGraphs,
    NumpyWrites,
)
_GRADS = frozenset({Op.GRAD, Op.SET_GRAD})


class Recorder(DetectorHost):
    """One recording. Read `checker`, `trace` and `interceptor.blind_spots` afterwards."""

    needs_plain_saves = True

    def __init__(self, root: FrameType) -> None:
        self.interceptor, self.trace = Interceptor(self), Trace()
        self._locator = Locator(root)
        self.checker = Checker(self.trace, self.interceptor)
        self.detectors = [each(self.checker, self._locator, self.record_for) for each in DETECTORS]
        self._prehooks: weakref.WeakKeyDictionary[NodeRecord, Any] = weakref.WeakKeyDictionary()
        self._running: tuple[NodeRecord, BackwardPass] | None = None
        self._dirty_ctx: Node | None = None

    @interrupt_safe
    def recording(self) -> Iterator[None]:
        if not self.interceptor.tell(internals.shows_saved_tensors):
            self.interceptor.cannot_see("what nodes save, because this PyTorch does not show it")
        try:
            with observing(self.interceptor), after_each_step(self._count_step):
                try:
                    yield
                except RuntimeError as error:  # `ctx.saved_tensors` can raise outside any call
                    self.interceptor.tell(self._explain, error)
                    raise
        finally:
            for detector in self.detectors:
                detector.stop()
            for record, prehook in list(self._prehooks.items()):
                prehook.remove()
                record.free()
                record.saves.clear()
            self.trace.forget_storages()

    # Forward

    def before(self, call: Call) -> None:
        versions = list(map(internals.version, call.tensors))
        hidden_saves = saves_through_view(call)
        call.notes = CallEffects(versions, hidden_saves, internals.next_node_number())
        if call.kind == "backward":
            self._begin_backward(call)
        for detector in self.detectors:
            detector.before(call)

    def after(self, call: Call, result: Any) -> None:
        if call.name in _GRADS and self._is_a_known_gradient(call, result):
            return  # nothing to note, and such uses of `.grad` are half of an optimizer's calls
        effects: CallEffects = call.notes
        effects.place = self._locator.here(ours=3)  # skips this method, `tell` and `run`
        effects.outputs = tensors_in(result)
        if call.kind == "backward":
            self._end_backward(call)
            return
        self._note_writes(call, effects)
        self._note_aliases(call, effects)
        for detector in self.detectors:
            detector.note_writes(call, effects)
        if torch.is_grad_enabled():
            effects.nodes = self._note_new_nodes(call, effects)
        for detector in self.detectors:
            detector.after(call, result)

    def failed(self, call: Call, error: BaseException) -> None:
        call.notes.place = self._locator.here()
        if call.kind == "backward":
            self._end_backward(call, error)
        else:
            self._note_writes(call, call.notes)
        for detector in self.detectors:
            detector.failed(call, error)

    def marked_dirty(self, ctx: Node) -> None:
        self._dirty_ctx = ctx

    def _is_a_known_gradient(self, call: Call, result: Tensor | None) -> bool:
        if result is None:
            return len(call.tensors) == 1
        return self.trace.storage_of(result).is_gradient

    def _note_writes(self, call: Call, effects: CallEffects) -> None:
        """Note a write to each argument whose version the call has moved (rule 1)."""
        if call.name == Op.RESET:  # it sets a counter back, and writes nothing
            return
        noted = set()
        for tensor, before in zip(call.tensors, effects.versions, strict=True):
            if (after := internals.version(tensor)) != before:
                effects.written.append(tensor)
                # An operand that is a view of the target shows the same step of the same counter.
                if (step := (self.trace.storage_of(tensor), before, after)) not in noted:
                    noted.add(step)
                    self.trace.write(tensor, call.name, effects.place, before)

    def _note_aliases(self, call: Call, effects: CallEffects) -> None:
        """Note each output as an alias of an argument (rule 2), or else as made by this call."""
        storage_of, place = self.trace.storage_of, effects.place
        if call.name in EXPORTS:
            storage = storage_of(call.tensors[0])
            storage.add_alias(call.tensors[0], storage, call.name, place)
            self.trace.export(storage)
        outputs = effects.unwritten_outputs()
        sources = {storage_of(each): each for each in reversed(call.tensors)} if outputs else {}
        for output in outputs:
            if (storage := storage_of(output)) in sources:
                storage.add_alias(sources[storage], output, call.name, place)
            else:
                storage.made_by = storage.made_by or (call.name, place)
                storage.aliases.pop(id(output), None)

    def _note_new_nodes(self, call: Call, effects: CallEffects) -> list[Node]:
        """Note what each node that the call made has saved (rule 3), and return those nodes."""
        trace = self.trace
        # A write through a view puts its node on the base.
        bases = [
            internals.base_of(t) for each in effects.written for t in internals.layers_of(each)
        ]
        roots = graph.nodes_of(effects.unwritten_outputs() + bases)
        numbers = range(effects.first_node, internals.next_node_number())
        origin = NodeOrigin(call.name, effects.place, trace.clock, trace.backward_count)
        made: dict[int, Node] = {}
        for node in graph.unvisited(roots, trace.origin_key):
            number = internals.node_number(node)
            if number in numbers and number not in made:  # each thread has its own numbers
                made[number] = node
                node.metadata[trace.origin_key] = origin
            else:
                self._note_other_node(node)
        nodes = [made[number] for number in sorted(made)]
        hidden = by_copy_slices(effects.hidden_saves, nodes)
        for node in nodes:
            self._note_new_node(node, call, hidden.get(node))
        if call.kind == "function":
            self._dirty_ctx = None
        return nodes

    def _note_new_node(self, node: Node, call: Call, hidden: list[NodeSave] | None) -> None:
        effects: CallEffects = call.notes
        if not graph.hides_saves(node):
            may_be_overwritten = bool(effects.written) and call.kind != "function"
            self._note_saves(node, saves_in(node, may_be_overwritten), call)
        elif call.kind == "function" and self._dirty_ctx is not None:
            self._note_saves(node, saves_in(self._dirty_ctx), call)
        elif call.kind != "op":
            self.record_for(node).blind_spot = BlindSpot.HIDDEN
        elif hidden is not None:
            self._note_saves(node, hidden, call)
        else:
            record = self.record_for(node)
            record.operands = [
                self.trace.save(t, call.name, effects.place, record.name, kept_by=KeptBy.UNKNOWN)
                for t in (*call.tensors, *effects.outputs)
            ]

    def _note_other_node(self, node: Node) -> None:
        """Note a node that no observed call made: an older one, or one from `create_graph`."""
        trace = self.trace
        if graph.leaf_of(node) is not None:
            return
        is_from_backward = bool(trace.passes) and trace.passes[-1].makes_graph
        if is_from_backward:
            place = trace.passes[-1].event.place
            origin = NodeOrigin(Op.BACKWARD, place, trace.clock, trace.backward_count)
            node.metadata[trace.origin_key] = origin
        self._note_saves(node, saves_in(node), None)
        if not is_from_backward and (record := trace.record_of(node)):
            record.blind_spot = BlindSpot.OLDER_GRAPH

    def _note_saves(self, node: Node, saves: list[NodeSave], call: Call | None) -> None:
        if not (saves or isinstance(node, BackwardCFunction) or graph.hides_saves(node)):
            return
        trace, record = self.trace, self.record_for(node)
        op, place = record.origin[:2] if record.origin else ("unseen call", None)
        for each in saves:
            if each.is_packed:
                for detector in self.detectors:
                    detector.node_packed(record, each, call)
            elif call and self._is_private(each, call):
                self._note_private(node, each, call)
            else:
                kept_by = KeptBy.CTX if each.slot.startswith(graph.CTX) else KeptBy.NODE
                save = trace.save(each.data, op, place, each.node, each.slot, kept_by, each.version)
                if call and any(each.data is tensor for tensor in call.tensors):
                    save.aliases = save.storage.aliases_of(each.data)
                if each.may_change(save.dtype):
                    save.ignore_values()
                if save.will_raise():
                    trace.update(save)
                record.saves.append(save)

    def _is_private(self, save: NodeSave, call: Call) -> bool:
        """Whether the op made it for its own use, like dropout's mask, so nobody can write it."""
        saved = save.data
        return (
            call.kind == "op"
            and internals.version(saved) == (save.version or 0)
            and not self.trace.has_seen(saved)
            and not any(saved is tensor for tensor in call.tensors)
            and not internals.in_forward_mode()
            and internals.has_values(saved)
            and not is_shared_with_outside(saved.untyped_storage())  # as an index may be
        )

    def _note_private(self, node: Node, save: NodeSave, call: Call) -> None:
        trace, effects, record = self.trace, call.notes, self.record_for(node)
        version = None if internals.is_wrapped_number(save.data) else internals.version(save.data)
        is_copy = bool(effects.written) and save.slot == "self"
        values = values_of(save.data) if graph.wraps_a_node(node) else None
        record.private = (*record.private, PrivateSave(save.slot, version, is_copy, values))
        if version is not None:
            label, original = f"made by {call.name}", None
            if is_copy:
                bases = map(internals.base_of, effects.written)  # several, for a `_foreach_` op
                own = (base for base in bases if node in graph.nodes_of([base]))
                target = trace.storage_of(next(own, effects.written[0]))
                label, original = f"copy of {target.label}", target.number
            facts = (next(trace.storage_numbers), label, version, save.node, original)
            trace.log(EventKind.SAVE, call.name, effects.place, *facts)

    def record_for(self, node: Node) -> NodeRecord:
        if (record := self.trace.record_of(node)) is None:
            record = NodeRecord(graph.node_name(node), self.trace.origin_of(node))
            node.metadata[self.trace.record_key] = record
            self._prehooks[record] = node.register_prehook(self._prehook)
        return record

    # Backward

    def _begin_backward(self, call: Call) -> None:
        trace, (_, _, keeps_graph, makes_graph, *_) = self.trace, call.args
        roots, place = graph.roots_of(call.args[0]), self._locator.here()
        self._note_other_nodes(roots + graph.nodes_of(call.tensors))
        event = trace.log(EventKind.BACKWARD, Op.BACKWARD, place)
        previous = trace.last_run.get(place)
        # Do not put this frame in a local variable: it would refer to itself, in a cycle.
        trace.passes.append(
            BackwardPass(event, previous, roots, sys._getframe(), keeps_graph, makes_graph)
        )
        trace.last_run[place] = event.number
        trace.backward_count += 1
        self._locator.waiting = trace.passes[0].frame

    @never_compiled(nor_callees=True)
    def _prehook(self, gradients: tuple[Tensor | None, ...]) -> None:
        self.interceptor.tell(self._node_runs, gradients)

    def _node_runs(self, gradients: tuple[Tensor | None, ...]) -> None:
        """Check the node that is about to run, and tell the detectors (rule 4)."""
        node = internals.running_node()
        if (record := self.trace.record_of(node)) is None:
            return
        self._finish_node()
        self.checker.check(record)
        if self.trace.passes:
            self._running = record, self.trace.passes[-1]
        for detector in self.detectors:
            detector.node_runs(node, record, gradients)

    def _finish_node(self) -> None:
        """Note that the previous node has run. No hook fires once a node has freed its saves."""
        if self._running:
            record, backward = self._running
            record.ran_in = backward.event
            if not backward.keeps_graph:
                record.free()
        self._running = None

    def _end_backward(self, call: Call, error: BaseException | None = None) -> None:
        trace, this = self.trace, self.trace.passes[-1]
        try:
            for detector in self.detectors:
                detector.pass_ends(call, has_failed=error is not None)
            if error is not None:
                self._running = None
                self._explain(error)
            elif this.makes_graph:
                leaves = graph.leaves_among(graph.behind(this.roots)).values()
                gradients = call.notes.outputs + tensors_in([leaf.grad for leaf in leaves])
                self._note_other_nodes(graph.nodes_of(gradients))
            self._finish_node()
        finally:
            trace.passes.pop()
            self.checker.latest.clear()
            if not trace.passes:
                self._locator.waiting = None
                for detector in self.detectors:
                    detector.backward_ended()

    def _note_other_nodes(self, roots: list[Node]) -> None:
        for node in graph.unvisited(roots, self.trace.origin_key):
            self._note_other_node(node)

    def _explain(self, error: BaseException) -> None:
        if isinstance(error, RuntimeError) and not self.checker.finding_for(error):
            self.checker.explain_version_error(error)
            for detector in self.detectors:
                detector.explain_error(error)

    def _count_step(self, _: object) -> None:
        self.trace.step_count += 1
