"""No fake tensor outlives `estimate` unnoticed.

1. Each place that the function can reach is copied first. Where it then stores a fake tensor, as in
   `state = output.detach()`, the old value is put back. Its other changes stay, such as a count.
2. A `functools` cache that holds a fake tensor is cleared.
3. Any that is still alive gives a warning, and raises an error when it is used (`fake.py`).
"""

import functools
import gc
import random
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.objects import STATEFUL, attributes, members, tensors_inside

_MISSING = object()
_CACHE = type(functools.cache(len))


@interrupt_safe
def leaving_no_fakes(reached: list[Any], any_alive: Callable[[], bool]) -> Iterator[None]:
    places = {id(place): place for each in reached for place in _places_in(each)}
    before = [(place, _contents(place)) for place in places.values()]
    try:
        yield
    finally:
        for place, contents in before:
            _put_back(place, contents)
        if any_alive():
            _clear_caches()
    if any_alive():
        gc.collect()
    if any_alive():
        warnings.warn(
            "the function stored a fake tensor where estimate could not take it back. Using it "
            "raises an error, so clear that cache or list, or build the object again.",
            RuntimeWarning,
            stacklevel=7,
        )


@contextmanager
def keeping_generators(reached: list[Any]) -> Iterator[None]:
    """The program's own random generators. The sandbox has the global ones."""
    with ExitStack() as stack:
        for each in reached:
            kind = type(each)
            if issubclass(kind, np.random.Generator):
                stack.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
            elif issubclass(kind, (torch.Generator, np.random.RandomState)):
                stack.callback(each.set_state, each.get_state())
            elif kind is random.Random:
                stack.callback(each.setstate, each.getstate())
        yield


def has_fake(value: object, limit: int = 200) -> bool:
    return any(isinstance(tensor, FakeTensor) for tensor in tensors_inside(value, limit))


def _places_in(value: Any) -> list[Any]:
    if type(value) is FunctionType:
        return [value, value.__globals__]
    return [] if issubclass(type(value), (tuple, *STATEFUL)) else [value]  # the sandbox has those


def _contents(place: Any) -> Any:
    if issubclass(type(place), (list, deque, set)):
        return [item for _, item in members(place, None)]
    return dict(dict.items(place)) if issubclass(type(place), dict) else attributes(place)


def _put_back(place: Any, before: Any) -> None:
    now = _contents(place)
    if isinstance(before, list):
        old = set(map(id, before))
        if any(id(item) not in old and has_fake(item) for item in now):
            place.clear()
            (place.update if isinstance(place, set) else place.extend)(before)
        return
    assign: Callable[..., None] = object.__setattr__  # which a frozen dataclass allows
    delete: Callable[..., None] = object.__delattr__
    if issubclass(type(place), dict):
        assign, delete = type(place).__setitem__, type(place).__delitem__
    elif issubclass(type(place), (type, ModuleType)):
        assign, delete = setattr, delattr
    for key, value in now.items():
        if value is not before.get(key, _MISSING) and has_fake(value):
            if key in before:
                assign(place, key, before[key])
            else:
                delete(place, key)


def _clear_caches() -> None:
    caches: list[Any] = [each for each in gc.get_objects() if type(each) is _CACHE]
    for cache in caches:
        if cache.cache_info().currsize and any(map(has_fake, _entries(cache))):
            cache.cache_clear()


def _entries(cache: Any) -> Iterator[object]:
    """Its keys and results. An unbounded cache has them in a dict, and a bounded one by itself."""
    for each in gc.get_referents(cache):
        if type(each) is dict and each is not vars(cache):
            yield from each.items()
        elif type(each) is not FunctionType:
            yield each
