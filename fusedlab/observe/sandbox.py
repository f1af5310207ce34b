"""Let a trial run do what it likes, and leave the program as it was.

1. No tensor from before the run reaches PyTorch. A copy goes in its place.
2. Modules, optimizers, schedulers and scalers are restored afterwards. Code has to read an
   attribute of one in order to change it, so the first such read takes a snapshot of its state.
3. The global random generators are put back, also those of an accelerator.
"""

import math
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.modules.lazy import LazyModuleMixin

from fusedlab.observe import internals
from fusedlab.observe.calls import Call, Interceptor, Observer
from fusedlab.observe.interrupts import holds_interrupts, interrupt_safe
from fusedlab.observe.objects import SEQUENCES, STATEFUL, members, tensors_in, walk
from fusedlab.observe.patches import Patches, observing

_DEPTH = 4  # an optimizer's state is a dict in a dict in its __dict__


class CopyingInterceptor(Interceptor):
    """Shows the observer each call, after putting copies in the place of the old tensors."""

    def __init__(
        self,
        observer: Observer,
        is_old: Callable[[Tensor], bool],
        make_copy: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__(observer)
        self.snapshot = Snapshot()
        self._looked_at = weakref.WeakValueDictionary[int, Any]()
        self._is_old, self._make_copy = is_old, make_copy
        self._copies: dict[int, Tensor] = {}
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
        """Take a snapshot of a module or the like, at the first read of an attribute (rule 2)."""
        if id(thing) not in self._looked_at and self.follows_this_thread():
            self._looked_at[id(thing)] = thing
            self.snapshot.take(thing)

    def take_back(self) -> None:
        self.snapshot.restore()
        self._looked_at.clear()
        self._copies.clear()
        self._originals.clear()

    @holds_interrupts
    def _swapped(self, args: Any, kwargs: Any) -> Any:
        with internals.no_function_modes():
            if self.active and any(map(self._is_old, tensors_in((args, kwargs), depth=5))):
                return internals.map_tensors(self._copy, (args, kwargs))
        return args, kwargs

    def _copy(self, tensor: Tensor) -> Tensor:
        if (
            id(tensor) in self._originals
            or internals.is_wrapped(tensor)
            or not self._is_old(tensor)
        ):
            return tensor
        if id(tensor) not in self._copies:
            self.snapshot.keep_gradient(tensor)  # a Function that ran unseen may link to it
            with internals.no_transforms(), torch.inference_mode(False), torch.enable_grad():
                copy = self._copies[id(tensor)] = self._make_copy(tensor)
            self._originals[id(copy)] = tensor
        return self._copies[id(tensor)]


class Snapshot:
    """What modules and optimizers refer to, so that it can all be put back."""

    def __init__(self) -> None:
        self._restores: list[Callable[[], object]] = []
        self._kept: dict[int, object] = {}

    def take(self, thing: object) -> None:
        """Note an object's attributes and their contents, stopping at other `STATEFUL` objects."""
        if not vars(thing):
            return  # it is being built, and belongs to the run
        for value, *_ in walk({"": vars(thing)}, _state_members, math.inf, _DEPTH):
            if issubclass(type(value), (dict, list, set, deque)) and id(value) not in self._kept:
                self._kept[id(value)] = value
                self._restores.append(partial(_refill, value, list(members(value, None))))
        if isinstance(thing, LazyModuleMixin) and cast(Any, thing).has_uninitialized_params():
            # Setting one up changes the class of its parameters, for good.
            raise ValueError(
                "the model has lazy layers, which this would set up: run it once first"
            )
        if isinstance(thing, torch.jit.ScriptModule):  # its ops pass no mode, and get no copies
            with internals.no_function_modes(), internals.no_dispatch_modes():
                for parameter in thing.parameters():
                    self.keep_gradient(parameter)
                self._restores += [
                    partial(b.data.copy_, b.detach().clone()) for b in thing.buffers()
                ]

    def keep_gradient(self, tensor: Tensor) -> None:
        if tensor.is_leaf and tensor.requires_grad:
            self._restores.append(partial(setattr, tensor, "grad", tensor.grad))

    def restore(self) -> None:
        with internals.no_function_modes(), internals.no_dispatch_modes():
            for restore in reversed(self._restores):
                restore()
        self._restores.clear()  # or the old gradients would live as long as this does
        self._kept.clear()


def _state_members(value: Any) -> Iterable[tuple[object, Any]]:
    """What a snapshot follows. Not Python's own objects: a file or a queue cannot be put back."""
    kind = type(value)
    if issubclass(kind, (dict, *SEQUENCES)):
        return members(value, None)
    is_foreign = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    has_attributes = kind.__dictoffset__ != 0 and not issubclass(kind, (type, *STATEFUL))
    is_plain = kind is SimpleNamespace or (has_attributes and not is_foreign)
    return [("__dict__", vars(value))] if is_plain else ()


def _refill(container: Any, before: list[tuple[Any, Any]]) -> None:
    is_dict = isinstance(container, dict)
    now, then = (
        [(is_dict and id(key), id(value)) for key, value in items]
        for items in (members(container, None), before)
    )
    if now != then:
        container.clear()
        add = container.update if isinstance(container, (dict, set)) else container.extend
        add(dict(before) if is_dict else [value for _, value in before])


def _get_attribute(original: Callable[..., Any], thing: object, name: str) -> Any:
    for copies in _open:
        copies.look_at(thing)
    return original(thing, name)


_open: list[CopyingInterceptor] = []
_first_looks = Patches(
    [(f"{k.__module__}:{k.__name__}", "__getattribute__", _get_attribute, None) for k in STATEFUL]
)


@interrupt_safe
def sandbox(copies: CopyingInterceptor) -> Iterator[None]:
    """Observe a run on this thread, and then take back what it did."""
    with ExitStack() as stack:
        _keep_generators(stack)
        stack.callback(copies.take_back)
        if "torch._dynamo" in sys.modules:  # compiled code would get past the copies
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        _open.append(copies)
        stack.callback(_open.remove, copies)
        with _first_looks, observing(copies):
            yield


def _keep_generators(stack: ExitStack) -> None:
    # Asking for a generator's state would start an accelerator that the program has not used.
    module: Any = torch.get_device_module()
    is_started = getattr(module, "is_initialized", module.is_available)()
    has_own = is_started and hasattr(module, "get_rng_state")
    stack.enter_context(torch.random.fork_rng(range(module.device_count()) if has_own else ()))
    stack.callback(random.setstate, random.getstate())
    stack.callback(np.random.set_state, np.random.get_state())
