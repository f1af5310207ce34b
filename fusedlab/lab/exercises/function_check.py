"""The checker for a learner's own in-place Function: leaky ReLU with slope 0.1, then dropout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlab.lab.exercises.checking import close, require, weights_like
from fusedlab.memory.measure import measure

_SLOPE = 0.1


def leaky_dropout(function: Any) -> None:
    for p in (0.25, 0.0):
        _check(function, torch.randn(64, 64), p, "")
    _check(function, torch.randn(64, 64).t(), 0.25, "On a transposed input: ")
    x = torch.randn(4096, requires_grad=True)
    held = measure(lambda: function.apply(x + 0, 0.25)).saved_bytes / x.numel()
    require(held <= 2, f"It is right, but holds {held:.0f} bytes an element. Two masks take 2.")


def _check(function: Any, values: Tensor, p: float, context: str) -> None:
    def need(condition: object, hint: str) -> None:
        require(condition, context + hint)

    leaf = values.clone().requires_grad_()
    x = leaf.clone()
    y = function.apply(x, p)
    need(isinstance(y, Tensor) and y.shape == x.shape, "Forward must return the tensor.")
    need(y.data_ptr() == x.data_ptr(), "The output is new memory. Write into x and return it.")
    need(y is x, "Autograd does not know that x was overwritten. Call `ctx.mark_dirty(x)`.")

    kept = y.detach() != 0
    need(kept[values < 0].any(), "A leaky ReLU lets negative values through, times 0.1.")
    dropped = 1 - float(kept.float().mean())
    need(abs(dropped - p) < 0.04, f"With p = {p}, it drops about {dropped:.1f} of the values.")
    twin = values.clone().requires_grad_()
    right = F.leaky_relu(twin, _SLOPE) * kept / (1 - p)
    need(close(y, right), "A kept value must be leaky_relu(x, 0.1) / (1 − p).")

    incoming = weights_like(y)
    y.backward(incoming)
    right.backward(weights_like(y))
    need(
        torch.equal(incoming, weights_like(y)),
        "Backward wrote into the incoming gradient, which another branch may share.",
    )
    need(close(leaf.grad, twin.grad), "Backward must apply forward's factors to the gradient.")
