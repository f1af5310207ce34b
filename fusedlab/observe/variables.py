"""The user's own name for a tensor, from the frames that are running."""

import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import chain, islice
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from fusedlab.observe import internals
from fusedlab.observe.places import Owner, Place, SourceLine, owner_of
from fusedlab.observe.syntax import names_in, names_in_next_step

_ITEMS = 256  # that are looked at, at each end of a container
_FRAMES = 3
_OBJECTS = 2000  # that are opened in search of one tensor
_MODULE_FIELDS = frozenset(vars(nn.Module()))


class Holding(Enum):
    TENSOR = auto()
    TUPLE = auto()  # of tensors only
    LIST = auto()
    DICT = auto()
    TUPLES = auto()  # a list of them, as for the layers of an LSTM
    NESTED = auto()


_OF_TENSORS = {tuple: Holding.TUPLE, list: Holding.LIST, dict: Holding.DICT}


class Variable(NamedTuple):
    name: str  # such as "h", "self.cache" or "batch['x']"
    holding: Holding
    line: SourceLine  # that its frame was running


@dataclass
class Owners:
    """The modules and tensors that some weights belong to, as code."""

    names: list[str] = field(default_factory=list)
    parameters: list[str] = field(default_factory=list)
    clearing: list[str] = field(default_factory=list)  # statements that drop their gradients
    is_complete: bool = False


def variable_name(base: Tensor) -> str | None:
    """A variable that holds this tensor or a view of it, in the innermost frames of the user's."""
    for frame in islice(_user_frames(), _FRAMES):
        tensors = {n: t for n, t in _variables(frame).items() if issubclass(type(t), Tensor)}
        views = (name for name, t in tensors.items() if internals.base_of(t) is base)
        if name := min(views, key=lambda name: tensors[name] is not base, default=None):
            return name
    return None


def variables_holding(
    is_it: Callable[[Tensor], bool], place: Place, frame: FrameType | None = None
) -> list[Variable]:
    """One for each frame on the way to the place that has one, the innermost first."""
    found = []
    for line, each in zip((place, *place.callers), _user_frames(frame), strict=False):
        used = names_in(line)
        variables = _in_reach(each, used)
        for search in (_with_members, _deep_in):
            held = [
                Variable(name, holding, line)
                for name, value in search(variables)
                if (holding := _holding(value, is_it))
            ]
            if held:
                found.append(min(held, key=lambda v: (v.name not in used, v.holding.value)))
                break
    return found


def weights_stepped_next(place: Place, frame: FrameType) -> set[int]:
    """By id, those of the optimizer in the first `step` call below the place or below a caller."""
    for line, each in zip((place, *place.callers), _user_frames(frame), strict=False):
        if names := names_in_next_step(line):
            values = (value for name, value in _deep_in(_in_reach(each, names)) if name in names)
            optimizers = (value for value in values if issubclass(type(value), Optimizer))
            return set(chain.from_iterable(map(_weights_in, optimizers)))
    return set()


def weights_of_optimizers(frame: FrameType) -> list[set[int]]:
    """By id, those of each optimizer that the running frames can reach."""
    values = (value for each in _user_frames(frame) for _, value in _deep_in(_variables(each)))
    optimizers = {id(value): value for value in values if issubclass(type(value), Optimizer)}
    return list(map(_weights_in, optimizers.values()))


def _weights_in(optimizer: Optimizer) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group["params"]}


def owners_of(
    weights: Mapping[int, Tensor], among: Mapping[int, Tensor], frame: FrameType
) -> Owners:
    """The fewest names for these weights that take in no other from `among`. Both go by id."""
    owners, left = Owners(), set(weights)
    variables = chain.from_iterable(_variables(each).items() for each in _user_frames(frame))
    waiting = deque(item for item in _with_members(dict(variables)) if _has_weights(item[1]))
    while waiting and left:
        name, value = waiting.popleft()
        is_module = isinstance(value, nn.Module)
        own = set(map(id, value.parameters() if is_module else [value])) & among.keys()
        if own & left and own <= weights.keys():
            left -= own
            owners.names.append(name)
            owners.parameters.append(f"*{name}.parameters()" if is_module else name)
            owners.clearing.append(f"{name}.zero_grad()" if is_module else f"{name}.grad = None")
        elif own & left:
            for key, member in chain(value.named_children(), value.named_parameters(recurse=False)):
                waiting.append((_path(name, key), member))
    owners.is_complete = not left
    return owners


