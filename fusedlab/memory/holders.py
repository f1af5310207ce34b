"""Who holds each live storage and node, by the user's own name for it.

1. The walk starts from the user's variables. Libraries' come second, as they take longer.
2. A node belongs to the tensor that is the fewest edges from it, but a tensor that is carried from
   step to step comes first. So a hidden state is named, and not the loss that came from it.
3. The holder is the innermost object that has the tensors of most steps: a list, not its item.
   But if each step adds a hook, it is the table of hooks, and a tuple stands for its tensors.
"""

import gc
import sys
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, UntypedStorage, nn

from fusedlab.memory.growth import GrowthRecorder
from fusedlab.memory.reach import saved_tensors
from fusedlab.memory.sites import LiveNode, LiveStorage, Site
from fusedlab.observe import graph, internals
from fusedlab.observe.internals import Node
from fusedlab.observe.objects import SEQUENCES, Attribute, Found, attributes, members, walk
from fusedlab.observe.places import Owner, is_users_module, owner_of
from fusedlab.observe.variables import state_in, variables_of

StorageOrNode = LiveStorage | LiveNode
_MOST_OBJECTS = 300_000
_MOST_STEPS = 0.75  # rule 3
_FEWEST_RUNS = 3  # that growth spans. A variable from the last step spans two.
_HIDDEN = object()  # the key of a member for which Python has no syntax, such as a cache's entry
_BASE = object()  # the key of what a NumPy array views
_OF_IPYTHON = ("get_ipython", "exit", "quit")
_TOOLS = tuple(f"fusedlab.{name}" for name in ("memory", "observe", "cli", "magic", "autofix"))
_TENSOR_FIELDS = ("grad", "_backward_hooks", "_post_accumulate_grad_hooks")


@dataclass(frozen=True, eq=False)
class Root:
    """A variable. Those of two functions may have the same name."""

    name: str
    scope: CodeType | dict[str, Any]  # a function, or a module's globals

    def __str__(self) -> str:
        return self.name


class Route(NamedTuple):
    """The tensor through which something is held."""

    found: Found
    is_in_graph: bool
    covered: int = 0  # the bytes of all the tensors and arrays that view its storage


@dataclass(eq=False)
class HeldSet:
    """What one holder has. With no `holder`, no Python object leads to it."""

    holder: Found | None
    example: Found | None = None  # the way to one of its tensors
    members: defaultdict[Site, list[StorageOrNode]] = field(
        default_factory=lambda: defaultdict(list)
    )
    graph_bytes: int = 0  # held through nodes
    view_bytes: int = 0  # of the storages that it holds directly, what its tensors do not cover

    def add(self, live: StorageOrNode, route: Route | None) -> None:
        self.members[live.site].append(live)
        if route and (self.example is None or route.is_in_graph):
            self.example = route.found
        if route and isinstance(live, LiveStorage):
            if route.is_in_graph:
                self.graph_bytes += live.bytes
            else:
                self.view_bytes += max(live.bytes - route.covered, 0)


def routes_to(
    recorder: GrowthRecorder, frames: list[FrameType], more_roots: dict[Root, object]
) -> dict[StorageOrNode, Route]:
    """Rules 1 and 2. The frames come outermost first."""
    routes: dict[StorageOrNode, Route] = {}
    carried, others = list[tuple[Node, Found]](), list[tuple[Node, Found]]()
    covered = Counter[StorageOrNode]()
    roots: Any = dict(_users_roots(frames)) | more_roots
    for found in walk(roots, _members, _MOST_OBJECTS):
        value, storage = found.value, None
        if issubclass(type(value), Tensor) and not nn.parameter.is_lazy(value):
            storage = internals.storage_of(value)
            for node in filter(None, graph.nodes_of([value])):
                (carried if recorder.is_carried(value, node) else others).append((node, found))
        elif type(value) is UntypedStorage:
            storage = value
        elif hasattr(type(value), "next_functions"):
            others.append((value, found))
        elif issubclass(type(value), np.ndarray):
            storage = _storage_under(value)
        if live := recorder.storages.get(storage):
            routes.setdefault(live, Route(found, False))
            if found.key is not _BASE:  # or only the array that views it is in use
                covered[live] += live.bytes if value is storage else value.nbytes
    routes = {live: route._replace(covered=covered[live]) for live, route in routes.items()}
    seen: set[Node] = set()
    for starts in (carried, others):
        for each, found in _behind(recorder, deque(starts), seen):
            routes.setdefault(each, Route(found, True))
    return routes


