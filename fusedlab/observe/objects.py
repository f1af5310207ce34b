"""The walk from a Python object to what it holds. It runs none of the object's own code."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from types import (
    CellType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

# The objects of PyTorch that a training step changes.
STATEFUL = (nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)
SEQUENCES = (list, tuple, deque, set)
_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
_MOST_MEMBERS = 512  # of one container, which may be a whole data set


class Attribute(str):
    """A key that a path shows as `.key`. Any other key is shown as `[key]`."""


class Found(NamedTuple):
    """An object that a walk has reached, and the keys that lead to it."""

    value: Any
    key: object
    parent: "Found | None" = None
    depth: int = 0

    @property
    def path(self) -> str:
        """The expression that leads to the object, such as `agent.memory['h'][0]`."""
        if self.parent is None:
            return str(self.key)
        step = f".{self.key}" if isinstance(self.key, Attribute) else f"[{self.key!r}]"
        return self.parent.path + step


Members = Callable[[Any], Iterable[tuple[object, Any]]]


def tensors_in(value: Any, depth: int = 3) -> list[Tensor]:
    """The tensors in a call's arguments or result: only through tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    found: list[Tensor] = []
    if depth and isinstance(value, (tuple, list)):
        for item in value:
            if isinstance(item, Tensor):
                found.append(item)
            elif isinstance(item, (tuple, list, dict)):
                found += tensors_in(item, depth - 1)
    return found


def members(value: Any, most: int | None = _MOST_MEMBERS) -> Iterable[tuple[object, Any]]:
    """What an object holds directly, by key: its items, its closure, or its attributes."""
    kind = type(value)
    if issubclass(kind, dict):
        return list(islice(dict.items(value), most))
    if issubclass(kind, SEQUENCES):
        base: Any = next(each for each in SEQUENCES if issubclass(kind, each))
        return list(enumerate(islice(base.__iter__(value), most)))
    if kind is FunctionType:
        names = ["__closure__", "__defaults__", "__kwdefaults__"]
    elif kind is MethodType:
        names = ["__self__", "__func__"]
    elif kind is partial:
        names = ["func", "args", "keywords"]
    else:
        return [(Attribute(name), each) for name, each in attributes(value).items()]
    return [(Attribute(name), getattr(value, name)) for name in names]


def attributes(value: Any) -> dict[str, Any]:
    """A copy of the object's `__dict__`, with its slots, or a closure cell's contents."""
    found: dict[str, Any] = {}
    with suppress(AttributeError, TypeError):  # a TypeVar has none, whatever its type says
        found.update(object.__getattribute__(value, "__dict__"))
    kind: type = type(value)
    for name, slot in _slots(kind):
        with suppress(AttributeError, ValueError):  # it is empty
            found[name] = slot.__get__(value)
    return found


@cache
def _slots(kind: type) -> list[tuple[str, Any]]:
    if kind is CellType:
        return [("cell_contents", vars(kind)["cell_contents"])]
    classes = (vars(each) for each in kind.__mro__ if "__slots__" in vars(each))
    return [item for each in classes for item in each.items() if _is_slot(item[1])]


def _is_slot(descriptor: object) -> bool:
    return type(descriptor) is MemberDescriptorType


def walk(
    roots: Mapping[str, Any], members_of: Members = members, limit: float = 2000, depth: int = 100
) -> Iterator[Found]:
    """Yield each object that the roots lead to, once, the nearest first.

    It looks inside `limit` objects at most. `members_of` lists what an object holds, and so decides
    where the walk goes.
    """
    waiting = deque(Found(value, name) for name, value in roots.items())
    seen: dict[int, object] = {}  # holds them, or a temporary's id could come again
    while waiting:
        found = waiting.popleft()
        value = found.value
        if type(value) in _ATOMS or id(value) in seen:
            continue
        seen[id(value)] = value
        yield found
        if len(seen) <= limit and found.depth < depth:
            waiting += (Found(each, key, found, found.depth + 1) for key, each in members_of(value))


def tensors_inside(value: object, limit: int = 200) -> list[Tensor]:
    """The tensors that an object holds as its data, and not through a model or a library."""
    values = (found.value for found in walk({"": value}, _data_members, limit))
    return [each for each in values if issubclass(type(each), Tensor)]


def _data_members(value: object) -> Iterable[tuple[object, Any]]:
    is_end = issubclass(type(value), (Tensor, type, ModuleType, FrameType, *STATEFUL))
    return () if is_end else members(value)
