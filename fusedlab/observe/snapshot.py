"""What a module or an optimizer refers to, so that it can all be put back."""

import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fusedlab.observe import internals

STATEFUL = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)
_DEPTH = 5  # an optimizer's state is a dict in a dict in its __dict__


class Snapshot:
    def __init__(self) -> None:
        self._repairs: list[Callable[[], object]] = []
        self._kept: dict[int, object] = {}

    def take(self, thing: object) -> None:
        """Keep its attributes, through containers and plain objects, up to the next of its kind."""
        if not vars(thing):
            return  # it is being built, and belongs to the run
        self._keep(vars(thing), _DEPTH)
        if isinstance(thing, LazyModuleMixin) and cast(Any, thing).has_uninitialized_params():
            # Setting one up changes the class of its parameters, for good.
            raise ValueError(
                "the model has lazy layers, which this would set up: run it once first"
            )
        if isinstance(thing, torch.jit.ScriptModule):  # its ops pass no mode, and get no twins
            with internals.no_function_modes(), internals.no_dispatch_modes():
                for parameter in thing.parameters():
                    self.keep_gradient(parameter)
                self._repairs += [
                    partial(b.data.copy_, b.detach().clone()) for b in thing.buffers()
                ]

    def keep_gradient(self, tensor: Tensor) -> None:
        if tensor.is_leaf and tensor.requires_grad:
            self._repairs.append(partial(setattr, tensor, "grad", tensor.grad))

    def restore(self) -> None:
        with internals.no_function_modes(), internals.no_dispatch_modes():
            for repair in reversed(self._repairs):
                repair()
        self._repairs.clear()  # or the old gradients would live as long as this does
        self._kept.clear()

    def _keep(self, value: Any, depth: int) -> None:
        if not depth or id(value) in self._kept:
            return
        kind = type(value)
        if issubclass(kind, (dict, list, set, deque)):
            self._kept[id(value)] = value
            is_dict = issubclass(kind, dict)
            contents = list(value.items() if is_dict else value)
            self._repairs.append(partial(_refill, value, contents))
            members = value.values() if is_dict else contents
        elif issubclass(kind, tuple):
            members = value
        else:
            members = [vars(value)] if _is_plain(kind) else []
        for member in members:
            self._keep(member, depth - 1)


def _is_plain(kind: type) -> bool:
    """Python's own objects, such as a file or a queue, have a state that cannot be taken back."""
    is_foreign = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    has_attributes = kind.__dictoffset__ != 0 and not issubclass(kind, (type, *STATEFUL))
    return kind is SimpleNamespace or (has_attributes and not is_foreign)


def _refill(container: Any, contents: list[Any]) -> None:
    if isinstance(container, dict):
        now, then = (
            [id(part) for item in d for part in item] for d in (container.items(), contents)
        )
    else:
        now, then = (list(map(id, items)) for items in (container, contents))
    if now != then:
        container.clear()
        if isinstance(container, dict):
            container.update(dict(contents))
        else:
            (container.update if isinstance(container, set) else container.extend)(contents)
