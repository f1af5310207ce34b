"""Who holds each storage for backward, and for how long."""

import math
import weakref
from dataclasses import dataclass
from itertools import count
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from fusedlab.memory.data import Held
from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Observer, tensors_in
from fusedlab.observe.interceptor import Interceptor
from fusedlab.observe.places import Locator, Place


@dataclass(slots=True)
class _Hold:
    storage: int
    bytes: int
    node: str
    place: Place | None
    start: int
    end: float = math.inf


@dataclass(slots=True, weakref_slot=True)
class _Saved:
    """What a node gets in place of its tensor. The hold ends when autograd lets go of this."""

    tensor: Tensor
    version: int | None
    hold: _Hold | None = None


class Holdings(Observer):
    """Saved-tensor hooks see every save, even behind CopySlices. They are on only inside a call."""

    def __init__(self, root: FrameType) -> None:
        self.interceptor = Interceptor(self)
        self.backward_depth = 0
        self._locator = Locator(root)
        self._clock = count()
        self._holds: list[_Hold] = []
        self._mark = object()

    def before(self, call: Call) -> None:
        self.backward_depth += call.kind == "backward"
        call.notes = (len(self._holds), internals.push_saved_tensor_hooks(self._pack, _unpack))

    def after(self, call: Call, result: Any) -> None:
        self._end(call)
        if len(self._holds) == call.notes[0] and call.kind != "function":
            return
        written = map(internals.base_of, call.tensors[:1])
        for node in graph.unvisited(graph.nodes_of([*tensors_in(result), *written]), self._mark):
            for slot, saved in graph.saved_by(node):
                if isinstance(saved, _Saved) and saved.hold:
                    saved.hold.node = graph.node_name(node)
                elif slot.startswith(graph.CTX):
                    self._hold(saved, node, graph.node_name(node))
        for hold in self._holds[call.notes[0] :]:
            hold.node = hold.node or f"{call.name} (on a view)"

    def failed(self, call: Call, error: BaseException) -> None:
        self._end(call)

    def unseen_function(self, ctx: Any) -> None:
        """No hooks are on for its saves, so count them as it makes them, until its backward."""
        node: Any = weakref.proxy(ctx)
        name, holders = graph.node_name(ctx), []

        def save_for_backward(*tensors: Tensor | None) -> None:
            node.to_save = tensors
            for tensor in tensors_in(tensors):
                holders.append(holder := set[None]())  # anything that takes a weak reference
                self.interceptor.tell(self._hold, tensor, holder, name)

        ctx.save_for_backward = save_for_backward
        ctx.register_hook(lambda *_: holders.clear())

    def kept(self, tensor: Tensor, holder: object) -> None:
        self._hold(tensor, holder, "checkpoint")

    def check_complete(self) -> None:
        if unseen := self.interceptor.blind_spots:
            raise RuntimeError(f"the saved bytes would be too low: could not see {unseen[0]}")

    def at_the_most(self) -> tuple[Held, ...]:
        changes = [(hold.start, 1, hold) for hold in self._holds]
        changes += [(hold.end, -1, hold) for hold in self._holds]  # type: ignore[misc]
        holders: dict[int, int] = {}
        total, most, moment = 0, 0, 0
        for time, step, hold in sorted(changes, key=lambda change: change[0]):
            before = holders.get(hold.storage, 0)
            holders[hold.storage] = before + step
            total += step * hold.bytes * (0 in (before, before + step))
            most, moment = max((most, moment), (total, time), key=lambda pair: pair[0])
        first: dict[int, Held] = {}
        for hold in self._holds:
            if hold.start <= moment < hold.end:
                first.setdefault(hold.storage, Held(hold.bytes, hold.node or "unknown", hold.place))
        return tuple(first.values())

    def _end(self, call: Call) -> None:
        self.backward_depth -= call.kind == "backward"
        if call.notes[1]:
            internals.pop_saved_tensor_hooks()

    @internals.never_compiled(nor_callees=True)
    def _pack(self, tensor: Tensor) -> _Saved:
        with internals.no_function_modes():
            # Detached, or a saved output would keep its own node alive.
            saved = _Saved(tensor.detach(), internals.version(tensor))
        saved.hold = self.interceptor.tell(self._hold, tensor, saved, "")
        return saved

    def _hold(self, tensor: Tensor, holder: object, node: str) -> _Hold | None:
        storage = internals.storage_of(tensor) if tensor.layout is torch.strided else None
        if storage is None or isinstance(internals.base_of(tensor), nn.Parameter):
            return None
        key, place = internals.identity(storage), self._locator.here()
        hold = _Hold(key, storage.nbytes(), node, place, next(self._clock))
        self._holds.append(hold)
        weakref.finalize(holder, _release, hold, self._clock).atexit = False
        return hold


def _release(hold: _Hold, clock: "count[int]") -> None:
    hold.end = next(clock)


@internals.never_compiled(nor_callees=True)
def _unpack(saved: _Saved) -> Tensor:
    """Hooks switch PyTorch's version check off, so make it here."""
    if (version := internals.version(saved.tensor)) != saved.version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a tensor of shape {list(saved.tensor.shape)} is at version {version}; "
            f"expected version {saved.version} instead. fusedlab.explain names the line."
        )
    return saved.tensor
