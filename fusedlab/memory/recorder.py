"""The observer behind `measure` and `estimate`: who holds each storage, and for how long.

1. Saved-tensor hooks see every save, even behind CopySlices. Ours are on only inside a call.
2. Where the program has hooks of its own, what they return is counted in place of the tensor.
3. A walk over each call's new nodes names the saves, and finds those that no hook saw.
4. `lean`'s own tracker runs beside this, and says what it would free.
"""

import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from fusedlab.draw.tables import size
from fusedlab.memory.data import BudgetPart, Held, Usage
from fusedlab.memory.history import history_of, most_held
from fusedlab.memory.trace import (
    AllocationLog,
    CallStart,
    HeldSpan,
    MemoryTrace,
    SaveRequest,
    SeenStorage,
)
from fusedlab.observe import graph, internals, saved_hooks
from fusedlab.observe.calls import Call, Interceptor, Observer, Op
from fusedlab.observe.internals import Node
from fusedlab.observe.interrupts import holds_interrupts, interrupt_safe
from fusedlab.observe.objects import tensors_in, tensors_inside
from fusedlab.observe.places import Locator, running_modules
from fusedlab.observe.saved_hooks import Packed, SavedTensor, content_of
from fusedlab.observe.steps import after_each_step
from fusedlab.recompute.describe import TrackedCall
from fusedlab.recompute.rules import CallKind, classify
from fusedlab.recompute.saved import ForecastTensor
from fusedlab.recompute.tracker import Tracker


@dataclass(slots=True, weakref_slot=True, eq=False)
class _Holder:
    """Lives as long as autograd keeps one save."""

    save: SaveRequest | None = None
    storage: SeenStorage | None = None  # of the tensor that went into the hook
    content: Any = None  # what the program's own hook made of it
    on_release: Callable[["_Holder"], object] | None = None

    @internals.never_compiled(nor_callees=True)
    @holds_interrupts
    def __del__(self) -> None:
        if self.on_release:
            self.on_release(self)


class _BeforeCall(NamedTuple):
    first_save: int
    forecast: TrackedCall | None
    is_hooked: bool


