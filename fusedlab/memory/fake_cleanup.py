"""No fake tensor outlives `estimate` unnoticed.

1. Each place that the function can reach is copied first. Where it then stores a fake tensor, as in
   `state = output.detach()`, the old value is put back. Its other changes stay, such as a count.
2. A `functools` cache that holds a fake tensor is cleared.
3. Any that is still alive gives a warning, and raises an error when it is used (`fake.py`).
"""

import functools
import gc
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn
from torch._subclasses.fake_tensor import FakeTensor

from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.objects import STATEFUL, attributes, members, tensors_inside, walk
from fusedlab.observe.places import Owner, owner_of

_MOST_OBJECTS = 20_000  # a data set may be among them
_MISSING = object()
_CACHE = type(functools.cache(len))


def within_reach(run: Callable[[], object]) -> list[Any]:
    """The objects that the function leads to, and those of the hooks that run for all modules."""
    roots = {name: each for name, each in vars(nn.modules.module).items() if name.endswith("hooks")}
    return [found.value for found in walk({"": run, **roots}, _leads_to, _MOST_OBJECTS)]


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


def has_fake(value: object, limit: int = 200) -> bool:
    return any(isinstance(tensor, FakeTensor) for tensor in tensors_inside(value, limit))


def _leads_to(value: Any) -> Iterable[tuple[object, Any]]:
    """Data, and the user's code. A library's methods and modules would lead all over it."""
    kind = type(value)
    if issubclass(kind, (type, ModuleType)):
        is_users = _is_users(sys.modules.get(value.__module__) if issubclass(kind, type) else value)
        data = [(k, v) for k, v in attributes(value).items() if is_users or not callable(v)]
        if issubclass(kind, type):
            return [*data, ("__bases__", value.__bases__)]
        return data if is_users else ()
    found = list(members(value))
    if kind is FunctionType:
        return found + [(name, value.__globals__.get(name)) for name in _names_in(value.__code__)]
    if issubclass(kind, STATEFUL):  # most of a module's attributes are empty tables of hooks
        found = [(k, v) for k, v in found if not (issubclass(type(v), (dict, set)) and not v)]
    return [*found, ("__class__", kind)]


def _is_users(module: object) -> bool:
    """A notebook's `__main__` has no file."""
    names = attributes(module)
    file = names.get("__file__")
    return owner_of(file) is Owner.USER if file else names.get("__name__") == "__main__"


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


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
