"""The tensors inside whatever a saved-tensor hook returns."""

import gc
from types import FrameType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from fusedlab.observe.snapshot import STATEFUL
from fusedlab.observe.wrappers import Packed

_NOT_CONTENT = (type, ModuleType, FrameType, *STATEFUL)
_MOST_OBJECTS = 200  # a hook's result may also refer to the rest of the program


def tensors_inside(content: object) -> list[Tensor]:
    """Through containers, attributes and closures, the nearest first."""
    found, queue, seen = [], [content], set()
    for item in queue:
        kind = type(item)
        if id(item) in seen or issubclass(kind, _NOT_CONTENT):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            found.append(item)
        elif len(queue) < _MOST_OBJECTS:
            queue += filter(gc.is_tracked, _parts(item))
    return found


def is_checkpoints(content: object) -> bool:
    """A checkpoint's hook keeps nothing, as it will compute the tensor again."""
    while isinstance(content, Packed):
        content = content.content
    return type(content).__module__ == "torch.utils.checkpoint"


def _parts(item: Any) -> list[Any]:
    if isinstance(item, Packed):
        return [item.content]
    if isinstance(item, FunctionType):
        return [item.__closure__, item.__defaults__]
    return gc.get_referents(item)