def _storage_under(array: Any) -> UntypedStorage | None:
    while issubclass(type(array), np.ndarray):
        array = array.base
    return internals.storage_of(array) if issubclass(type(array), Tensor) else None


def _behind(
    recorder: GrowthRecorder, waiting: deque[tuple[Node, Found]], seen: set[Node]
) -> Iterator[tuple[StorageOrNode, Found]]:
    while waiting:
        node, found = waiting.popleft()
        if node in seen:
            continue
        seen.add(node)
        held = [*saved_tensors(node), *(t for t in [graph.leaf_of(node)] if t is not None)]
        held += [t.grad for t in held if graph.is_leaf(t) and t.grad is not None]
        storages = (recorder.storages.get(internals.storage_of(tensor)) for tensor in held)
        yield from ((each, found) for each in (recorder.record_of(node), *storages) if each)
        earlier = (*(each for each, _ in node.next_functions), *graph.nodes_of(held))
        waiting += ((each, found) for each in earlier if each is not None)


def holders_of(
    site: Site, lives: list[StorageOrNode], routes: dict[StorageOrNode, Route]
) -> dict[StorageOrNode, Found | None]:
    """Rule 3, for one site's storages and nodes. It leaves out the variables of the last step."""
    ways = {live: _way_to(routes[live].found) if live in routes else [] for live in lives}
    runs: defaultdict[int, set[int]] = defaultdict(set)  # by the id of an object on the way
    for live, way in ways.items():
        for key in list(map(id, way)) or [id(None)]:
            runs[key].add(live.run)
    holders: dict[StorageOrNode, Found | None] = {}
    for live, way in ways.items():
        count = len(runs[id(way[0] if way else None)])
        is_latest = isinstance(live, LiveStorage) and live.run >= site.runs - 1
        if count >= _FEWEST_RUNS or (site.extends_itself and is_latest):
            inner = (each for each in reversed(way) if len(runs[id(each)]) >= _MOST_STEPS * count)
            hooks = (each for each in way if is_hook_table(each) and len(each.value) >= count)
            holders[live] = next(hooks, None) or _outside_tuples(next(inner, None))
    own_runs: defaultdict[int, set[int]] = defaultdict(set)
    for live, holder in holders.items():
        own_runs[id(holder)].add(live.run)
    if not site.extends_itself:  # a holder may have the last step's tensors too
        holders = {k: h for k, h in holders.items() if len(own_runs[id(h)]) >= _FEWEST_RUNS}
    parents = Counter(
        id(each.parent) for each in {id(h): h for h in holders.values() if h}.values()
    )
    return {
        live: each.parent if each and each.parent and parents[id(each.parent)] > 2 else each
        for live, each in holders.items()
    }  # such as a dict with an average of each weight


def is_hook_table(found: Found) -> bool:
    return issubclass(type(found.value), dict) and str(found.key).endswith("hooks")


def _outside_tuples(found: Found | None) -> Found | None:
    """An LSTM's `(h, c)` is assigned as one, and to detach either alone would not help."""
    if found and found.parent and type(found.parent.value) is tuple:
        is_fixed = issubclass(type(found.value), (Tensor, tuple))
        return _outside_tuples(found.parent) if is_fixed else found
    return found


def outer_holder(found: Found) -> Found:
    """For a list of everything: the first container on the way, or the first model."""
    kinds = (nn.Module, Tensor, *SEQUENCES)
    way = _way_to(found)
    for each, inner in zip(way, [*way[1:], found], strict=True):
        is_record = isinstance(inner.key, str) and not (
            type(each.value) is dict and len(each.value) > 8
        )
        is_on_model = isinstance(each.value, nn.Module) and not isinstance(
            found.value, nn.Parameter
        )
        if (issubclass(type(each.value), kinds) and not is_on_model) or not is_record:
            return each
    return found


