"""Split a job over as many threads as torch uses, wherever Numba's thread pool is safe.

1. One caller at a time uses the pool, and any other runs serially. Numba's workqueue layer aborts
   the process if two threads enter it.
2. A forked child always runs serially, since GNU OpenMP does not survive a fork.
3. Starting the pool leaves torch's thread count and multiprocessing's start method as they were.
"""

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
GRAIN = 1 << 15  # fewer elements than this are not worth waking a thread
_ARGUMENTS = "Tuple((i8, i8, UniTuple(i8, 5)))"
_NUMBAS_LAYERS = ["tbb", "omp", "workqueue"]  # its default order of preference

_pool = threading.Lock()  # rule 1
if hasattr(os, "register_at_fork"):  # rule 2: the child never releases the lock
    os.register_at_fork(after_in_child=lambda: _pool.acquire(blocking=False))


def run(count: int, addresses: Addresses) -> None:
    """Walk over `count` elements. The addresses are those that the walker takes."""
    share(count // GRAIN, _serial, _parallel, (_walker_at(), count, addresses))


def share(wanted: int, serial: Compiler, parallel: Compiler, arguments: tuple[Any, ...]) -> None:
    """Run on up to `wanted` threads. The parallel kernel also takes the number of threads."""
    threads = 1 if wanted < 2 else torch.get_num_threads()
    if threads < 2 or not _pool.acquire(False):
        serial()(arguments)
        return
    try:
        most = numba.config.NUMBA_NUM_THREADS
        if wanted >= most and threads >= most:
            parallel()(arguments, most)
        else:
            _run_on_fewer(parallel(), arguments, min(wanted, threads))
    finally:
        _pool.release()


def compile_kernel(function: Any, signature: str, parallel: bool = False) -> Any:
    if parallel:
        _start_pool()
    decorator = functools.partial(numba.njit, nogil=True, no_cfunc_wrapper=True, parallel=parallel)
    # What `compile` returns is called with no search for a matching signature.
    return cached(decorator, function, function.__name__).compile(signature)


def _run_on_fewer(parallel: Any, arguments: tuple[Any, ...], threads: int) -> None:
    before = numba.get_num_threads()
    numba.set_num_threads(threads)
    try:
        parallel(arguments, threads)
    finally:
        numba.set_num_threads(before)


def _walk_serially(arguments: tuple[int, int, Addresses]) -> None:
    walk, count, addresses = arguments
    call(walk, (0, count, *addresses))


def _walk_in_parallel(arguments: tuple[int, int, Addresses], threads: int) -> None:
    walk, count, addresses = arguments
    per_thread = (count + threads * BLOCK - 1) // (threads * BLOCK) * BLOCK
    for thread in numba.prange(threads):
        first = numba.int64(thread) * per_thread
        call(walk, (first, min(first + per_thread, count), *addresses))


@functools.cache
def _walker_at() -> int:
    return walker().address


@functools.cache
def _serial() -> Any:
    return compile_kernel(_walk_serially, f"void({_ARGUMENTS})")


@functools.cache
def _parallel() -> Any:
    return compile_kernel(_walk_in_parallel, f"void({_ARGUMENTS}, i8)", parallel=True)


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
