"""A notebook's variables in a form that two processes can compare.

Plain data, such as a number or a dict of settings, is kept whole. Of anything else only the kind is
kept: a tensor's shape, type and storage, and not its values, which depend on random draws.
"""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedlab.observe import internals
from fusedlab.observe.objects import Attribute, Found, members, walk
from fusedlab.observe.variables import state_in

_ATOMS = (bool, int, float, complex, str, bytes, type(None))
_MOST_OBJECTS, _MOST_ITEMS = 20_000, 1_000


class Plain(NamedTuple):
    value: Any


State = dict[str, Plain | str]  # by path, such as `model.head.training`


def state_of(namespace: dict[str, Any], names: Iterable[str]) -> State:
    storages: dict[int, int] = {}
    state: State = {}
    for found in _places(namespace, names):
        value = found.value
        if _is_plain(value):
            state[found.path] = Plain(copy.deepcopy(value))
        elif isinstance(value, Tensor):
            storage = storages.setdefault(id(internals.storage_of(value)), len(storages))
            kind = value.dtype, list(value.shape), value.requires_grad, value.device.type
            state[found.path] = f"{kind} in storage {storage}"
        else:
            state[found.path] = type(value).__qualname__
    return state


def corrections(kernel: State, replay: State) -> dict[str, Any] | str:
    """The plain values that the replay has to be given, or else the path of what differs."""
    values = {}
    for path in {**kernel, **replay}:
        wanted, found = kernel.get(path), replay.get(path)
        if repr(wanted) != repr(found):  # NaN equals itself that way
            is_missing_name = found is None and path.isidentifier()
            if not (isinstance(wanted, Plain) and (isinstance(found, Plain) or is_missing_name)):
                return path
            values[path] = wanted.value
    return values


def correct(namespace: dict[str, Any], names: Iterable[str], values: dict[str, Any]) -> None:
    """Give the replay's variables these values. Containers change in place, as others hold them."""
    for found in list(_places(namespace, names)):
        if found.path not in values:
            continue
        old, new = found.value, values[found.path]
        holder: Any = found.parent.value if found.parent else namespace
        if type(old) is type(new) is list:
            old[:] = new
        elif type(old) is type(new) and type(old) in (dict, set):
            old.clear()
            old.update(new)
        elif isinstance(found.key, Attribute):
            object.__setattr__(holder, found.key, new)
        elif isinstance(found.key, _Position):
            holder[list(holder)[found.key]] = new
        else:
            holder[found.key] = new
    namespace.update({name: values[name] for name in values.keys() & {*names} - namespace.keys()})


def sharing_memory(namespace: dict[str, Any], names: set[str]) -> set[str]:
    """The other variables that would see a write to one of these."""

    def storages(names: Iterable[str]) -> set[int]:
        values = (each.value for each in _places(namespace, names))
        return {id(internals.storage_of(each)) for each in values if isinstance(each, Tensor)}

    ours = storages(names) - {id(None)}
    return {name for name in namespace.keys() - names if ours & storages([name])}


class _Position(int):
    """Stands for a dict's key that means nothing in another process, such as an `id`."""


def _places(namespace: dict[str, Any], names: Iterable[str]) -> Iterator[Found]:
    roots = {name: namespace[name] for name in sorted(names) if name in namespace}
    yield from (Found(value, name) for name, value in roots.items())
    for holder in walk(roots, _members, _MOST_OBJECTS):
        yield from (Found(value, key, holder) for key, value in _members(holder.value))


def _members(value: Any) -> Iterable[tuple[object, Any]]:
    if _is_plain(value):
        return ()
    found = members(value) if issubclass(type(value), nn.Module) else state_in(value)
    if not issubclass(type(value), dict):
        return found
    return [(k if type(k) is str else _Position(at), v) for at, (k, v) in enumerate(found)]


def _is_plain(value: Any, depth: int = 4) -> bool:
    if type(value) in _ATOMS:
        return True
    if not depth or type(value) not in (list, tuple, set, dict) or len(value) > _MOST_ITEMS:
        return False
    items = [*value, *value.values()] if type(value) is dict else value
    return all(_is_plain(each, depth - 1) for each in items)
