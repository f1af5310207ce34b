"""Hand a kernel contiguous blocks of its operands, whatever their strides.

1. An operand that is contiguous over a block is used where it lies.
2. Any other is copied through a small buffer on the stack. So is the end of every operand, if it
   does not fill a whole step.
3. This code is the same for every kernel, so it is compiled once.
"""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fusedlab.ops.cpu.build import JOB, cached
from fusedlab.ops.cpu.draws import SEGMENT
from fusedlab.ops.cpu.simd import I64, LANES

BLOCK = 1024  # elements; all the buffers together fit in the L1 cache
JOB_WORDS = JOB.itemsize // 8
COPY_IN, NO_COPY, COPY_OUT = range(3)
_inner = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


@intrinsic
def call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call the C function at an address, which returns nothing."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        unpacked = [builder.extract_value(values[1], i) for i in range(len(arguments))]
        function_type = ir.FunctionType(ir.VoidType(), [value.type for value in unpacked])
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), unpacked)

    return types.void(types.int64, arguments), generate


@intrinsic
def pointer(typing_context: Any, address: Any, kind: Any) -> Any:
    """An address as a pointer to a NumPy scalar or record type."""
    result = types.CPointer(kind.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, kind), generate


@intrinsic(prefer_literal=True)
def _stack_words(typing_context: Any, count: Any) -> Any:
    """The address of `count` 64-bit words on the calling function's stack."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(I64, cgutils.intp_t(count.literal_value))
        space.align = 64
        return builder.ptrtoint(space, I64)

    return types.int64(count), generate


@_inner
def _copy_items(to: Any, to_step: int, source: Any, source_step: int, count: int) -> None:
    # The first two cases are separate so that LLVM vectorises them.
    if to_step == 1 and source_step == 1:
        for i in range(count):
            to[i] = source[i]
    elif to_step == 1 and source_step == 0:
        item = source[0]
        for i in range(count):
            to[i] = item
    else:
        for i in range(count):
            to[i * to_step] = source[i * source_step]


@_inner
def _copy(to: int, to_step: int, source: int, source_step: int, count: int, size: int) -> None:
    """Copy `count` items of `size` bytes. The steps count items too."""
    if size == 2:
        _copy_items(pointer(to, np.int16), to_step, pointer(source, np.int16), source_step, count)
    elif size == 4:
        _copy_items(pointer(to, np.int32), to_step, pointer(source, np.int32), source_step, count)
    else:
        _copy_items(pointer(to, np.int64), to_step, pointer(source, np.int64), source_step, count)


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
    """The address of an operand's block: its own if it is contiguous, and else the buffer's."""
    if address == 0:
        return 0
    offset, left, stride = _locate(runs, block.first)
    if stride == 1 and left >= block.length and block.length % LANES == 0:
        return address + offset * size
    moved = 0
    while moved < block.length and move != NO_COPY:
        offset, left, stride = _locate(runs, block.first + moved)
        left = min(left, block.length - moved)
        if move == COPY_OUT:
            _copy(address + offset * size, stride, buffer + moved * size, 1, left, size)
        else:
            _copy(buffer + moved * size, 1, address + offset * size, stride, left, size)
        moved += left
    return buffer


def _walk(
    first: int, end: int, job_at: int, source: int, target: int, saved: int, seed: int
) -> None:
    block_at, scratch_bits = _stack_words(JOB_WORDS), _stack_words(1)
    _copy(block_at, 1, job_at, 1, JOB_WORDS, 8)  # a block is a short, contiguous job
    job = numba.carray(pointer(job_at, JOB), 1)[0]
    block = numba.carray(pointer(block_at, JOB), 1)[0]
    block.seed = pointer(seed, np.int64)[0] if seed else 0
    source_buffer, target_buffer = _stack_words(BLOCK), _stack_words(BLOCK)
    saved_buffer, draws_buffer = _stack_words(BLOCK), _stack_words(BLOCK)
    size = job.item_size
    dense = (job.source_runs | job.target_runs | job.saved_runs | job.draws_runs) == 0
    while first < end:
        count = min(end - first, SEGMENT - first % SEGMENT, SEGMENT if dense else BLOCK)
        if count > LANES:
            count -= count % LANES  # the incomplete last step gets its own block
        block.first, block.length = first, count
        block.source = _stage(source, job.source_runs, size, block, source_buffer, COPY_IN)
        block.target = _stage(target, job.target_runs, size, block, target_buffer, NO_COPY)
        block.draws = _stage(job.draws, job.draws_runs, 2, block, draws_buffer, COPY_IN)
        bits = saved + first // 8 if saved and job.saves_bits else 0
        last_bytes = (count + 7) // 8 if bits and count < LANES else 0
        real, scratch = pointer(bits, np.uint8), pointer(scratch_bits, np.uint8)
        for i in range(last_bytes):
            scratch[i] = real[i]
        if job.saves_bits:
            block.saved = scratch_bits if last_bytes else bits
        else:
            block.saved = _stage(saved, job.saved_runs, size, block, saved_buffer, COPY_IN)
        call(job.kernel, (block_at,))
        _stage(target, job.target_runs, size, block, target_buffer, COPY_OUT)
        for i in range(last_bytes * job.is_forward):
            real[i] = scratch[i] & (1 << min(count - 8 * i, 8)) - 1  # clear the padding's bits
        first += count


@functools.cache
def walker() -> Any:
    """A C function that takes a range of elements, and the addresses of a job and its tensors."""
    decorator = functools.partial(numba.cfunc, types.void(*[types.int64] * 7), error_model="numpy")
    return cached(decorator, _walk, "walk")
