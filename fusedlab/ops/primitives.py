"""The functions that a formula in `activations.py` may call.

These versions work on tensors. The CPU and CUDA back ends have their own, and `rebind` a formula to
them, so one formula serves all three.
"""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import torch

# A torch tensor, a SIMD vector or a Triton block, depending on the back end.
Value = Any

where = torch.where
absolute = torch.abs
signbit = torch.signbit
exp = torch.exp
expm1 = torch.expm1
sigmoid = torch.sigmoid
tanh = torch.tanh


def normal_cdf(x: Value) -> Value:
    return 0.5 * torch.erfc(x * -(0.5**0.5))


_NAMES = ("where", "absolute", "signbit", "exp", "expm1", "sigmoid", "tanh", "normal_cdf")


def rebind(
    formula: Callable[..., Value], versions: ModuleType, **other_globals: Any
) -> Callable[..., Value]:
    """Return a copy of `formula` that calls the primitives of the module `versions`."""
    primitives = {name: getattr(versions, name) for name in _NAMES}
    return FunctionType(formula.__code__, formula.__globals__ | primitives | other_globals)