class MemoryRecorder(Observer):
    def __init__(self, root: FrameType, trace: MemoryTrace) -> None:
        self.interceptor = Interceptor(self)
        self.trace = trace
        self.backward_depth = 0
        self._owners, self._locator = _Owners(trace), Locator(root)
        self._forecast = Tracker(is_forecast=True)
        self._thread, self._mark = threading.get_ident(), object()
        self._saves: list[SaveRequest] = []
        self._planned: list[tuple[SaveRequest, ForecastTensor]] = []  # in the running call
        self._with_content = weakref.WeakSet[_Holder]()
        self._packed_at: dict[SeenStorage, int] = {}
        self._lost: dict[SaveRequest, SeenStorage] = {}  # taken by a hook that shows nothing for it

    @interrupt_safe
    def recording(self) -> Iterator[None]:
        """For use while the interceptor observes."""
        tell = self.interceptor.tell
        try:
            with after_each_step(partial(tell, self._owners.after_step)):
                yield
            tell(self._count_contents_again)
            tell(self._owners.note_gradients_left)
        finally:
            tell(self._forecast.finish)
            self.trace.close()
            self._owners.forget()

    def usage(self, log: AllocationLog, device: str, estimated: bool) -> Usage:
        if blind_spots := self.interceptor.blind_spots:
            raise RuntimeError(f"the saved bytes would be too low: could not see {blind_spots[0]}")
        trace = self.trace
        if lost := sum(storage.bytes for storage in set(self._lost.values())):
            trace.cannot_count(f"whatever saved-tensor hooks keep in place of {size(lost)}")
        storages = [each for each in trace.storages if estimated or each.device == device]
        spans = [s for s in trace.spans if s.counts and (estimated or s.storage.device == device)]
        most = [(span.storage.bytes, span.save) for span in most_held(spans)]
        forecasts = {save.forecast for _, save in most if save.forecast}
        return Usage(
            device,
            estimated,
            held=tuple(
                Held(nbytes, save.node or "unknown", save.place, save.slot, save.shape, save.dtype)
                for nbytes, save in most
            ),
            unseen=tuple(trace.unseen),
            lean_would_free=max(sum(row.freed_bytes for row in forecasts), 0),
            trained_bytes=sum(each.bytes for each in storages if each.is_trained),
            **history_of(log, trace, storages, spans)._asdict(),
        )

    def before(self, call: Call) -> None:
        for tensor in call.tensors:
            self._owners.see(tensor)
        self._note_start(call)
        forecast = None
        if call.kind == "backward":
            self.backward_depth += 1
            self._forecast.finish()
            self._read_graph(call.tensors, is_new=False)
            self._count_contents_again()
        elif threading.get_ident() == self._thread:
            forecast = self._begin_forecast(call)
        elif not self.backward_depth:
            self.trace.cannot_count("what other threads allocated")
        hooks = self._forecast.hooks if forecast else saved_hooks.checked(call.tensors)
        is_hooked = saved_hooks.push_observed(self.interceptor, hooks)
        call.notes = _BeforeCall(len(self._saves), forecast, is_hooked)

    def after(self, call: Call, result: Any) -> None:
        self._end(call)
        before, results = call.notes, tensors_in(result)
        if call.kind == "backward":
            self._owners.after_backward(results)
        is_new = call.kind == "function" or not internals.allows_saved_tensor_hooks()
        if is_new or len(self._saves) > before.first_save:
            written = map(internals.base_of, call.tensors[:1])
            self._read_graph([*results, *written], is_new)
        for save in self._saves[before.first_save :]:
            save.node = save.node or f"{call.name} (on a view)"
        if before.forecast:
            self._forecast.end(before.forecast, result)
            for save, planned in self._planned:
                save.forecast = planned.row
            self._planned.clear()

    def failed(self, call: Call, error: BaseException) -> None:
        self._end(call)
        if call.notes and call.notes.forecast:
            self._forecast.failed(call.notes.forecast)
            self._planned.clear()

    def unseen_function(self, ctx: Any) -> None:
        """No hooks are on for its saves, so count them as it makes them, until its backward."""
        node: Any = weakref.proxy(ctx)
        name, holders = graph.node_name(ctx), []

        def save_for_backward(*tensors: Tensor | None) -> None:
            node.to_save = tensors
            for tensor in tensors_in(tensors):
                holders.append(holder := _Holder())
                self.interceptor.tell(self._keep, tensor, holder, name)

        ctx.save_for_backward = save_for_backward
        ctx.register_hook(lambda *_: holders.clear())

    def kept(self, tensor: Tensor, holder: object) -> None:
        self._keep(tensor, holder, "checkpoint").slot = "input"

    def packed(self, tensor: Tensor) -> _Holder:
        if storage := self.trace.storage_of(tensor):
            self._packed_at[storage] = self.trace.tick()
        return _Holder(self._new_save(tensor), storage)

    def hook_returned(self, token: _Holder, content: Any) -> None:
        assert token.save
        if type(content) in (SavedTensor, ForecastTensor):  # rule 1
            self._hold(content.tensor, token.save, token)
            token.storage = None
            if type(content) is ForecastTensor:
                self._planned.append((token.save, content))
            return
        token.content = content = content_of(content)
        if self._hold_content(token, now := self.trace.tick()):  # rule 2
            self._with_content.add(token)
            token.on_release = partial(
                self.interceptor.tell, partial(self._hold_content, since=now)
            )
        elif token.storage and not (token.storage.is_parameter or _is_checkpoints(content)):
            self._lost[token.save] = token.storage

    def unpacked(self, token: _Holder, tensor: Tensor) -> None:
        """Memory that went into a hook and comes out of one was held in between, wherever."""
        if token.save and token.storage and token not in self._with_content:
            storage = self.trace.storage_of(tensor)
            if storage in self._packed_at:
                self.trace.hold(HeldSpan(storage, token.save, self._packed_at[storage]), token)
                self._lost.pop(token.save, None)

    def _note_start(self, call: Call) -> None:
        """Nodes that backward makes are left unnumbered, since each thread counts its own."""
        trace, now = self.trace, self.trace.tick()
        if call.name in (Op.GRAD, Op.SET_GRAD):
            if now < trace.gradients_cleared and (call.name == Op.SET_GRAD or _in_zero_grad()):
                trace.gradients_cleared = now
            return
        is_forward = not self.backward_depth and threading.get_ident() == self._thread
        number = internals.next_node_number() if is_forward else -1
        trace.calls.append(CallStart(now, number, call.name, self._locator.here()))

    def _begin_forecast(self, call: Call) -> TrackedCall | None:
        if call.kind != "op":
            return None
        name, kind = classify(call.func, call.args, call.kwargs)
        if kind is CallKind.IGNORED:
            return None
        if kind is CallKind.UNSAFE or not self._forecast.can_track(call.tensors):
            self._forecast.invalidate(call.tensors)
            return None
        return self._forecast.begin(name, call.func, call.args, call.kwargs, call.tensors)

    def _end(self, call: Call) -> None:
        self.backward_depth -= call.kind == "backward"
        if call.notes and call.notes.is_hooked:
            saved_hooks.pop()

    def _new_save(self, tensor: Tensor, node: str = "") -> SaveRequest:
        self._owners.see(tensor)
        shape = () if tensor.is_nested else tuple(tensor.shape)
        self._saves.append(save := SaveRequest(shape, tensor.dtype, self._locator.here(), node))
        return save

    def _keep(self, tensor: Tensor, holder: object, node: str) -> SaveRequest:
        """Record a save that no hook saw. It lasts as long as its holder."""
        save = self._new_save(tensor, node)
        self._hold(tensor, save, holder)
        return save

    def _hold(
        self, tensor: Tensor, save: SaveRequest, holder: object, packed_at: int | None = None
    ) -> None:
        if storage := self.trace.storage_of(tensor):
            start = self.trace.tick() if packed_at is None else packed_at
            self.trace.hold(HeldSpan(storage, save, start, is_packed=packed_at is not None), holder)
        else:
            self.trace.cannot_count("sparse tensors that are held for backward")

    def _hold_content(self, holder: _Holder, since: int) -> bool:
        assert holder.save
        tensors = tensors_inside(holder.content)
        for tensor in tensors:
            if type(tensor) is not nn.Parameter:  # `lean` holds snapshots of weights
                self._hold(tensor, holder.save, holder, since)
        return bool(tensors)

    def _count_contents_again(self) -> None:
        """A hook may have swapped what it keeps since it packed, as `lean` does."""
        for holder in list(self._with_content):
            holder.on_release = None
            self._hold_content(holder, self.trace.tick())

    def _read_graph(self, tensors: list[Tensor], is_new: bool) -> None:
        """Rule 3."""
        for node in graph.unvisited(graph.nodes_of(tensors), self._mark):
            for slot, saved in graph.saved_by(node):
                holder = saved.tokens.get(self.interceptor) if isinstance(saved, Packed) else None
                if holder and not holder.save.node:
                    holder.save.node, holder.save.slot = graph.node_name(node), slot
                else:
                    self._keep_for(node, slot, content_of(saved), is_new)

    def _keep_for(self, node: Node, slot: str, saved: object, is_new: bool) -> None:
        holder = node.metadata[self._mark] = node.metadata[self._mark] or _Holder()
        for tensor in tensors_inside(saved):
            save = self._keep(tensor, holder, graph.node_name(node))
            save.slot = slot
            if not is_new:
                save.place = None  # the line that is running now did not save it


