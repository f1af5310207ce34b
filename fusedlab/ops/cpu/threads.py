"""Split a job over as many threads as torch uses, wherever Numba's thread pool is safe."""

import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

from fusedlab.ops.cpu.build import cached
from fusedlab.ops.cpu.walk import BLOCK, call, walker

Addresses = tuple[int, ...]
Compiler = Callable[[], Any]  # gives a kernel, which it compiles on first use
GRAIN = 1 << 15  # fewer elements than this do not repay waking a thread
_ARGUMENTS = "Tuple((i8, i8, UniTuple(i8, 5)))"
_NUMBAS_LAYERS = ["tbb", "omp", "workqueue"]  # its default order of preference

# Numba's workqueue layer aborts if two threads enter it, so a second caller works alone.
_pool = threading.Lock()
# GNU OpenMP does not survive a fork. A child finds the pool taken for good.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _pool.acquire(blocking=False))


def run(count: int, addresses: Addresses) -> None:
    """Walk over `count` elements. The addresses are those that the walker takes."""
    share(count // GRAIN, _alone, _together, (_walker_at(), count, addresses))


def share(wanted: int, alone: Compiler, together: Compiler, arguments: tuple[Any, ...]) -> None:
    """Run one of two kernels. That for several threads also takes their number."""
    threads = 1 if wanted < 2 else torch.get_num_threads()
    if threads < 2 or not _pool.acquire(False):
        alone()(arguments)
        return
    try:
        most = numba.config.NUMBA_NUM_THREADS
        if wanted >= most and threads >= most:
            together()(arguments, most)
        else:
            _run_on_fewer(together(), arguments, min(wanted, threads))
    finally:
        _pool.release()


def compile_kernel(function: Any, signature: str, parallel: bool = False) -> Any:
    if parallel:
        _start_pool()
    decorator = functools.partial(numba.njit, nogil=True, no_cfunc_wrapper=True, parallel=parallel)
    # What `compile` returns is called with no search for a matching signature.
    return cached(decorator, function, function.__name__).compile(signature)


def _run_on_fewer(together: Any, arguments: tuple[Any, ...], threads: int) -> None:
    before = numba.get_num_threads()
    numba.set_num_threads(threads)
    try:
        together(arguments, threads)
    finally:
        numba.set_num_threads(before)


def _walk_alone(arguments: tuple[int, int, Addresses]) -> None:
    walk, count, addresses = arguments
    call(walk, (0, count, *addresses))


def _share_out(arguments: tuple[int, int, Addresses], threads: int) -> None:
    walk, count, addresses = arguments
    share = (count + threads * BLOCK - 1) // (threads * BLOCK) * BLOCK
    for thread in numba.prange(threads):
        first = numba.int64(thread) * share
        call(walk, (first, min(first + share, count), *addresses))


@functools.cache
def _walker_at() -> int:
    return walker().address


@functools.cache
def _alone() -> Any:
    return compile_kernel(_walk_alone, f"void({_ARGUMENTS})")


@functools.cache
def _together() -> Any:
    return compile_kernel(_share_out, f"void({_ARGUMENTS}, i8)", parallel=True)


def _start_pool() -> None:
    """Start Numba's threads, and undo what that does to the rest of the process."""
    if sys.platform == "darwin" and numba.config.THREADING_LAYER_PRIORITY == _NUMBAS_LAYERS:
        # Numba's OpenMP can load a second libomp beside torch's, and crash. A layer that the user
        # has named takes precedence over this order.
        numba.config.THREADING_LAYER_PRIORITY = ["tbb", "workqueue", "omp"]
    threads = torch.get_num_threads()
    start_method = multiprocessing.get_start_method(allow_none=True)
    numba.get_num_threads()
    if torch.get_num_threads() != threads:  # the two share OpenMP's thread count
        torch.set_num_threads(threads)
    multiprocessing.set_start_method(start_method, force=True)
