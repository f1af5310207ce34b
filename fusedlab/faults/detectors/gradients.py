"""Writes to gradients: backward's own into `.grad`, and the user's into one that is shared."""

import weakref
from collections.abc import Sequence
from functools import wraps
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fusedlab.faults.causes import Cause
from fusedlab.faults.check import described
from fusedlab.faults.data import BlindSpot, Finding, FindingKind
from fusedlab.faults.detectors.base import Detector
from fusedlab.faults.trace import KeptBy, NodeRecord, SaveRecord, StorageRecord
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import COMPILED, Call, Op, tensors_in
from fusedlab.observe.internals import Node, never_compiled
from fusedlab.observe.storages import holders


class GradientAccumulation(Detector):
    """Backward adds into a `.grad` that was saved. No call shows that, so versions are compared."""

    def start(self) -> None:
        self._gradients: weakref.WeakSet[StorageRecord] = weakref.WeakSet()

    def after(self, call: Call, result: Any) -> None:
        if call.name in (Op.GRAD, Op.SET_GRAD):
            storage = self.trace.storage_of([*call.tensors, *call.notes.outputs][-1])
            storage.is_gradient = True
            self._gradients.add(storage)

    def before(self, call: Call) -> None:
        if call.kind == "backward":
            saves = (save for storage in self._gradients for save in storage.live_saves())
            call.notes.detector_state[self] = [(save, save.version()) for save in saves]

    def pass_ends(self, call: Call, has_failed: bool) -> None:
        for save, before in call.notes.detector_state[self]:
            if not save.overwritten_by and (after := save.version()) not in (None, before):
                self.trace.write_to(save.storage, Op.BACKWARD, call.notes.place, before, after)


class _SharedGradient(NamedTuple):
    save: SaveRecord  # as it was before the user's code got it
    is_surely_shared: bool  # if not, branches may hold separate parts of it, as after `cat`


class SharedGradients(Detector):
    """A custom backward or a tensor hook overwrites a gradient that another branch will read.

    1. The engine holds a gradient once for each node that waits for it, so its holders are counted.
    2. If it is shared, its checksum is compared around the user's code.
    """

    def start(self) -> None:
        self._holders_outside = weakref.WeakKeyDictionary[StorageRecord, int]()

    def before(self, call: Call) -> None:
        if call.kind == "backward":  # the present holders of the root gradients are no branches
            for gradient in filter(internals.has_values, tensors_in(call.args[1])):
                self._holders_outside[self.trace.storage_of(gradient)] = sum(holders(gradient)) + 1

    def after(self, call: Call, result: Any) -> None:
        if call.name == Op.REGISTER_HOOK:
            self._wrap_hook(call.tensors[0], result.id)

    def node_runs(self, node: Node, record: NodeRecord, gradients: Sequence[Tensor | None]) -> None:
        if isinstance(node, BackwardCFunction) and not record.name.startswith(COMPILED):
            self.trace.forget_checksums()
            if shared := [each for each in map(self._if_shared, gradients) if each]:
                graph.after_next_run(node, lambda _: self.interceptor.tell(self._compare, shared))

    def _wrap_hook(self, tensor: Tensor, key: int) -> None:
        """Compare the gradient around a tensor's hook, which runs before its node's prehooks."""
        hooks = internals.hooks_of(tensor)
        hook, detector = hooks[key], weakref.ref(self)

        @wraps(hook)
        @never_compiled(nor_callees=False)
        def wrapped(gradient: Tensor) -> Any:
            shared = (this := detector()) and this.interceptor.tell(this._if_shared, gradient)
            result = hook(gradient)
            if this and shared:
                this.interceptor.tell(this._compare, [shared])
            return result

        hooks[key] = wrapped

    def _if_shared(self, gradient: Tensor | None) -> _SharedGradient | None:
        """Record the gradient's values if another branch may hold its memory too (rule 1)."""
        if gradient is None or not internals.has_values(gradient) or not gradient.numel():
            return None
        trace, (own, others) = self.trace, holders(gradient)
        expected = 1 + self._holders_outside.get(trace.storage_of(gradient), 0)
        sizes = zip(gradient.shape, gradient.stride(), strict=True)
        is_expanded = any(size > 1 and stride == 0 for size, stride in sizes)
        if own + others <= expected and not is_expanded:
            return None
        is_whole = gradient.nbytes >= gradient.untyped_storage().nbytes()
        trace.forget_checksums()  # the engine adds gradients up in place
        save = trace.save(gradient, Op.BACKWARD, trace.backward_place, kept_by=KeptBy.UNKNOWN)
        return _SharedGradient(save, is_expanded or is_whole or own > expected)

    def _compare(self, gradients: list[_SharedGradient]) -> None:
        """Report each shared gradient whose checksum the user's code has changed (rule 2)."""
        self.trace.forget_checksums()
        for save, is_surely_shared in gradients:
            if (write := self.trace.change_in(save)) and is_surely_shared:
                tensor = described("the incoming gradient", save.dtype, save.shape)
                finding = Finding(FindingKind.SILENT, Cause.SHARED_GRADIENT, tensor)
                finding.written_between = write.between
                finding.blame(write.event)
                self.checker.add(finding, write.event)
            elif write:
                self.interceptor.cannot_see(BlindSpot.PART_OF_A_GRADIENT)