def name_of(found: Found) -> str:
    """Its path, as far as Python has a syntax for it."""
    way = _way_to(found)
    end = next((at for at, each in enumerate(way) if not _has_syntax(each.key)), len(way))
    return way[end - 1].path


def objects_to(found: Found) -> list[Any]:
    return [each.value for each in _way_to(found)]


def _has_syntax(key: object) -> bool:
    if type(key) is tuple:
        return all(map(_has_syntax, key))
    return issubclass(type(key), (Root, str, int, float))


def _way_to(found: Found) -> list[Found]:
    way = [found]
    while way[-1].parent:
        way.append(way[-1].parent)
    return way[::-1]


def root_of(found: Found) -> Any:
    return _way_to(found)[0].key


def called_roots() -> dict[Root, object]:
    """The variables of the libraries' functions that the user is calling, as in `fit(Model())`."""
    return {
        Root(name, frame.f_code): value
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_back and owner_of(frame.f_back.f_code.co_filename) is Owner.USER
        if owner_of(frame.f_code.co_filename) is Owner.LIBRARY
        for name, value in variables_of(frame).items()
    }


def library_roots() -> dict[Root, object]:
    return dict(_globals_of(_modules(are_users=False)))


def _modules(are_users: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, module in list(sys.modules.items()):
        is_skipped = name.partition(".")[0] in ("fusedlab", "builtins")
        is_module = issubclass(type(module), ModuleType) and not is_skipped
        if is_module and is_users_module(module) == are_users:
            yield "" if name == "__main__" else f"{name}.", vars(module)


def _globals_of(scopes: Iterable[tuple[str, dict[str, Any]]]) -> Iterator[tuple[Root, Any]]:
    for prefix, names in scopes:
        for name, value in list(names.items()):
            if not name.startswith("__") and name not in _OF_IPYTHON:
                yield Root(prefix + name, names), value


def _users_roots(frames: list[FrameType]) -> Iterator[tuple[Root, Any]]:
    running = {id(frame.f_globals): ("", frame.f_globals) for frame in frames}
    others = (each for each in _modules(are_users=True) if id(each[1]) not in running)
    yield from _globals_of([*running.values(), *others])
    for frame in frames:
        if frame.f_code.co_name != "<module>":
            yield from ((Root(k, frame.f_code), v) for k, v in variables_of(frame).items())
    hooks = (item for item in vars(nn.modules.module).items() if item[0].endswith("hooks"))
    for name, value in hooks:
        yield Root(f"torch.nn.modules.module.{name}", vars(nn.modules.module)), value


def _members(value: Any) -> Iterable[tuple[object, Any]]:
    """All that an object keeps alive, but no way into a library's code or into this tool."""
    kind = type(value)
    if issubclass(kind, (ModuleType, CodeType)) or str(kind.__module__).startswith(_TOOLS):
        return ()
    if issubclass(kind, type):
        is_users = is_users_module(sys.modules.get(str(value.__module__)))
        return members(value) if is_users else ()
    if issubclass(kind, Tensor):
        has_grad = graph.is_leaf(value) or value.retains_grad
        names = _TENSOR_FIELDS[not has_grad :]
        return [*((Attribute(name), getattr(value, name)) for name in names), *members(value)]
    if issubclass(kind, nn.Module):
        parameters = [(Attribute(name), each) for name, each in internals.own_tensors(value)]
        tables = [
            (key, each)
            for key, each in members(value)
            if type(each) is not set and each is not None
        ]
        return [*state_in(value), *parameters, *tables]
    if issubclass(kind, np.ndarray):
        return [(_BASE, value.base)]
    if kind is FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        closure = [(Attribute(name), attributes(cell).get("cell_contents")) for name, cell in cells]
        return [*closure, *members(value), *((Attribute(k), v) for k, v in vars(value).items())]
    found = list(members(value, None))
    if kind in (list, tuple):
        return found
    # Such as a dict's keys, a generator's variables and the entries of `functools.cache`.
    named = {id(each) for _, each in found}
    hidden = [each for each in gc.get_referents(value) if id(each) not in named]
    return found + [(_HIDDEN, each) for each in hidden if not _is_globals(each)]


def _is_globals(value: object) -> bool:
    return type(value) is dict and "__builtins__" in value
