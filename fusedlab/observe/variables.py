"""The user's own name for a tensor, from the frames that are running."""

import inspect
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from torch import Tensor

from fusedlab.observe import internals
from fusedlab.observe.places import Owner, owner_of

_FRAMES = 3


def variable_name(base: Tensor) -> str | None:
    """A variable that holds this tensor or a view of it, in the innermost frames of the user's."""
    frame: FrameType | None = sys._getframe(1)
    looked = 0
    while frame is not None and looked < _FRAMES:
        if owner_of(frame.f_code.co_filename) is Owner.USER:
            looked += 1
            tensors = _tensors(frame)
            views = (name for name, t in tensors.items() if internals.base_of(t) is base)
            if name := min(views, key=lambda name: tensors[name] is not base, default=None):
                return name
        frame = frame.f_back
    return None


def _tensors(frame: FrameType) -> Mapping[str, Tensor]:
    variables: Any = frame.f_locals
    tensors = {n: t for n, t in variables.items() if issubclass(type(t), Tensor) and n[0] != "_"}
    # Before Python 3.13, `f_locals` is a copy that stays on the frame, and would keep them alive.
    is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and frame.f_trace is None:  # a tracer writes the copy back
        variables.clear()
    return tensors
