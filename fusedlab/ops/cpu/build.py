"""Compile kernels with Numba on first use, and keep them in its cache on disk.

1. A kernel is a C function with one argument: the address of a job, which is a `JOB` record.
2. There is one kernel for each direction, rule, dtype and kind of noise.
3. A cache entry is named after a digest of the ops' source, so that any edit makes it stale.
"""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fusedlab.ops.cpu import kernels
from fusedlab.ops.cpu.draws import BATCH, DrawsAhead, draw
from fusedlab.ops.cpu.simd import F64, I64, LANES
from fusedlab.ops.spec import RULES

_INTEGERS = (
    # The walker fills these in for each block that it hands to a kernel.
    *("source", "target", "saved"),  # addresses, or 0 if there is no such tensor
    *("first", "length"),  # the number of the first element, and how many there are
    "seed",
    # The address of size, stride, size, stride, ... innermost first, then a 0. 0 if contiguous.
    *("source_runs", "target_runs", "saved_runs", "draws_runs"),
    "draws",  # the address of the channels' random numbers
    *("kernel", "item_size", "saves_bits", "is_forward", "threshold"),
)
_FLOATS = ("scale", "unscale", "a", "b")
_FIELDS = dict.fromkeys(_INTEGERS, "i8") | dict.fromkeys(_FLOATS, "f8")
JOB = np.dtype(list(_FIELDS.items()))

_in_use: list[object] = []  # callers hold only addresses, so compiled code must never be freed


class Job:
    """A JOB record in memory. It keeps alive the arrays whose addresses it holds."""

    def __init__(self, **fields: float | np.ndarray) -> None:
        self.fields, self._record = fields, np.zeros(1, JOB)
        for name, value in fields.items():
            self._record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value
        self.address = self._record.ctypes.data


def cached(decorator: Callable[..., Any], function: Callable[..., Any], name: str) -> Any:
    """Apply a Numba decorator, and cache the result on disk if a folder can be written."""
    # Numba names the entry after the function, and watches only the file that defines it.
    function.__qualname__ = f"{name}_{_source_digest()}"
    try:
        compiled = decorator(cache=True)(function)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        compiled = decorator(cache=False)(function)
    _in_use.append(compiled)
    return compiled


@functools.cache
def kernel(direction: str, rule: str, dtype: torch.dtype, noise: str) -> Any:
    """Compile a kernel. Its operands must be contiguous, and padded to whole steps."""
    variant = f"{direction}.{rule}.{str(dtype).removeprefix('torch.')}.{noise}"

    def loop(job: int) -> None:
        _loop(variant, job)

    return cached(functools.partial(numba.cfunc, "void(i8)"), loop, variant.replace(".", "_"))


@intrinsic(prefer_literal=True)
def _loop(typing_context: Any, variant: Any, job: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_loop(builder, values[1], features(), *variant.literal_value.split("."))

    return types.void(variant, job), generate


def features() -> str:
    """The features of the processor that Numba compiles for, such as "+avx2,-avx512f"."""
    chosen = numba.config.CPU_FEATURES
    return llvm.get_host_cpu_features().flatten() if chosen is None else chosen


def emit_loop(
    builder: Any, job: Any, features: str, direction: str, rule: str, dtype: str, noise: str
) -> None:
    """Write a kernel's LLVM code. It runs on any processor, and is tuned for `features`."""
    fields = ir.LiteralStructType([F64 if kind == "f8" else I64 for kind in _FIELDS.values()])
    record = builder.load(builder.inttoptr(job, fields.as_pointer()))
    arguments = {name: builder.extract_value(record, at) for at, name in enumerate(_FIELDS)}
    arguments["scratch_bits"] = builder.ptrtoint(builder.alloca(I64), I64)
    ahead = DrawsAhead(builder, arguments) if noise == "element" else None
    stride = I64(BATCH if direction == "draws" else LANES)
    with cgutils.for_range_slice(builder, I64(0), arguments["length"], stride) as (at, _):
        of_channels = builder.add(arguments["draws"], builder.mul(at, I64(2)))
        if direction == "draws":
            draw(builder, arguments, at, of_channels)
        else:
            numbers = ahead.address(at) if ahead else of_channels if noise == "channel" else None
            for lanes in _lane_groups(features, direction, rule):
                step = kernels.SimdStep(builder, arguments, at, lanes, dtype, numbers)
                getattr(kernels, direction)(step, RULES[rule])


def _lane_groups(features: str, direction: str, rule: str) -> list[range]:
    """Split a step into the groups of lanes that are computed together.

    AVX2 has only 16 registers and no mask registers, so a whole step spills to the stack. A rule
    that saves a bit is short, and runs faster in groups of 8 lanes (one register) in backward, and
    32 (one word of bits) in forward. A polynomial needs all lanes, to hide its latency.
    """
    is_avx2 = "+avx2" in features and "+avx512f" not in features
    narrow = 32 if direction == "forward" else 8
    width = narrow if is_avx2 and RULES[rule].saves == "bit" else LANES
    return [range(start, start + width) for start in range(0, LANES, width)]


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
