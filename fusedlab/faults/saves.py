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
_MAKE_THEIR_VIEW = (Op.SET_ITEM, "partial_activation")


class NodeSave(NamedTuple):
    node: str
    slot: str
    data: Any  # a tensor, or what a saved-tensor hook made of one
    version: int | None = None  # if it is not the tensor's present version
    is_packed: bool = False
    is_scratch: bool = False

    def may_change(self, dtype: str) -> bool:
        """Whether a change to this save is harmless, as for a kernel's partly filled workspace."""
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
    """What the node has saved, and at which version if the call overwrote it (rule 1)."""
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
    """Whether the slot's values may change after the save, with no harm to backward.

    In training, BatchNorm never reads its statistics, and RReLU draws its noise after the save.
    CUDA's attention kernels leave their random state uninitialised unless they use it.
    """
    if slot.startswith(("running_", "noise")):
        return internals.ran_in_training(node)
    is_random_state = slot in ("philox_seed", "philox_offset", "rng_state")
    return slot == "unused" or (is_random_state and internals.drops_nothing(node))


def saves_through_view(call: Call) -> list[list[NodeSave]] | None:
    """Try the call on a copy, and return what each of its writes to a view saves (rule 2).

    None if it makes no such write, or cannot be tried.
    """
    if not (targets := _targets_with_views(call)):
        return None
    if internals.has_saved_tensor_hooks():
        return []  # the user's hooks will show them
    if call.name == Op.SET_ITEM and _hides_nothing(*call.args[:2]):
        return []  # and to try it would take a copy of the whole tensor
    copies = {id(target): target.clone() for target in targets}
    first_node = internals.next_node_number()
    seen: list[tuple[Tensor, int]] = []

    def pack(tensor: Tensor) -> int:
        version = internals.version(tensor) or 0
        for target in (each for each in targets if tensor is copies[id(each)]):
            tensor, version = (
                target,
                (internals.version(target) or 0) + version,
            )  # as in the real call
        seen.append((tensor, version))
        return len(seen) - 1

    first = internals.map_tensors(lambda target: copies[id(target)], _first_argument(call))
    options = {name: value for name, value in call.kwargs.items() if name != "input"}
    try:
        with _same_random_state(call), saved_tensors_hooks(pack, lambda at: seen[at][0]):
            call.func(first, *call.args[1:], **options)
        nodes = [
            node
            for target in targets
            for node in _writes_to(copies[id(target)], first_node)
            if internals.base_of(target) is not target or graph.wraps_a_node(node)
        ]
        return [_named_saves(node, seen, call) for node in sorted(nodes, key=internals.node_number)]
    except Exception:  # the real call will raise too, or torch.func forbids the hook
        return None
    finally:
        copies.clear()  # or these tensors and their nodes would hold each other, through the hooks
        seen.clear()


def by_copy_slices(
    writes: list[list[NodeSave]] | None, nodes: list[Node]
) -> dict[Node, list[NodeSave]]:
    """After the call, give each of its CopySlices the saves of one write."""
    if writes is None:
        return {}
    wrappers = list(filter(graph.wraps_a_node, nodes))
    if len(writes) != len(wrappers):  # `unsqueeze_` and its like get none, and save nothing
        writes = list(filter(None, writes))
    return {node: writes[at] if at < len(writes) else [] for at, node in enumerate(wrappers)}


def _writes_to(tensor: Tensor, first_node: int) -> Iterator[Node]:
    """The nodes of the in-place writes to a tensor, newest first. Each is edge 0 of the next."""
    node: Node = tensor.grad_fn
    while node is not None and internals.node_number(node) >= first_node:
        yield node
        node = node.next_functions[0][0]


def _named_saves(node: Node, seen: list[tuple[Tensor, int]], call: Call) -> list[NodeSave]:
    if graph.wraps_a_node(node):
        # The call made its own view, and copied into it. Only `x[1:, index] = y` saves for that.
        indices = seen if call.name == Op.SET_ITEM else ()
        return [NodeSave("IndexPutBackward0", f"indices[{at}]", *s) for at, s in enumerate(indices)]
    saves = []
    for slot, data in graph.saved_by(node):
        # No hook sees the 2 in `x *= 2`.
        tensor, version = seen[data] if isinstance(data, int) else (data, None)
        is_scratch = _is_scratch(node, slot)
        saves.append(NodeSave(graph.node_name(node), slot, tensor, version, is_scratch=is_scratch))
    return saves


def _targets_with_views(call: Call) -> list[Tensor]:
    """What the call will write to, if autograd will record a write through a view."""
    if call.kind != "op" or not torch.is_grad_enabled():
        return []
    if not (call.name == Op.SET_ITEM or _IN_PLACE.fullmatch(call.name) or _has_inplace_flag(call)):
        return []
    targets = tensors_in(_first_argument(call))
    has_views = call.name in _MAKE_THEIR_VIEW or any(internals.base_of(t) is not t for t in targets)
    is_recorded = has_views and any(tensor.requires_grad for tensor in call.tensors)
    can_try = is_recorded and all(map(internals.has_values, targets)) and _is_pure(call.func)
    return targets if can_try else []


def _first_argument(call: Call) -> Any:
    return call.args[0] if call.args else call.kwargs.get("input")


def _has_inplace_flag(call: Call) -> bool:
    names = call.func.__code__.co_varnames if isinstance(call.func, FunctionType) else ()
    return bool((dict(zip(names, call.args, strict=False)) | call.kwargs).get("inplace"))


def _is_pure(func: object) -> bool:
    """Whether it changes nothing but its target. That is known only of PyTorch's ops and ours."""
    if isinstance(func, FunctionType):
        return func.__module__.partition(".")[0] in ("torch", "fusedlab")
    return getattr(func, "namespace", "aten") == "aten"


def _hides_nothing(target: Tensor, index: object) -> bool:
    """Whether `target[index] = ...` hides no save inside a CopySlices.

    An assignment to a slice is a plain copy. One through index tensors alone makes no view.
    """
    parts = index if isinstance(index, tuple) else (index,)
    if all(type(part) in (int, slice, type(None), type(...)) for part in parts):
        return True
    others = (part for part in parts if not (isinstance(part, Tensor) and part.dim()))
    is_whole = all(part is ... or (type(part) is slice and part == slice(None)) for part in others)
    return is_whole and internals.base_of(target) is target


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
