"""Launch the Triton kernels on the tensor's device and its current stream, with no host sync."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from fusedlab.ops import first_use, primitives
from fusedlab.ops.cuda import maths
from fusedlab.ops.cuda.kernels import backward_kernel, forward_kernel
from fusedlab.ops.layout import runs
from fusedlab.ops.recipe import Recipe

ROWS = 256
WARPS = 4


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda" or not torch.cuda.is_available():
        return "it needs a CUDA tensor"
    if torch.cuda.get_device_capability(device) < (7, 0):  # where PyTorch, too, draws the line
        return "Triton needs compute capability 7.0 or later"
    return None


def first_use_failure(device: torch.device, dtype: torch.dtype) -> str | None:
    """Also finds a missing C compiler, which Triton needs to build its launcher."""
    if torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        return None  # the check waits for the device, which would spoil a CUDA graph's capture
    return first_use.failure(sys.modules[__name__], device, dtype)


def run(
    direction: str,
    source: Tensor,
    target: Tensor,
    saved: Tensor | None,
    seed: Tensor | None,
    channels: list[int] | None,
    recipe: Recipe,
) -> None:
    rule, count = recipe.rule, source.numel()
    operands = (*_operand(source), *_operand(target))
    channel_runs = None if channels is None else _flat_runs(source.shape, channels)
    dropout = (seed, channel_runs, count, recipe.threshold, recipe.scale)
    grid = ((count + 8 * ROWS - 1) // (8 * ROWS),)
    with torch.cuda.device(source.get_device()):
        if direction == "forward":
            activation = (recipe.a, recipe.b, _jit(rule.value), rule.bit and _jit(rule.bit))
            forward_kernel[grid](*operands, saved, *dropout, *activation, ROWS, num_warps=WARPS)
        elif saved is not None:
            kept = (saved.contiguous(), None) if rule.saves == "bit" else _operand(saved)
            gradient = (recipe.unscale, recipe.a, recipe.b, _jit(rule.gradient))
            backward_kernel[grid](*operands, *kept, *dropout, *gradient, ROWS, num_warps=WARPS)


def _operand(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    return x, (1, 1) if x.is_contiguous() else _flat_runs(x.shape, x.stride())


def _flat_runs(shape: torch.Size, strides: Sequence[int]) -> tuple[int, ...]:
    *inner, (_, outer_stride) = runs(shape, tuple(strides))
    # The outermost size is never read. A constant in its place saves Triton a recompilation.
    return (*(number for run in inner for number in run), 1, outer_stride)


@functools.cache
def _jit(formula: Callable[..., Any]) -> Any:
    meanings = {name: getattr(maths, name) for name in primitives.NAMES}
    meanings |= {"tl": triton.language, "Value": triton.language.tensor}
    return triton.jit(primitives.rebind(formula, meanings))
