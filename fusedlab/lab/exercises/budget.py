"""The check of a formula for the bytes that lesson 11's Transformer holds."""

from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlab.lab.exercises.grading import require
from fusedlab.memory.measure import measure
from fusedlab.memory.traffic import bytes_moved

_SIZES = ((2, 8, 64, 1), (3, 32, 32, 2), (1, 256, 24, 3))  # batch, length, width, blocks
_TOLERANCE = 0.05


def transformer_bytes(answer: Callable[..., Any]) -> None:
    for sizes in _SIZES:
        batch, length, width, blocks = sizes
        require(not bytes_moved(partial(answer, *sizes)), "Use arithmetic alone, with no tensors.")
        require(isinstance(got := answer(*sizes), Real), "Return a number of bytes.")
        right = measure(_forward, torch.randn(batch, length, width), blocks).saved_bytes
        near_misses = {
            right / 4: "That counts numbers. Each takes 4 bytes.",
            right / blocks: "That is one block. Each block holds as much.",
            right - 4 * blocks * batch * length**2: "The attention weights are missing.",
        }
        hints = (hint for near, hint in near_misses.items() if abs(got / near - 1) <= _TOLERANCE)
        off = f"You count {got:,.0f} bytes for {sizes}, which is {got / right:.0%} of what is held."
        require(abs(got / right - 1) <= _TOLERANCE, next(hints, off))


def _forward(x: Tensor, blocks: int) -> Tensor:
    width = x.size(-1)
    for _ in range(blocks):
        q, k, v = nn.Linear(width, 3 * width)(nn.LayerNorm(width)(x)).chunk(3, dim=-1)
        x = x + nn.Linear(width, width)((q @ k.mT / width**0.5).softmax(-1) @ v)
        hidden = F.relu(nn.Linear(width, 4 * width)(nn.LayerNorm(width)(x)))
        x = x + nn.Linear(4 * width, width)(F.dropout(hidden, 0.1))
    return x
