"""Let a trial run do what it likes, and leave the program as it was.

No tensor from before the run reaches PyTorch: a twin goes in its place. A module, an optimizer, a
scheduler or a scaler cannot change without being looked at, so the first look takes a snapshot.
"""

import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusedlab.observe import internals
from fusedlab.observe.calls import Call, Observer, tensors_in
from fusedlab.observe.interceptor import Interceptor
from fusedlab.observe.interrupts import holds_interrupts, interrupt_safe
from fusedlab.observe.patches import Patches, observing
from fusedlab.observe.snapshot import STATEFUL, Snapshot


class Twins(Interceptor):
    """Shows the observer each call, after putting twins in the place of the old tensors."""

    def __init__(
        self,
        observer: Observer,
        is_old: Callable[[Tensor], bool],
        make_twin: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(observer)
        self.snapshot = Snapshot()
        self._thread = threading.current_thread()
        self._looked_at = weakref.WeakValueDictionary[int, Any]()
        self._is_old, self._make_twin = is_old, make_twin
        self._twins: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}

    @internals.never_compiled(nor_callees=True)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, *self._swapped(args, kwargs or {}))
        # `weight.to("cpu")` and `total += x` give back the tensor that the caller knows.
        return self._originals.get(id(result), result)

    def run(self, call: Call) -> Any:
        if call.kind != "op":  # no mode sees these
            call.args, call.kwargs = self._swapped(call.args, call.kwargs)
            call.tensors = tensors_in((*call.args, *call.kwargs.values()))
        return super().run(call)

    @holds_interrupts
    def look_at(self, thing: object) -> None:
        thread = threading.current_thread()
        if id(thing) not in self._looked_at and (thread is self._thread or thread in self.threads):
            self._looked_at[id(thing)] = thing
            self.snapshot.take(thing)

    def take_back(self) -> None:
        self.snapshot.restore()
        self._looked_at.clear()
        self._twins.clear()
        self._originals.clear()

    @holds_interrupts
    def _swapped(self, args: Any, kwargs: Any) -> Any:
        with internals.no_function_modes():
            if self.active and any(map(self._is_old, tensors_in((args, kwargs), depth=5))):
                return internals.map_tensors(self._twin, (args, kwargs))
        return args, kwargs

    def _twin(self, tensor: Tensor) -> Tensor:
        if (
            id(tensor) in self._originals
            or internals.is_wrapped(tensor)
            or not self._is_old(tensor)
        ):
            return tensor
        if id(tensor) not in self._twins:
            self.snapshot.keep_gradient(tensor)  # a Function that ran unseen may link to it
            with internals.no_transforms(), torch.inference_mode(False), torch.enable_grad():
                twin = self._twins[id(tensor)] = self._make_twin(tensor)
            self._originals[id(twin)] = tensor
        return self._twins[id(tensor)]


def _get_attribute(original: Callable[..., Any], thing: object, name: str) -> Any:
    for twins in _open:
        twins.look_at(thing)
    return original(thing, name)


_open: list[Twins] = []
_first_looks = Patches(
    [(f"{k.__module__}:{k.__name__}", "__getattribute__", _get_attribute, None) for k in STATEFUL]
)


@interrupt_safe
def sandbox(twins: Twins) -> Iterator[None]:
    """Observe a run on this thread, and then take back what it did."""
    with ExitStack() as stack:
        _keep_random_streams(stack)
        stack.callback(twins.take_back)
        if "torch._dynamo" in sys.modules:  # compiled code would get past the twins
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        _open.append(twins)
        stack.callback(_open.remove, twins)
        with _first_looks, observing(twins):
            yield


def _keep_random_streams(stack: ExitStack) -> None:
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    stack.enter_context(torch.random.fork_rng(gpus))
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
