"""The user's own name for a tensor, from the frames that are running."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedlab.observe import internals
from fusedlab.observe.objects import SEQUENCES, Attribute, Found, members, walk
from fusedlab.observe.places import Owner, Place, SourceLine, owner_of
from fusedlab.observe.syntax import names_in

_ITEMS = 256  # how many items are searched at each end of a long list
_FRAMES = 3
_MODULE_FIELDS = frozenset(vars(nn.Module()))


class Variable(NamedTuple):
    name: str  # such as "h", "self.cache" or "batch['x']"
    line: SourceLine  # the line that its frame was running


def variable_name(base: Tensor) -> str | None:
    """A variable that holds this tensor or a view of it, in the innermost frames of the user's."""
    for frame in islice(user_frames(), _FRAMES):
        tensors = {n: t for n, t in variables_of(frame).items() if issubclass(type(t), Tensor)}
        views = (name for name, t in tensors.items() if internals.base_of(t) is base)
        if name := min(views, key=lambda name: tensors[name] is not base, default=None):
            return name
    return None


def variables_holding(
    is_it: Callable[[Tensor], bool], place: Place, frame: FrameType | None = None
) -> list[Variable]:
    """A variable for a tensor that passes `is_it`, from each frame that has one, inner first."""
    found = []
    for line, each in zip((place, *place.callers), user_frames(frame), strict=False):
        used = names_in(line)
        names = _names_for(is_it, _in_reach(each, used))
        if name := min(names, key=lambda name: name not in used, default=None):
            found.append(Variable(name, line))
    return found


def _names_for(is_it: Callable[[Tensor], bool], variables: dict[str, Any]) -> Iterator[str]:
    """Yield the paths to the tensors that pass `is_it`, the shortest first.

    An item of a list gets the list's name. An item of a dict gets its own, and then the dict's.
    """
    # The walk gives each object once, and a tensor may have several names.
    places = [Found(value, name) for name, value in variables.items()]
    for holder in walk(variables, state_in):
        places += (Found(value, key, holder) for key, value in state_in(holder.value))
    for place in places:
        if issubclass(type(place.value), Tensor) and is_it(place.value):
            while place.parent and issubclass(type(place.parent.value), SEQUENCES):
                place = place.parent
            yield place.path
            if place.parent and type(place.parent.value) is dict:
                yield place.parent.path


def state_in(value: Any) -> Iterable[tuple[object, Any]]:
    """The members in which the user's code may keep state, under the keys that it would use."""
    kind = type(value)
    if issubclass(kind, nn.Module):
        own = [item for item in members(value) if item[0] not in _MODULE_FIELDS]
        layers = (*value.named_children(), *value.named_buffers(recurse=False))
        return own + [(int(key) if key.isdigit() else Attribute(key), each) for key, each in layers]
    if kind is list and len(value) > 2 * _ITEMS:
        return [(at, value[at]) for at in range(-_ITEMS, _ITEMS)]
    is_container = issubclass(kind, (dict, SimpleNamespace, *SEQUENCES))
    return members(value) if is_container or _is_the_users(kind) else ()


def _is_the_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return owner_of(file) is Owner.USER if file else kind.__module__ not in sys.stdlib_module_names


def user_frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    frame = frame or sys._getframe()
    while frame is not None:
        if owner_of(frame.f_code.co_filename) is Owner.USER:
            yield frame
        frame = frame.f_back


def _in_reach(frame: FrameType, used: set[str]) -> dict[str, Any]:
    """The frame's variables, and the globals behind the names that it uses."""
    roots = {name.partition(".")[0].partition("[")[0] for name in used} & frame.f_globals.keys()
    return {name: frame.f_globals[name] for name in sorted(roots)} | variables_of(frame)


def variables_of(frame: FrameType) -> dict[str, Any]:
    variables: Any = frame.f_locals
    public = {name: value for name, value in variables.items() if name[0] != "_"}
    # Before Python 3.13, `f_locals` is a copy that stays on the frame, and would keep them alive.
    is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and frame.f_trace is None:  # a tracer writes the copy back
        variables.clear()
    return public
