"""Read the live graph into plain data. That holds no tensor and no node, so it keeps none alive."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fusedlab.faults.graph import (
    Graph,
    GraphName,
    GraphNode,
    GraphSave,
    GraphStorage,
    SaveState,
    TensorValues,
    values_of,
)
from fusedlab.faults.trace import KeptBy, PrivateSave, SaveRecord, Trace
from fusedlab.observe import graph, internals
from fusedlab.observe.internals import Node
from fusedlab.observe.storages import StorageTable

_NEAR = 5  # nodes in the graph of a finding


class _KnownStorage(NamedTuple):
    """A storage, laid out as the first tensor that was seen to cover all of it."""

    number: int
    counter: Tensor | None
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]


@dataclass
class _KnownNode:
    number: int
    slots: dict[str, None] = field(default_factory=dict)  # all seen so far, even if freed since
    private: dict[str, int] = field(default_factory=dict)  # each hidden save's storage number
    is_freed: bool = False


class GraphReader:
    """Reads `Graph`s. A node or a storage has the same number in all those of one reader."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._numbers, self._key = trace, count(), object()
        self._known = StorageTable[_KnownStorage]()
        self._shown: dict[int, GraphStorage] = {}

    def close(self) -> None:
        self._known.clear()

    def number(self, node: Node) -> int:
        return self._known_node(node).number

    def note_freed(self, node: Node) -> None:
        """Note that the node has run and freed its saves. The trace learns that only later."""
        self._known_node(node).is_freed = True

    def read(self, nodes: Sequence[Node], variables: Mapping[str, Tensor], total: int) -> Graph:
        """Read these nodes, out of `total`, and the storages that they or the variables use."""
        self._shown = {}
        names = [name for text, t in variables.items() if (name := self._name(text, t))]
        drawn = [self._node(node, variables) for node in nodes]
        storages = tuple(self._shown[number] for number in sorted(self._shown))
        return Graph(tuple(drawn), storages, tuple(names), total - len(nodes))

    def read_around(self, roots: list[Node], save_event: int | None) -> Graph | None:
        """The nodes near the one that made this save, with the trace's names for the storages."""
        every = graph.in_order(roots)
        for node in every:
            if any(save.event.number == save_event for save in self._trace.saves_of(node)):
                near = graph.nearest(every, node, _NEAR)
                result = self.read(near, {}, len(every))
                return replace(result, names=tuple(dict.fromkeys(self._labels(near))))
        return None

    def _labels(self, nodes: list[Node]) -> Iterator[GraphName]:
        for save in (save for node in nodes for save in self._trace.saves_of(node)):
            if known := self._known.get(save.storage.memory()):
                yield GraphName(save.event.tensor or "", known.number)

    def _known_node(self, node: Node) -> _KnownNode:
        if self._key not in node.metadata:
            node.metadata[self._key] = _KnownNode(next(self._numbers))
        return node.metadata[self._key]

    def _name(self, text: str, tensor: Tensor) -> GraphName | None:
        if not internals.has_values(tensor):
            return None
        storage, remarks = self._storage_of(tensor), []
        known = self._known.get(tensor.untyped_storage())
        assert known is not None
        if (tensor.shape, tensor.stride()) != (known.shape, known.strides):
            remarks.append(f"size {list(tensor.shape)}")
            remarks.append(f"stride {list(tensor.stride())}, offset {tensor.storage_offset()}")
        elif not tensor.is_contiguous():
            remarks.append(f"stride {list(tensor.stride())}")
        if (version := internals.version(tensor)) != storage.version:
            remarks.append(f"own counter: v{version}")
        node = next(iter(graph.nodes_of([tensor])), None)
        return GraphName(text, storage.number, node and self.number(node), tuple(remarks))

    def _node(self, node: Node, variables: Mapping[str, Tensor]) -> GraphNode:
        known, record = self._known_node(node), self._trace.record_of(node)
        private = {each.slot: each for each in record.private} if record else {}
        now = {
            slot: self._untraced(slot, data, slot in private and private[slot].is_copy)
            for slot, data in graph.saved_by(node)
        }
        is_freed = known.is_freed or bool(record and record.is_freed)
        for save in self._trace.saves_of(node):
            known.slots[slot := save.slot or ""] = None
            if save.kept_by is KeptBy.CTX or not is_freed:
                now[slot] = self._traced(save)
        if not is_freed:
            now |= {s: self._hidden(known, each) for s, each in private.items() if s not in now}
        known.slots |= dict.fromkeys(now)
        saves = tuple(now.get(slot, GraphSave(slot, SaveState.FREED)) for slot in known.slots)
        earlier = tuple(each and self.number(each) for each, _ in node.next_functions)
        result = GraphNode(known.number, graph.node_name(node), earlier, saves)
        if (leaf := graph.leaf_of(node)) is not None:
            name = next((text for text, tensor in variables.items() if tensor is leaf), "a leaf")
            return replace(result, leaf=name, leaf_grad=readable_values(leaf.grad))
        return result

    def _traced(self, save: SaveRecord) -> GraphSave:
        slot, memory = save.slot or "", save.storage.memory()
        state = SaveState.CHANGED if save.changed_by else SaveState.HELD
        if save.will_raise():
            state = SaveState.OVERWRITTEN
        if memory is None or save.counter is None or not internals.has_values(save.counter):
            return GraphSave(slot, state, None, save.event.version)
        storage = self._storage(memory, save.counter, save.shape, save.strides)
        return GraphSave(slot, state, storage.number, save.event.version)

    def _untraced(self, slot: str, data: object, is_copy: bool) -> GraphSave:
        """Read a save that the trace leaves out, as nobody can write it, such as dropout's mask."""
        if not isinstance(data, Tensor) or not internals.has_values(data):
            return GraphSave(slot, SaveState.HELD)
        if internals.is_wrapped_number(data):
            return GraphSave(slot, SaveState.HELD, constant=data.item())
        storage = self._storage_of(data)
        self._shown[storage.number] = replace(storage, is_copy=is_copy)
        return GraphSave(slot, SaveState.HELD, storage.number, internals.version(data))

    def _hidden(self, known: _KnownNode, save: PrivateSave) -> GraphSave:
        """Read a save inside CopySlices, from the values that were noted when it was saved."""
        if save.values is None:
            return GraphSave(save.slot, SaveState.HELD)
        if save.version is None:
            return GraphSave(save.slot, SaveState.HELD, constant=save.values.first[0])
        if save.slot not in known.private:
            known.private[save.slot] = next(self._numbers)
        number = known.private[save.slot]
        self._shown[number] = GraphStorage(number, save.version, save.values, save.is_copy)
        return GraphSave(save.slot, SaveState.HELD, number, save.version)

    def _storage_of(self, tensor: Tensor) -> GraphStorage:
        base = internals.base_of(tensor)  # often a temporary, as in `arange(6).view(2, 3)`
        is_whole = tensor.dtype == base.dtype and _covers(
            tensor.shape, tensor.stride(), base.numel()
        )
        like = tensor if is_whole else base
        return self._storage(tensor.untyped_storage(), like, like.shape, like.stride())

    def _storage(
        self, memory: UntypedStorage, like: Tensor, shape: Sequence[int], strides: Sequence[int]
    ) -> GraphStorage:
        known = self._known.get(memory)
        length = memory.nbytes() // (known.dtype if known else like.dtype).itemsize
        if known is None or math.prod(known.shape) != length:  # it is new, or was resized
            if not _covers(shape, strides, length):
                shape, strides = (length,), (1,)
            fixed = (
                known[:3]
                if known
                else (next(self._numbers), internals.counter_of(like), like.dtype)
            )
            known = self._known[memory] = _KnownStorage(*fixed, tuple(shape), tuple(strides))
        if known.number not in self._shown:
            owner = torch.empty(0, dtype=known.dtype, device=memory.device)
            owner.set_(memory, 0, known.shape, known.strides)
            version = None if known.counter is None else internals.version(known.counter)
            self._shown[known.number] = GraphStorage(known.number, version, values_of(owner))
        return self._shown[known.number]


def _covers(shape: Sequence[int], strides: Sequence[int], length: int) -> bool:
    """Whether a tensor with this layout has each of a storage's elements once."""
    if len(shape) != len(strides) or math.prod(shape) != length:
        return False
    return 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) == length


def readable_values(tensor: Tensor | None) -> TensorValues | None:
    return values_of(tensor) if tensor is not None and internals.has_values(tensor) else None
