"""The autograd graph at one moment, as plain data: names, storages and nodes."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

MAX_VALUES = 36


class TensorValues(NamedTuple):
    """A tensor's first values, in the order in which it prints them."""

    first: tuple[float, ...]
    shape: tuple[int, ...]

    @property
    def length(self) -> int:
        return math.prod(self.shape)


def values_of(tensor: Tensor) -> TensorValues:
    part = tensor.detach()
    if part.numel() > MAX_VALUES:  # to flatten all of it could take a large copy
        part = part[torch.unravel_index(torch.arange(MAX_VALUES, device=part.device), part.shape)]
    return TensorValues(tuple(part.flatten().tolist()), tuple(tensor.shape))


@dataclass(frozen=True)
class GraphStorage:
    number: int
    version: int | None
    values: TensorValues  # the values of the tensor that owns it
    is_copy: bool = False  # an in-place op made it, to keep what it overwrote


@dataclass(frozen=True)
class GraphName:
    text: str
    storage: int
    grad_fn: int | None = None
    remarks: tuple[str, ...] = ()  # if it is a view, or has a version counter of its own


class SaveState(Enum):
    HELD = auto()
    OVERWRITTEN = auto()  # the version has moved, so reading it raises
    CHANGED = auto()  # the values have changed, and reading it does not raise
    FREED = auto()


@dataclass(frozen=True)
class GraphSave:
    """A tensor that a node saved. A constant, or what a hook packed, has no `storage`."""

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
    saves: tuple[GraphSave, ...]
    leaf: str | None = None  # the name whose `.grad` it adds into
    leaf_grad: TensorValues | None = None


class GradientFlow(NamedTuple):
    """The gradients that went into a node, and those that came out, one for each edge."""

    received: tuple[TensorValues | None, ...]
    passed: tuple[TensorValues | None, ...] | None = None  # None if the node raised


@dataclass(frozen=True)
class Graph:
    """The nodes, storages and names to draw. Nodes and storages are oldest first."""

    nodes: tuple[GraphNode, ...] = ()
    storages: tuple[GraphStorage, ...] = ()
    names: tuple[GraphName, ...] = ()
    left_out: int = 0  # how many nodes are not included

    def storage(self, number: int | None) -> GraphStorage | None:
        return next((each for each in self.storages if each.number == number), None)

    def node(self, number: int | None) -> GraphNode | None:
        return next((each for each in self.nodes if each.number == number), None)

    def name(self, text: str) -> GraphName | None:
        return next((each for each in self.names if each.text == text), None)
