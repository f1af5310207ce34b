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
from fusedlab.ops.cpu.memory import copy, pointer, stack_words
from fusedlab.ops.cpu.step import LANES

BLOCK = 1024  # elements; all the buffers together fit in the L1 cache
BUFFER_WORDS = 4 * BLOCK
SOURCE, TARGET, SAVED, DRAWS = range(4)

# One call, as `launch.py` packs it. An operand has an address (0 if absent) and the address of
# its runs (0 if it is contiguous): size, stride, size, stride, ... innermost first, then a 0.
JOB = np.dtype(
    [("addresses", "i8", 4), ("runs", "i8", 4)]
    + [(name, "i8") for name in ("bits", "seed", "kernel", "item_size", "writes_bits", "threshold")]
    + [(name, "f8") for name in ("scale", "unscale", "a", "b")]
)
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
def _stage(job: Any, operand: int, first: int, count: int, buffers: int, done: bool) -> int:
    """Return where the kernel finds a block. Fill an input's buffer, or empty the target's."""
    address, runs = job.addresses[operand], job.runs[operand]
    if address == 0:
        return 0
    size = 2 if operand == DRAWS else job.item_size
    offset, left, stride = _locate(runs, first)
    if stride == 1 and left >= count and count % LANES == 0:
        return address + offset * size
    buffer = buffers + operand * BLOCK * 8
    moved = 0
    while moved < count and (done or operand != TARGET):
        offset, left, stride = _locate(runs, first + moved)
        left = min(left, count - moved)
        if done:
            copy(address + offset * size, stride, buffer + moved * size, 1, left, size)
        else:
            copy(buffer + moved * size, 1, address + offset * size, stride, left, size)
        moved += left
    return buffer


def _walk(jobs: Any, first: int, end: int) -> None:
    job = numba.carray(jobs, 1)[0]
    buffers, spare_bits = stack_words(BUFFER_WORDS), stack_words(1)
    dense = (job.runs[SOURCE] | job.runs[TARGET] | job.runs[SAVED] | job.runs[DRAWS]) == 0
    at = pointer(stack_words(4), np.int64)
    while first < end:
        count = end - first if dense else min(BLOCK, end - first)
        if count > LANES:
            count -= count % LANES  # leaves the ragged end for a round of its own
        for operand in range(4):
            at[operand] = _stage(job, operand, first, count, buffers, False)
        bits = job.bits + first // 8 if job.bits else 0
        ragged_bytes = (count + 7) // 8 if bits and count < LANES else 0
        real, spare = pointer(bits, np.uint8), pointer(spare_bits, np.uint8)
        for i in range(ragged_bytes):
            spare[i] = real[i]
        places = (
            at[SOURCE],
            at[TARGET],
            at[SAVED],
            at[DRAWS],
            spare_bits if ragged_bytes else bits,
        )
        numbers = (first, count, job.seed, job.threshold, job.scale, job.unscale, job.a, job.b)
        call(job.kernel, places + numbers)
        _stage(job, TARGET, first, count, buffers, True)
        for i in range(ragged_bytes * job.writes_bits):
            real[i] = spare[i]
        first += count


@functools.cache
def walker() -> Any:
    """A C function of a job's address and the range of elements to do."""
    signature = types.void(types.CPointer(numba.from_dtype(JOB)), types.int64, types.int64)
    return cached(functools.partial(numba.cfunc, signature, error_model="numpy"), _walk, "walk")
