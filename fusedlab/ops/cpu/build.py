"""Compile kernels with Numba on first use, and keep them in its cache on disk."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fusedlab.ops.cpu import kernels
from fusedlab.ops.cpu.draws import BATCH, DrawsAhead, draw
from fusedlab.ops.cpu.job import FIELDS
from fusedlab.ops.cpu.simd import F64, I64, LANES
from fusedlab.ops.cpu.step import Step
from fusedlab.ops.spec import RULES

_in_use: list[object] = []  # callers hold only addresses, so compiled code is never let go


def cached(decorator: Callable[..., Any], function: Callable[..., Any], name: str) -> Any:
    """Apply a Numba decorator, with a cache entry that any edit to the ops makes stale."""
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
    """A C function of a job's address. Operands are contiguous, and padded to whole steps."""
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
    """Those of the processor that Numba compiles for, such as "+avx2,-avx512f"."""
    chosen = numba.config.CPU_FEATURES
    return llvm.get_host_cpu_features().flatten() if chosen is None else chosen


def emit_loop(
    builder: Any, job: Any, features: str, direction: str, rule: str, dtype: str, noise: str
) -> None:
    """Write a kernel's LLVM code. It is right on any processor, and tuned for one's features."""
    fields = ir.LiteralStructType([F64 if kind == "f8" else I64 for kind in FIELDS.values()])
    record = builder.load(builder.inttoptr(job, fields.as_pointer()))
    arguments = {name: builder.extract_value(record, at) for at, name in enumerate(FIELDS)}
    arguments["unwanted_bits"] = builder.ptrtoint(builder.alloca(I64), I64)
    ahead = DrawsAhead(builder, arguments) if noise == "element" else None
    stride = I64(BATCH if direction == "draws" else LANES)
    with cgutils.for_range_slice(builder, I64(0), arguments["length"], stride) as (at, _):
        of_channels = builder.add(arguments["draws"], builder.mul(at, I64(2)))
        if direction == "draws":
            draw(builder, arguments, at, of_channels)
        else:
            numbers = ahead.address(at) if ahead else of_channels if noise == "channel" else None
            for lanes in _portions(features, direction, rule):
                step = Step(builder, arguments, at, lanes, dtype, numbers)
                getattr(kernels, direction)(step, RULES[rule])


def _portions(features: str, direction: str, rule: str) -> list[range]:
    """The lanes of a step that are worked on together.

    AVX2 has 16 registers and none for flags, so a whole step spills. A rule that saves a bit is
    short, and runs faster a register at a time, or in forward, with a word of bits at a time.
    A polynomial needs more lanes to fill its waits.
    """
    is_cramped = "+avx2" in features and "+avx512f" not in features
    narrow = 32 if direction == "forward" else 8
    width = narrow if is_cramped and RULES[rule].saves == "bit" else LANES
    return [range(start, start + width) for start in range(0, LANES, width)]


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
