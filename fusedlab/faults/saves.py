"""Ask PyTorch what a new node has saved, and at which version.

1. Most nodes show their saved tensors. One that the same call went on to overwrite, as in
   `y *= y`, has its version read from the error that PyTorch raises for it.
2. After a write through a view, the op's node is wrapped in `CopySlices`, which shows nothing. Only
   a saved-tensor hook sees its saves. But a hook on the program's own call would replace PyTorch's
   version error with ours, and could name neither the node nor the slot. So PyTorch makes the call
   once more, just before, under a hook and with a copy of the view as its target. The other
   arguments are the program's own, and the random state is put back.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Op, tensors_in
from fusedlab.observe.internals import Node

_VERSION_ERROR = re.compile(
    r"modified by an inplace operation: \[\S+ \[([\d, ]*)\]\].*?"
    r"is at version (\d+); expected version (\d+)",
    re.DOTALL,
)
_IN_PLACE = re.compile(r"\w*[^_]_|__i(add|sub|mul|div|truediv|floordiv|mod|pow)__")


class NodeSave(NamedTuple):
    node: str
    slot: str
    data: Any  # a tensor, or what a saved-tensor hook made of one
    version: int | None = None  # if it is not the tensor's present version
    is_packed: bool = False
    is_scratch: bool = False

    def may_change(self, dtype: str) -> bool:
        """Whether backward is right even so. A kernel may leave part of its workspace unfilled."""
        return self.is_scratch or (self.slot.startswith("result") and dtype in ("uint8", "uint64"))


class VersionMismatch(NamedTuple):
    """What PyTorch's version error says."""

    shape: tuple[int, ...]
    version: int
    expected: int


def mismatch_in(error: BaseException) -> VersionMismatch | None:
    if (match := _VERSION_ERROR.search(str(error))) is None:
        return None
    shape = tuple(map(int, re.findall(r"\d+", match[1])))
    return VersionMismatch(shape, int(match[2]), int(match[3]))


def saves_in(node: Node, may_be_overwritten: bool = False) -> list[NodeSave]:
    """Rule 1."""
    saves = []
    for slot, data in graph.saved_by(node):
        is_packed = not isinstance(data, Tensor) or internals.was_packed(node, slot)
        version = _saved_version(node, slot) if may_be_overwritten and not is_packed else None
        is_scratch = _is_scratch(node, slot)
        saves.append(NodeSave(graph.node_name(node), slot, data, version, is_packed, is_scratch))
    return saves


def _saved_version(node: Node, slot: str) -> int | None:
    try:
        internals.unpack(node, slot)
    except RuntimeError as error:
        return mismatch.expected if (mismatch := mismatch_in(error)) else None
    return None


def _is_scratch(node: Node, slot: str) -> bool:
    """In training, BatchNorm never reads its statistics, and RReLU draws its noise after the save.

    CUDA's attention kernels leave their random state uninitialised unless they use it.
    """
    if slot.startswith(("running_", "noise")):
        return internals.ran_in_training(node)
    return slot in ("philox_seed", "philox_offset", "rng_state", "unused")


def saves_through_view(call: Call) -> list[list[NodeSave]] | None:
    """Rule 2, before the call: the saves of each CopySlices that it will make, the oldest first.

    None if it writes through no view, or cannot be tried.
    """
    if not _writes_through_view(call):
        return None
    if internals.has_saved_tensor_hooks():
        return []  # the user's hooks will show them
    if call.name == Op.SET_ITEM and _is_a_slice(call.args[1]):
        return []  # a plain copy, which saves nothing
    targets = tensors_in(call.args[0])
    copies = [target.clone() for target in targets]
    first_node = internals.next_node_number()
    seen: list[tuple[Tensor, int]] = []

    def pack(tensor: Tensor) -> int:
        version = tensor._version
        for target, copy in zip(targets, copies, strict=True):
            if tensor is copy:  # the real call saves the real target
                tensor, version = target, target._version + version
        seen.append((tensor, version))
        return len(seen) - 1

    first = copies[0] if isinstance(call.args[0], Tensor) else copies
    try:
        with _same_random_state(call), saved_tensors_hooks(pack, lambda at: seen[at][0]):
            call.func(first, *call.args[1:], **call.kwargs)
        nodes = [
            node
            for target, copy in zip(targets, copies, strict=True)
            for node in _writes_to(copy, first_node)
            if internals.base_of(target) is not target or graph.wraps_a_node(node)
        ]
        return [_named_saves(node, seen) for node in sorted(nodes, key=internals.node_number)]
    except Exception:  # the real call will raise too, or torch.func forbids the hook
        return None
    finally:
        copies.clear()  # or a copy and its node would hold each other, through `pack`


def _writes_to(tensor: Tensor, first_node: int) -> Iterator[Node]:
    """An in-place op's first edge leads to the earlier history of its target."""
    node: Node = tensor.grad_fn
    while node is not None and internals.node_number(node) >= first_node:
        yield node
        node = node.next_functions[0][0]


def _named_saves(node: Node, seen: list[tuple[Tensor, int]]) -> list[NodeSave]:
    if graph.wraps_a_node(node):  # in `x[1:, index] = y`, the copy gets a CopySlices too
        return [NodeSave("IndexPutBackward0", f"indices[{at}]", *s) for at, s in enumerate(seen)]
    saves = []
    for slot, data in graph.saved_by(node):
        # No hook sees the 2 in `x *= 2`.
        tensor, version = seen[data] if isinstance(data, int) else (data, None)
        is_scratch = _is_scratch(node, slot)
        saves.append(NodeSave(graph.node_name(node), slot, tensor, version, is_scratch=is_scratch))
    return saves


def _writes_through_view(call: Call) -> bool:
    if call.kind != "op" or not call.args or not torch.is_grad_enabled():
        return False
    is_assignment = call.name == Op.SET_ITEM
    if not (is_assignment or _IN_PLACE.fullmatch(call.name) or _has_inplace_flag(call)):
        return False
    targets = tensors_in(call.args[0])
    return (
        (is_assignment or any(internals.base_of(each) is not each for each in targets))
        and any(tensor.requires_grad for tensor in call.tensors)
        and all(map(internals.has_values, targets))
        and _has_no_side_effects(call.func)
    )


def _has_inplace_flag(call: Call) -> bool:
    names = call.func.__code__.co_varnames if isinstance(call.func, FunctionType) else ()
    return bool((dict(zip(names, call.args, strict=False)) | call.kwargs).get("inplace"))


def _has_no_side_effects(func: object) -> bool:
    """That is known only of PyTorch's own ops, and of ours."""
    if isinstance(func, FunctionType):
        return func.__module__.partition(".")[0] in ("torch", "fusedlab")
    return getattr(func, "namespace", "aten") == "aten"


def _is_a_slice(index: object) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(type(part) in (int, slice, type(None), type(...)) for part in parts)


@contextmanager
def _same_random_state(call: Call) -> Iterator[None]:
    device = call.tensors[0].device
    generators = [each for each in call.kwargs.values() if isinstance(each, torch.Generator)]
    states = [generator.get_state() for generator in generators]
    is_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if is_cpu else [device], device_type=device.type):
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
