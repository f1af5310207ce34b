"""What an op saved when it wrote through a view. CopySlices wraps its node and shows nothing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedlab.observe import graph, internals
from fusedlab.observe.calls import Call, Op, tensors_in


class HiddenSave(NamedTuple):
    argument: int  # its position in `Call.tensors`
    node: str
    slot: str


class Replays:
    """Runs each kind of call once more, on meta tensors that are not views."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], list[HiddenSave] | None] = {}

    def saves_of(self, call: Call) -> list[HiddenSave] | None:
        """None if they cannot be found out."""
        if internals.has_saved_tensor_hooks():
            return []  # the hooks have shown them already
        if call.name == Op.SET_ITEM:
            indices = range(1, 1 + len(tensors_in(call.args[1])))
            return [HiddenSave(at, "IndexPutBackward0", "indices") for at in indices]
        values = (*call.args, *call.kwargs.values())
        settings = (each if isinstance(each, (bool, str)) else type(each) for each in values)
        key = (call.func, *settings, *(tensor.requires_grad for tensor in call.tensors))
        if key not in self._known:
            self._known[key] = _replay(call)
        return self._known[key]


def _replay(call: Call) -> list[HiddenSave] | None:
    twins: list[Tensor] = []

    def twin(value: Any) -> Any:
        if isinstance(value, Tensor):
            leaf = torch.empty(value.shape, dtype=value.dtype, device="meta")
            twins.append(leaf.requires_grad_(value.requires_grad).clone())
            return twins[-1]
        return type(value)(map(twin, value)) if type(value) in (list, tuple) else value

    args, kwargs = twin(call.args), {name: twin(value) for name, value in call.kwargs.items()}
    try:
        call.func(*args, **kwargs)
    except RuntimeError:  # the op needs values
        return None
    positions = {internals.identity(each.untyped_storage()): at for at, each in enumerate(twins)}
    return [
        HiddenSave(positions[key], graph.node_name(node), slot)
        for node in graph.unvisited(graph.nodes_of(twins), object())
        for slot, saved in graph.saved_by(node)
        if (key := internals.identity(saved.untyped_storage())) in positions
    ]
