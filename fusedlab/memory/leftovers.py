"""Take back each fake tensor that a function stores, as in `self.state = output.detach()`.

Whatever else it changes in the program's own objects stays changed, such as a count of its steps.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from torch._subclasses.fake_tensor import FakeTensor

from fusedlab.memory.packed import tensors_inside
from fusedlab.observe.interrupts import interrupt_safe
from fusedlab.observe.snapshot import STATEFUL

_MOST_OBJECTS, _MOST_MEMBERS = 10_000, 500  # a data set may be among them
_EMPTY = object()


@interrupt_safe
def leaving_no_fakes(run: Callable[[], object]) -> Iterator[None]:
    repairs = list(_repairs_for(run))
    try:
        yield
    finally:
        for repair in repairs:
            repair()


def _repairs_for(run: object) -> Iterator[Callable[[], None]]:
    """One for each place within the function's reach, the nearest first."""
    queue: list[Any] = [run]
    seen = set()
    for item in islice(queue, _MOST_OBJECTS):
        kind = type(item)
        if id(item) in seen or issubclass(kind, ModuleType):
            continue
        seen.add(id(item))
        if issubclass(kind, dict):
            yield partial(_repair_dict, item, dict(dict.items(item)))
        elif issubclass(kind, (list, deque)):
            yield partial(_repair_sequence, item, list(item))
        elif kind is CellType:
            yield partial(_repair_cell, item, _content(item))
        elif kind is FunctionType and id(item.__globals__) not in seen:
            seen.add(id(item.__globals__))
            yield partial(_repair_dict, item.__globals__, dict(item.__globals__))
        elif issubclass(kind, type) or hasattr(kind, "__slots__"):
            yield partial(_repair_attributes, item, _fixed_attributes(item))
        queue += islice(_members(item), _MOST_MEMBERS)


def _members(item: Any) -> Iterable[Any]:
    kind = type(item)
    if issubclass(kind, dict):
        return dict.values(item)
    if issubclass(kind, (list, tuple, deque)):
        return item
    if kind is CellType:
        return [_content(item)]
    if kind is partial:
        return [item.func, item.args, item.keywords]
    if kind is MethodType:
        return [item.__self__, item.__func__]
    if kind is FunctionType:
        named = map(item.__globals__.get, _names_in(item.__code__))
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, *named]
    if issubclass(kind, type):  # its data, but not its methods, which lead all over a library
        return [*item.__bases__, *(each for each in vars(item).values() if not callable(each))]
    if issubclass(kind, STATEFUL):  # the sandbox looks after what is in these
        return [kind]
    return [kind, *_fixed_attributes(item).values(), *([vars(item)] if kind.__dictoffset__ else [])]


def _fixed_attributes(item: object) -> dict[str, Any]:
    """Those that no dict of ours could put back: a class's own, and an object's slots."""
    if issubclass(type(item), type):
        return dict(vars(item))
    state = object.__getstate__(item) if hasattr(type(item), "__slots__") else None
    return state[1] if isinstance(state, tuple) else {}


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _EMPTY


def _has_fake(value: object) -> bool:
    return any(isinstance(tensor, FakeTensor) for tensor in tensors_inside(value))


def _keys_to_new_fakes(now: dict[Any, Any], before: dict[Any, Any]) -> list[Any]:
    items = list(dict.items(now))
    return [
        key for key, value in items if value is not before.get(key, _EMPTY) and _has_fake(value)
    ]


def _repair_dict(place: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in _keys_to_new_fakes(place, before):
        if key in before:
            place[key] = before[key]
        else:
            del place[key]


def _repair_attributes(owner: object, before: dict[str, Any]) -> None:
    for name in _keys_to_new_fakes(_fixed_attributes(owner), before):
        if name in before:
            setattr(owner, name, before[name])
        else:
            delattr(owner, name)


def _repair_sequence(place: list[Any] | deque[Any], before: list[Any]) -> None:
    old = set(map(id, before))
    if any(id(item) not in old and _has_fake(item) for item in list(place)):
        place.clear()
        place.extend(before)


def _repair_cell(cell: CellType, before: object) -> None:
    if (value := _content(cell)) is not before and _has_fake(value):
        if before is _EMPTY:
            del cell.cell_contents
        else:
            cell.cell_contents = before
