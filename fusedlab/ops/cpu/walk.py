"""Feed a kernel contiguous stretches of its operands, whatever their strides.

An operand that is not contiguous over a block, and the ragged end of any operand, pass through a
small buffer on the stack. This code is the same for every kernel, so it is compiled once.
"""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fusedlab.ops.cpu.build import cached
from fusedlab.ops.cpu.draws import ERA
from fusedlab.ops.cpu.job import JOB
from fusedlab.ops.cpu.memory import copy, pointer, stack_words
from fusedlab.ops.cpu.simd import LANES

BLOCK = 1024  # elements; all the buffers together fit in the L1 cache
JOB_WORDS = JOB.itemsize // 8
FILL, LEAVE, EMPTY = range(3)
_inner = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


@intrinsic
def call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address, which returns nothing."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        unpacked = [builder.extract_value(values[1], i) for i in range(len(arguments))]
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in unpacked])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), unpacked)

    return types.void(types.int64, arguments), generate


@_inner
def _locate(runs: int, index: int) -> tuple[int, int, int]:
    """An element's offset, how many elements are left in its run, and their stride."""
    if runs == 0:
        return index, 1 << 62, 1
    numbers = pointer(runs, np.int64)
    left = numbers[0] - index % numbers[0]
    offset, at = 0, 0
    while numbers[at] != 0:
        offset += index % numbers[at] * numbers[at + 1]
        index //= numbers[at]
        at += 2
    return offset, left, numbers[1]


@_inner
def _stage(address: int, runs: int, size: int, block: Any, buffer: int, move: int) -> int:
    """Where the kernel finds an operand's block. Fill or empty the buffer, as `move` says."""
    if address == 0:
        return 0
    offset, left, stride = _locate(runs, block.first)
    if stride == 1 and left >= block.length and block.length % LANES == 0:
        return address + offset * size
    moved = 0
    while moved < block.length and move != LEAVE:
        offset, left, stride = _locate(runs, block.first + moved)
        left = min(left, block.length - moved)
        if move == EMPTY:
            copy(address + offset * size, stride, buffer + moved * size, 1, left, size)
        else:
            copy(buffer + moved * size, 1, address + offset * size, stride, left, size)
        moved += left
    return buffer


def _walk(
    first: int, end: int, job_at: int, source: int, target: int, saved: int, seed: int
) -> None:
    block_at, spare_bits = stack_words(JOB_WORDS), stack_words(1)
    copy(block_at, 1, job_at, 1, JOB_WORDS, 8)  # a block is a short, contiguous job
    job = numba.carray(pointer(job_at, JOB), 1)[0]
    block = numba.carray(pointer(block_at, JOB), 1)[0]
    block.seed = pointer(seed, np.int64)[0] if seed else 0
    source_buffer, target_buffer = stack_words(BLOCK), stack_words(BLOCK)
    saved_buffer, draws_buffer = stack_words(BLOCK), stack_words(BLOCK)
    size = job.item_size
    dense = (job.source_runs | job.target_runs | job.saved_runs | job.draws_runs) == 0
    while first < end:
        count = min(end - first, ERA - first % ERA, ERA if dense else BLOCK)
        if count > LANES:
            count -= count % LANES  # leaves the ragged end for a round of its own
        block.first, block.length = first, count
        block.source = _stage(source, job.source_runs, size, block, source_buffer, FILL)
        block.target = _stage(target, job.target_runs, size, block, target_buffer, LEAVE)
        block.draws = _stage(job.draws, job.draws_runs, 2, block, draws_buffer, FILL)
        bits = saved + first // 8 if saved and job.saves_bits else 0
        ragged_bytes = (count + 7) // 8 if bits and count < LANES else 0
        real, spare = pointer(bits, np.uint8), pointer(spare_bits, np.uint8)
        for i in range(ragged_bytes):
            spare[i] = real[i]
        if job.saves_bits:
            block.saved = spare_bits if ragged_bytes else bits
        else:
            block.saved = _stage(saved, job.saved_runs, size, block, saved_buffer, FILL)
        call(job.kernel, (block_at,))
        _stage(target, job.target_runs, size, block, target_buffer, EMPTY)
        for i in range(ragged_bytes * job.is_forward):
            real[i] = spare[i] & (1 << min(count - 8 * i, 8)) - 1  # no bits of the buffer's litter
        first += count


@functools.cache
def walker() -> Any:
    """A C function of the range of elements to do, and the addresses of a job and its tensors."""
    decorator = functools.partial(numba.cfunc, types.void(*[types.int64] * 7), error_model="numpy")
    return cached(decorator, _walk, "walk")
