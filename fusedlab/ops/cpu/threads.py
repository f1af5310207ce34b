"""Split a job over as many threads as torch uses, wherever Numba's thread pool is safe."""

import ctypes
import functools
import os
import threading
from typing import Any

import numba
import torch

from fusedlab.ops.cpu.build import cached
from fusedlab.ops.cpu.walk import BLOCK, call, walker

GRAIN = 1 << 15  # fewer elements than this do not repay waking a thread

# Numba's workqueue layer aborts if two threads enter it, so a second caller works alone.
_pool = threading.Lock()
# GNU OpenMP does not survive a fork. A child finds the pool taken for good.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _pool.acquire(blocking=False))


def run(job: bytes, count: int) -> None:
    threads = 1 if count < 2 * GRAIN else min(count // GRAIN, torch.get_num_threads())
    if threads < 2 or not _pool.acquire(blocking=False):
        _alone()(job, 0, count)
        return
    try:
        _run_together(job, count, min(threads, numba.config.NUMBA_NUM_THREADS))
    finally:
        _pool.release()


def _run_together(job: bytes, count: int, threads: int) -> None:
    together, before = _together(), numba.get_num_threads()
    if threads == before:
        together(job, walker().address, count, threads)
        return
    numba.set_num_threads(threads)
    try:
        together(job, walker().address, count, threads)
    finally:
        numba.set_num_threads(before)


@functools.cache
def _alone() -> Any:
    return _taking_a_job(walker(), integers=2)


def _share_out(job: int, walk: int, count: int, threads: int) -> None:
    share = (count + threads * BLOCK - 1) // (threads * BLOCK) * BLOCK
    for thread in numba.prange(threads):
        first = numba.int64(thread) * share
        call(walk, (job, first, min(first + share, count)))


@functools.cache
def _together() -> Any:
    wanted = torch.get_num_threads()
    numba.get_num_threads()  # starts the pool, which resets OpenMP's thread count, and so torch's
    if torch.get_num_threads() != wanted:
        torch.set_num_threads(wanted)
    decorator = functools.partial(numba.cfunc, "void(i8, i8, i8, i8)", parallel=True)
    function = cached(decorator, _share_out, "share_out")
    return _taking_a_job(function, integers=3)


def _taking_a_job(function: Any, integers: int) -> Any:
    """ctypes passes the job's bytes by address, and releases the GIL for the call."""
    return ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * integers)(function.address)
