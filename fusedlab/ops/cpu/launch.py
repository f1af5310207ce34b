"""Describe a call as a job of addresses and numbers, and run it."""

import functools
import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from numba.core.registry import cpu_target
from torch import Tensor

from fusedlab.ops.cpu import threads
from fusedlab.ops.cpu.build import kernel
from fusedlab.ops.cpu.step import LANES
from fusedlab.ops.layout import runs
from fusedlab.ops.recipe import Recipe

# The fields of walk.JOB: those that change with each call, then those that do not.
_pack_operands, _pack_settings = struct.Struct("10q").pack, struct.Struct("4q4d").pack


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return "it needs a CPU tensor"
    if dtype == torch.float16:
        triple, _, features = cpu_target.target_context.codegen().magic_tuple()
        if triple.startswith("x86") and "+f16c" not in features:
            return "this processor has no float16 instructions"
    return None


def forward(
    source: Tensor,
    target: Tensor,
    bits: Tensor | None,
    seed: Tensor | None,
    channels: list[int] | None,
    recipe: Recipe,
) -> None:
    _run("forward", source, target, None, bits, seed, channels, recipe)


def backward(
    grad: Tensor,
    target: Tensor,
    saved: Tensor,
    seed: Tensor | None,
    channels: list[int] | None,
    recipe: Recipe,
) -> None:
    if recipe.rule.saves == "bit":
        _run("backward", grad, target, None, saved.contiguous(), seed, channels, recipe)
    else:
        _run("backward", grad, target, saved, None, seed, channels, recipe)


def _run(
    direction: str,
    source: Tensor,
    target: Tensor,
    saved: Tensor | None,
    bits: Tensor | None,
    seed: Tensor | None,
    channels: list[int] | None,
    recipe: Recipe,
) -> None:
    addresses, layouts = [0] * 4, [0] * 4
    alive = []  # the job holds only the addresses of these arrays
    for operand, tensor in enumerate((source, target, saved)):
        if tensor is not None:
            addresses[operand] = tensor.data_ptr()
            if not tensor.is_contiguous():
                alive.append(_runs_array(tensor.shape, tensor.stride()))
                layouts[operand] = alive[-1].ctypes.data
    key, noise = (0, "none") if seed is None else (seed.item(), "element")
    if seed is not None and channels is not None:
        noise = "channel"
        alive += [_channel_draws(source.shape, channels, key), _runs_array(source.shape, channels)]
        addresses[3], layouts[3] = alive[-2].ctypes.data, alive[-1].ctypes.data
    operands = _pack_operands(*addresses, *layouts, 0 if bits is None else bits.data_ptr(), key)
    threads.run(operands + _settings(direction, recipe, source.dtype, noise), source.numel())


@functools.lru_cache(maxsize=256)
def _settings(direction: str, recipe: Recipe, dtype: torch.dtype, noise: str) -> bytes:
    code = kernel(direction, recipe.rule_name, str(dtype).removeprefix("torch."), noise).address
    integers = (code, dtype.itemsize, direction == "forward", recipe.threshold)
    return _pack_settings(*integers, recipe.scale, recipe.unscale, recipe.a, recipe.b)


def _runs_array(shape: torch.Size, strides: Sequence[int]) -> np.ndarray:
    return np.array([*runs(shape, tuple(strides)), (0, 0)], dtype=np.int64)


def _channel_draws(shape: torch.Size, channels: list[int], key: float) -> np.ndarray:
    """16 random bits for each channel of each sample."""
    count = math.prod(size for size, stride in zip(shape, channels, strict=True) if stride)
    draws = np.empty(count + LANES, dtype=np.uint16)
    fill = kernel("draws", "", "float32", "element").ctypes
    fill(0, draws.ctypes.data, 0, 0, 0, 0, count, key, 0, 0.0, 0.0, 0.0, 0.0)
    return draws
