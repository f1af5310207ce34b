"""Describe a call as a job of addresses and numbers, and run it."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from numba.core.registry import cpu_target
from torch import Tensor

from fusedlab.ops.cpu import threads
from fusedlab.ops.cpu.build import kernel
from fusedlab.ops.cpu.job import Job, pack
from fusedlab.ops.cpu.step import LANES
from fusedlab.ops.layout import runs
from fusedlab.ops.recipe import Recipe


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return "it needs a CPU tensor"
    if dtype == torch.float16:
        triple, _, features = cpu_target.target_context.codegen().magic_tuple()
        if triple.startswith("x86") and "+f16c" not in features:
            return "this processor has no float16 instructions"
    return None


def _run(
    direction: str,
    source: Tensor,
    target: Tensor,
    saved: Tensor | None,
    seed: Tensor | None,
    channels: list[int] | None,
    recipe: Recipe,
) -> None:
    bits = None
    if saved is not None and recipe.rule.saves == "bit":
        bits, saved = saved.contiguous(), None
    alive = {}  # the job holds only the addresses of these arrays
    for name, tensor in (("source_runs", source), ("target_runs", target), ("saved_runs", saved)):
        if tensor is not None and not tensor.is_contiguous():
            alive[name] = _runs_array(tensor.shape, tensor.stride())
    key, noise = (0, "none") if seed is None else (int(seed), "element")
    if seed is not None and channels is not None:
        noise = "channel"
        alive["draws"] = _channel_draws(source.shape, channels, key)
        alive["draws_runs"] = _runs_array(source.shape, channels)
    job = Job(
        kernel=kernel(direction, recipe.rule_name, source.dtype, noise).address,
        length=source.numel(),
        source=source.data_ptr(),
        target=target.data_ptr(),
        saved=0 if saved is None else saved.data_ptr(),
        bits=0 if bits is None else bits.data_ptr(),
        item_size=source.itemsize,
        writes_bits=direction == "forward",
        seed=key,
        threshold=recipe.threshold,
        scale=recipe.scale,
        unscale=recipe.unscale,
        a=recipe.a,
        b=recipe.b,
        **{name: array.ctypes.data for name, array in alive.items()},
    )
    threads.run(pack(*job), job.length)


forward, backward = functools.partial(_run, "forward"), functools.partial(_run, "backward")


def _runs_array(shape: torch.Size, strides: Sequence[int]) -> np.ndarray:
    return np.array([*runs(shape, tuple(strides)), (0, 0)], dtype=np.int64)


def _channel_draws(shape: torch.Size, channels: list[int], key: int) -> np.ndarray:
    """16 random bits for each channel of each sample."""
    count = math.prod(size for size, stride in zip(shape, channels, strict=True) if stride)
    draws = np.empty(count + LANES, dtype=np.uint16)
    fill = kernel("draws", "", torch.float32, "element")
    job = np.frombuffer(pack(*Job(fill.address, count, draws.ctypes.data, seed=key)))
    fill.ctypes(job.ctypes.data)
    return draws
