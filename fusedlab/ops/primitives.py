"""The vocabulary of the formulas in `activations.py`.

These are the torch meanings. The CPU and CUDA back ends `rebind` a formula to their own, so one
formula serves all three.
"""

from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import torch

# A torch tensor, a SIMD vector or a Triton block, according to who runs the formula.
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


NAMES = ("where", "absolute", "signbit", "exp", "expm1", "sigmoid", "tanh", "normal_cdf")


def rebind(formula: Callable[..., Value], meanings: Mapping[str, Any]) -> Callable[..., Value]:
    """Return a copy of `formula` that looks its global names up in `meanings` first."""
    return FunctionType(formula.__code__, {**formula.__globals__, **meanings})
