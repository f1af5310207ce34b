"""Describe a call as a job of addresses and numbers, and run it."""

import ctypes
import functools
import mmap
from collections.abc import Sequence

import llvmlite.binding as llvm
import numba
import numpy as np
import torch
from torch import Tensor

from fusedlab.ops.cpu import threads
from fusedlab.ops.cpu.build import Job, features, kernel
from fusedlab.ops.cpu.draws import BATCH
from fusedlab.ops.layout import channel_count, runs
from fusedlab.ops.spec import Spec

# From this many bytes on, malloc maps new memory for each tensor, and the page faults cost more
# than the kernel.
HUGE_PAGES_FROM = 32 << 20


def why_unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return "it needs a CPU tensor"
    if numba.config.DISABLE_JIT:
        return "NUMBA_DISABLE_JIT is set"
    is_x86 = llvm.get_process_triple().startswith("x86")
    if dtype == torch.float16 and is_x86 and "+f16c" not in features():
        return "this processor has no float16 instructions"
    return None


def run(
    direction: str,
    source: Tensor,
    target: Tensor,
    saved: Tensor | None,
    seed: Tensor | None,
    channels: list[int] | None,
    spec: Spec,
) -> None:
    noise = "none" if seed is None else "element" if channels is None else "channel"
    job = _contiguous_job(direction, spec, source.dtype, noise)
    if channels is not None or not (
        source.is_contiguous()
        and (target is source or target.is_contiguous())
        and (saved is None or saved.is_contiguous())
    ):
        if saved is not None and spec.rule.saves == "bit":
            saved = saved.contiguous()
        job = _strided_job(job, source, target, saved, seed, channels)
    if target is not source and target.nbytes >= HUGE_PAGES_FROM:
        _ask_for_huge_pages(target)
    saved_at = 0 if saved is None else saved.data_ptr()
    seed_at = 0 if seed is None else seed.data_ptr()
    addresses = (job.address, source.data_ptr(), target.data_ptr(), saved_at, seed_at)
    threads.run(source.numel(), addresses)


def _strided_job(
    job: Job,
    source: Tensor,
    target: Tensor,
    saved: Tensor | None,
    seed: Tensor | None,
    channels: list[int] | None,
) -> Job:
    arrays = {}
    for name, x in (("source_runs", source), ("target_runs", target), ("saved_runs", saved)):
        if x is not None and not x.is_contiguous():
            arrays[name] = _runs_array(x.shape, x.stride())
    if seed is not None and channels is not None:
        arrays["draws"] = _channel_draws(source.shape, channels, int(seed))
        arrays["draws_runs"] = _runs_array(source.shape, channels)
    return Job(**job.fields, **arrays)


@functools.lru_cache(maxsize=256)
def _contiguous_job(direction: str, spec: Spec, dtype: torch.dtype, noise: str) -> Job:
    noise = noise if spec.threshold else "none"  # p is so small that it rounds to 0
    return Job(
        kernel=kernel(direction, spec.rule_name, dtype, noise).address,
        item_size=dtype.itemsize,
        saves_bits=spec.rule.saves == "bit",
        is_forward=direction == "forward",
        threshold=spec.threshold,
        scale=spec.scale,
        unscale=spec.unscale,
        a=spec.a,
        b=spec.b,
    )


def _runs_array(shape: torch.Size, strides: Sequence[int]) -> np.ndarray:
    return np.array([*runs(shape, tuple(strides)), (0, 0)], dtype=np.int64)


def _channel_draws(shape: torch.Size, channels: list[int], seed: int) -> np.ndarray:
    """16 random bits for each channel of each sample."""
    count = channel_count(shape, channels)
    draws = np.empty(count + BATCH, dtype=np.uint16)
    job = Job(draws=draws, length=count, seed=seed)
    kernel("draws", "", torch.float32, "channel").ctypes(job.address)
    return draws


def _ask_for_huge_pages(target: Tensor) -> None:
    """Ask Linux for huge pages, as NumPy does. It changes no value, and may be ignored."""
    if hasattr(mmap, "MADV_HUGEPAGE") and target.is_contiguous():
        lead = -target.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(target.data_ptr() + lead), target.nbytes - lead
        whole_pages = ctypes.c_size_t(length - length % mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, whole_pages, mmap.MADV_HUGEPAGE)