def _in_zero_grad() -> bool:
    """In a first step it finds no gradient, and so only reads."""
    return any(frame.f_code.co_name == "zero_grad" for frame, _ in traceback.walk_stack(None))


def _is_checkpoints(content: object) -> bool:
    """A checkpoint's hook keeps nothing, as it will recompute the tensor."""
    return type(content).__module__ == "torch.utils.checkpoint"


class _Owners:
    """Marks the storages that are weights, gradients and optimizer state."""

    def __init__(self, trace: MemoryTrace) -> None:
        self._trace = trace
        self._trained = weakref.WeakValueDictionary[int, Tensor]()
        self._modules = weakref.WeakValueDictionary[int, nn.Module]()

    def see(self, tensor: Tensor) -> None:
        """A call is about to use the tensor."""
        storage = self._trace.storage_of(tensor)
        if storage and isinstance(internals.base_of(tensor), nn.Parameter):
            storage.part, storage.is_parameter = BudgetPart.WEIGHTS, True
            storage.is_trained |= tensor.requires_grad
            self._see_model()
        if tensor.requires_grad and graph.is_leaf(tensor) and id(tensor) not in self._trained:
            self._trained[id(tensor)] = tensor
            self._assign(tensors_in(tensor.grad), BudgetPart.GRADIENTS)

    def after_backward(self, result: object) -> None:
        gradients = [tensor.grad for tensor in self._trained.values() if graph.is_leaf(tensor)]
        self._assign(tensors_in((gradients, result)), BudgetPart.GRADIENTS)

    def note_gradients_left(self) -> None:
        gradients = [tensor.grad for tensor in self._trained.values() if graph.is_leaf(tensor)]
        for storage in filter(None, map(self._trace.storage_of, tensors_in(gradients))):
            storage.stays = True

    def after_step(self, optimizer: Optimizer) -> None:
        self._trace.has_stepped = True
        self._assign(tensors_in(list(optimizer.state.values())), BudgetPart.OPTIMIZER)

    def forget(self) -> None:
        """Python 3.11 can crash if an object dies while weak references to it await collection."""
        self._trained.clear()
        self._modules.clear()

    def _assign(self, tensors: Iterable[Tensor], part: BudgetPart) -> None:
        for storage in filter(None, map(self._trace.storage_of, tensors)):
            storage.part = storage.part or part

    def _see_model(self) -> None:
        """All of a model takes memory, also what this step does not run."""
        for model in running_modules():
            if id(model) in self._modules:
                return
            self._modules.update({id(module): module for module in model.modules()})
            tensors = (*model.parameters(), *model.buffers())
            weights = [each for each in tensors if not nn.parameter.is_lazy(each)]
            self._assign(weights, BudgetPart.WEIGHTS)
