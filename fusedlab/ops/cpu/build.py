"""Compile kernels with Numba on first use, and keep them in its cache on disk."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fusedlab.ops.cpu import kernels
from fusedlab.ops.cpu.simd import I64
from fusedlab.ops.cpu.step import FLOATS, INTEGERS, LANES, Step
from fusedlab.ops.recipe import RULES

SIGNATURE = types.void(*[types.int64] * len(INTEGERS), *[types.float64] * len(FLOATS))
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
def kernel(direction: str, rule: str, dtype: str, noise: str) -> Any:
    """A C function that runs a kernel over `count` contiguous elements, a multiple of LANES."""
    variant = f"{direction}.{rule}.{dtype}.{noise}"

    def loop(
        source: int, target: int, saved: int, draws: int, bits: int,
        first: int, count: int, seed: int, threshold: int,
        scale: float, unscale: float, a: float, b: float,
    ) -> None:  # fmt: skip
        integers = (source, target, saved, draws, bits, first, count, seed, threshold)
        _emit_loop(variant, integers, (scale, unscale, a, b))

    return cached(functools.partial(numba.cfunc, SIGNATURE), loop, variant.replace(".", "_"))


@intrinsic(prefer_literal=True)
def _emit_loop(typing_context: Any, variant: Any, integers: Any, floats: Any) -> Any:
    direction, rule, dtype, noise = variant.literal_value.split(".")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        numbers = [n for group in values[1:] for n in cgutils.unpack_tuple(builder, group)]
        arguments = dict(zip(INTEGERS + FLOATS, numbers, strict=True))
        with cgutils.for_range_slice(builder, I64(0), arguments["count"], I64(LANES)) as (at, _):
            step = Step(builder, arguments, at, dtype, noise)
            if direction == "draws":
                step.write_draws()
            else:
                getattr(kernels, direction)(step, RULES[rule])

    return types.void(variant, integers, floats), generate


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
