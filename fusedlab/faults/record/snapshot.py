"""Take a picture of the live graph. It holds no tensor and no node, so it changes no lifetime."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fusedlab.faults.graph import Graph, GraphNode, Name, Saved, SaveState, Storage, Values
from fusedlab.faults.record.nodes import Nodes
from fusedlab.faults.record.saves import Keeper, Save
from fusedlab.observe import graph, internals
from fusedlab.observe.internals import Node

MAX_VALUES = 12
_NEAR = 5  # nodes in the picture of a finding


class _Known(NamedTuple):
    """A storage, as the first tensor that was seen on it reads it."""

    number: int
    counter: Tensor | None
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclass
class _Seen:
    number: int
    slots: dict[str, None] = field(default_factory=dict)  # a node forgets those that it has freed
    has_freed: bool = False


class Camera:
    """A node or a storage has the same number in all the pictures of one camera."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes, self._numbers, self._mark = nodes, count(), object()
        self._known = weakref.WeakKeyDictionary[UntypedStorage, _Known]()
        self._in_view: dict[int, Storage] = {}

    def number(self, node: Node) -> int:
        return self._seen(node).number

    def note_freed(self, node: Node) -> None:
        """It has run in a pass that does not keep the graph. The ledger hears of that later."""
        self._seen(node).has_freed = True

    def take(self, nodes: Sequence[Node], variables: Mapping[str, Tensor], total: int) -> Graph:
        """The nodes are some of `total`."""
        self._in_view = {}
        names = [name for text, t in variables.items() if (name := self._name(text, t))]
        drawn = [self._node(node, variables) for node in nodes]
        storages = tuple(self._in_view[number] for number in sorted(self._in_view))
        return Graph(tuple(drawn), storages, tuple(names), total - len(nodes))

    def around(self, roots: list[Node], save_event: int | None) -> Graph | None:
        """The nodes near the one that made this save, with the ledger's names for its storages."""
        every = graph.in_order(roots)
        for node in every:
            if any(save.event.number == save_event for save in self._nodes.saves_of(node)):
                near = graph.nearest(every, node, _NEAR)
                picture = self.take(near, {}, len(every))
                return replace(picture, names=tuple(dict.fromkeys(self._labels(near))))
        return None

    def _labels(self, nodes: list[Node]) -> Iterator[Name]:
        for save in (save for node in nodes for save in self._nodes.saves_of(node)):
            if (storage := save.account.storage()) is not None and storage in self._known:
                yield Name(save.event.tensor or "", self._known[storage].number)

    def _seen(self, node: Node) -> _Seen:
        if self._mark not in node.metadata:
            node.metadata[self._mark] = _Seen(next(self._numbers))
        return node.metadata[self._mark]

    def _name(self, text: str, tensor: Tensor) -> Name | None:
        if (box := self._storage_of(tensor)) is None:
            return None
        remarks = []
        if tensor.numel() != box.values.length or not tensor.is_contiguous():
            layout = f"size {list(tensor.shape)}, stride {list(tensor.stride())}"
            remarks.append(layout + f", offset {tensor.storage_offset()}")
        if (version := internals.version(tensor)) != box.version:
            remarks.append(f"own counter: v{version}")
        node = next(iter(graph.nodes_of([tensor])), None)
        return Name(text, box.number, node and self.number(node), "; ".join(remarks))

    def _node(self, node: Node, variables: Mapping[str, Tensor]) -> GraphNode:
        seen = self._seen(node)
        now = {slot: self._held(slot, data) for slot, data in graph.saved_by(node)}
        for save in self._nodes.saves_of(node):
            is_freed = save.kept_by is not Keeper.CTX and (seen.has_freed or save.is_freed)
            seen.slots[slot := save.slot or ""] = None
            if not is_freed:
                now[slot] = self._booked(save)
        seen.slots |= dict.fromkeys(now)
        saves = tuple(now.get(slot, Saved(slot, SaveState.FREED)) for slot in seen.slots)
        earlier = tuple(each and self.number(each) for each, _ in node.next_functions)
        drawn = GraphNode(seen.number, graph.node_name(node), earlier, saves)
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            name = next((text for text, tensor in variables.items() if tensor is leaf), "a leaf")
            return replace(drawn, leaf=name, leaf_grad=values_of(leaf.grad))
        return drawn

    def _held(self, slot: str, data: object) -> Saved:
        """The ledger does not book what nobody can write, such as dropout's noise."""
        if not isinstance(data, Tensor) or not internals.has_values(data):
            return Saved(slot, SaveState.HELD)
        if data.dim() == 0 and data.untyped_storage() not in self._known:  # the 2 in `x * 2`
            return Saved(slot, SaveState.HELD, constant=_numbers(data)[0])
        box = self._storage_of(data)
        return Saved(slot, SaveState.HELD, box.number if box else None, internals.version(data))

    def _booked(self, save: Save) -> Saved:
        slot, storage = save.slot or "", save.account.storage()
        state = SaveState.CHANGED if save.changed_by else SaveState.HELD
        if save.will_raise():
            state = SaveState.OVERWRITTEN
        if storage is None or save.counter is None or not internals.has_values(save.counter):
            return Saved(slot, state, None, save.event.version)
        box = self._storage(storage, save.counter, save.shape)
        return Saved(slot, state, box.number, save.event.version)

    def _storage_of(self, tensor: Tensor) -> Storage | None:
        if not internals.has_values(tensor):
            return None
        return self._storage(tensor.untyped_storage(), tensor, internals.base_of(tensor).shape)

    def _storage(self, storage: UntypedStorage, like: Tensor, shape: Sequence[int]) -> Storage:
        if storage not in self._known:
            counter = internals.counter_of(like)
            self._known[storage] = _Known(next(self._numbers), counter, like.dtype, tuple(shape))
        number, counter, dtype, shape = self._known[storage]
        flat = torch.empty(0, dtype=dtype, device=storage.device).set_(storage)
        version = None if counter is None else internals.version(counter)
        values = Values(_numbers(flat), len(flat))
        self._in_view[number] = Storage(number, version, values, shape[-1] if shape else 1)
        return self._in_view[number]


def values_of(tensor: Tensor | None) -> Values | None:
    if tensor is None or not internals.has_values(tensor):
        return None
    return Values(_numbers(tensor), tensor.numel())


def _numbers(tensor: Tensor) -> tuple[float, ...]:
    return tuple(tensor.detach().flatten()[:MAX_VALUES].tolist())
