"""The autograd graph at one moment, as plain data: names, storages and nodes."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Values(NamedTuple):
    """The first few numbers of a tensor or a storage, and how many it has."""

    first: tuple[float, ...]
    length: int


@dataclass(frozen=True)
class Storage:
    number: int
    version: int | None
    values: Values
    row: int  # how many values make a row of the tensor that owns it


@dataclass(frozen=True)
class Name:
    text: str
    storage: int
    grad_fn: int | None = None
    remark: str = ""  # how it differs from the storage, if it is a view or has its own counter


class SaveState(Enum):
    HELD = auto()
    OVERWRITTEN = auto()  # the version has moved, so reading it raises
    CHANGED = auto()  # the values have, and reading it does not
    FREED = auto()


@dataclass(frozen=True)
class Saved:
    """A node's pointer to a storage. A constant, or what a hook packed, has none."""

    slot: str
    state: SaveState
    storage: int | None = None
    version: int | None = None
    constant: float | None = None


@dataclass(frozen=True)
class GraphNode:
    number: int
    name: str
    earlier: tuple[int | None, ...]  # its `next_functions`
    saves: tuple[Saved, ...]
    leaf: str | None = None  # the name whose `.grad` it adds into
    leaf_grad: Values | None = None


class Flow(NamedTuple):
    """The gradients that went into a node, and those that came out, one for each edge."""

    received: tuple[Values | None, ...]
    passed: tuple[Values | None, ...] | None = None  # None if the node raised


@dataclass(frozen=True)
class Graph:
    """Nodes and storages are in the order in which they came to be."""

    nodes: tuple[GraphNode, ...] = ()
    storages: tuple[Storage, ...] = ()
    names: tuple[Name, ...] = ()
    left_out: int = 0  # nodes

    def storage(self, number: int | None) -> Storage | None:
        return next((each for each in self.storages if each.number == number), None)

    def node(self, number: int | None) -> GraphNode | None:
        return next((each for each in self.nodes if each.number == number), None)

    def name(self, text: str) -> Name | None:
        return next((each for each in self.names if each.text == text), None)
