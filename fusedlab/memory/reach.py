"""What a function leads to before it runs: objects, and the graphs that their tensors hold."""

import sys
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, UntypedStorage, nn

from fusedlab.observe import graph, internals
from fusedlab.observe.internals import Node
from fusedlab.observe.objects import STATEFUL, attributes, members, tensors_inside, walk
from fusedlab.observe.places import is_users_module
from fusedlab.observe.saved_hooks import content_of

_MOST_OBJECTS = 20_000  # a data set may be among them


def within_reach(run: Callable[[], object]) -> list[Any]:
    """The objects that the function leads to, and those of the hooks that run for all modules."""
    roots = {name: each for name, each in vars(nn.modules.module).items() if name.endswith("hooks")}
    return [found.value for found in walk({"": run, **roots}, _leads_to, _MOST_OBJECTS)]


def older_saves(reached: list[Any]) -> list[tuple[UntypedStorage, bool]]:
    """The storages that the graphs of these objects have saved, for `MemoryTrace.add_older`."""
    with internals.no_function_modes():
        ends = graph.nodes_of(each for each in reached if issubclass(type(each), Tensor))
        saved = (t for node in graph.behind(filter(None, ends)) for t in saved_tensors(node))
        return [(each.untyped_storage(), True) for each in saved if internals.has_values(each)]


def saved_tensors(node: Node) -> list[Tensor]:
    """Also what saved-tensor hooks keep in their place."""
    found = []
    for _, saved in graph.saved_by(node):
        found += [saved] if isinstance(saved, Tensor) else tensors_inside(content_of(saved))
    return found


def _leads_to(value: Any) -> Iterable[tuple[object, Any]]:
    """Data, and the user's code. A library's methods and modules would lead all over it."""
    kind = type(value)
    if issubclass(kind, (type, ModuleType)):
        is_users = is_users_module(
            sys.modules.get(value.__module__) if issubclass(kind, type) else value
        )
        data = [(k, v) for k, v in attributes(value).items() if is_users or not callable(v)]
        if issubclass(kind, type):
            return [*data, ("__bases__", value.__bases__)]
        return data if is_users else ()
    found = list(members(value, _MOST_OBJECTS))
    if kind is FunctionType:
        return found + [(name, value.__globals__.get(name)) for name in _names_in(value.__code__)]
    if issubclass(kind, STATEFUL):  # most of a module's attributes are empty tables of hooks
        found = [(k, v) for k, v in found if not (issubclass(type(v), (dict, set)) and not v)]
    return [*found, ("__class__", kind)]


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]