def _has_weights(value: object) -> bool:
    return issubclass(type(value), (nn.Module, Tensor))


def _holding(value: Any, is_it: Callable[[Tensor], bool], depth: int = 2) -> Holding | None:
    kind = type(value)
    if issubclass(kind, Tensor):
        return Holding.TENSOR if is_it(value) else None
    if not depth or not (kind is dict or issubclass(kind, (tuple, list, deque))):
        return None
    value = value.values() if kind is dict else value
    items = [*islice(value, _ITEMS), *islice(reversed(value), _ITEMS)]
    if not any(_holding(item, is_it, depth - 1) for item in items):
        return None
    if _are_tensors(items):
        return _OF_TENSORS.get(kind, Holding.NESTED)
    if kind is list and all(type(item) is tuple and _are_tensors(item) for item in items):
        return Holding.TUPLES
    return None if kind is dict else Holding.NESTED  # a dict's items have names of their own


def _are_tensors(items: Iterable[object]) -> bool:
    return all(issubclass(type(item), Tensor) for item in items)


def _with_members(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The variables, and then the items of the dicts and the attributes of the objects."""
    yield from variables.items()
    for name, value in variables.items():
        yield from _members(name, value)


def _deep_in(variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Such as `net.layers[0].state` or `agent.memory['h']`, the shortest first."""
    waiting, seen = deque(variables.items()), set[int]()
    while waiting and len(seen) < _OBJECTS:
        name, value = waiting.popleft()
        yield name, value
        if id(value) not in seen and _may_hold_state(value):
            seen.add(id(value))
            waiting += chain(_members(name, value), _layers(name, value))


def _may_hold_state(value: object) -> bool:
    kind = type(value)
    if kind in (dict, list, SimpleNamespace) or issubclass(kind, nn.Module):
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return owner_of(file) is Owner.USER if file else kind.__module__ not in sys.stdlib_module_names


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is dict:
        items = islice(value.items(), _ITEMS)
        yield from ((f"{name}[{key!r}]", item) for key, item in items if type(key) in (str, int))
    elif not issubclass(type(value), (type, ModuleType, Tensor)):
        members = dict(getattr(value, "__dict__", {}))
        if issubclass(type(value), nn.Module):
            members = {key: each for key, each in members.items() if key not in _MODULE_FIELDS}
            members |= value.named_buffers(recurse=False)
        yield from ((f"{name}.{key}", member) for key, member in members.items())


def _layers(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if issubclass(type(value), nn.Module):
        yield from ((_path(name, key), child) for key, child in value.named_children())
    elif type(value) is list:
        for at, item in enumerate(value[:_ITEMS]):
            if type(item) is not list and _may_hold_state(item):  # and not a dataset's rows
                yield f"{name}[{at}]", item


def _path(name: str, key: str) -> str:
    return f"{name}[{key}]" if key.isdigit() else f"{name}.{key}"


def _user_frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    frame = frame or sys._getframe()
    while frame is not None:
        if owner_of(frame.f_code.co_filename) is Owner.USER:
            yield frame
        frame = frame.f_back


def _in_reach(frame: FrameType, used: set[str]) -> dict[str, Any]:
    """The frame's variables, and the globals behind the names that it uses."""
    roots = {name.partition(".")[0].partition("[")[0] for name in used} & frame.f_globals.keys()
    return {name: frame.f_globals[name] for name in sorted(roots)} | _variables(frame)


def _variables(frame: FrameType) -> dict[str, Any]:
    variables: Any = frame.f_locals
    public = {name: value for name, value in variables.items() if name[0] != "_"}
    # Before Python 3.13, `f_locals` is a copy that stays on the frame, and would keep them alive.
    is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and frame.f_trace is None:  # a tracer writes the copy back
        variables.clear()
    return public
