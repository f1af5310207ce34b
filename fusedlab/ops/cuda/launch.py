"""Launch the Triton kernels on the tensor's device and its current stream, with no host sync."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from fusedlab.ops.cuda import primitives
from fusedlab.ops.cuda.addressing import Indexing, indexing_for
from fusedlab.ops.cuda.kernels import backward_kernel, channel_kernel, forward_kernel
from fusedlab.ops.layout import channel_count
from fusedlab.ops.primitives import rebind
from fusedlab.ops.spec import Spec

ROWS = 256
BLOCK = 8 * ROWS
WARPS = 4
NARROW = 2**31 - BLOCK  # below this, indices have 32 bits, as a GPU's integer units do
_CONTIGUOUS = (triton.language.constexpr(True), 1)


def why_unavailable(device: torch.device, dtype: torch.dtype) -> str | None:
    if triton.knobs.runtime.interpret:
        return None
    if device.type != "cuda" or not torch.cuda.is_available():
        return "it needs a CUDA tensor"
    if torch.cuda.get_device_capability(device) < (7, 0):  # PyTorch's own limit for Triton
        return "Triton needs compute capability 7.0 or later"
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
    rule, count = spec.rule, source.numel()
    reach = max(_reach(x) for x in (source, target, saved) if x is not None)
    width = 32 if max(count, reach) < NARROW else 64  # of an index, in bits
    written = (
        (None, None) if target is source and direction == "forward" else _operand(target, width)
    )
    operands = (*_operand(source, width), *written)
    with torch.cuda.device(source.get_device()):
        noise, channel_indexing = seed, None
        if seed is not None and channels is not None:
            channel_indexing = _indexing(source.shape, tuple(channels), width)
            noise = source.new_empty(channel_count(source.shape, channels), dtype=torch.int8)
            _launch(channel_kernel, len(noise), width, noise, seed, len(noise), spec.threshold)
        dropout = (noise, channel_indexing, count, spec.threshold, spec.scale)
        if direction == "forward":
            activation = (spec.a, spec.b, _jit(rule.value), rule.bit and _jit(rule.bit))
            _launch(forward_kernel, count, width, *operands, saved, *dropout, *activation)
        elif saved is not None:
            stored = (saved.contiguous(), None) if rule.saves == "bit" else _operand(saved, width)
            gradient = (spec.unscale, spec.a, spec.b, _jit(rule.gradient))
            _launch(backward_kernel, count, width, *operands, *stored, *dropout, *gradient)


def _launch(kernel: Any, count: int, width: int, *arguments: object) -> None:
    index = triton.language.uint32 if width == 32 else triton.language.uint64
    # With no fused multiply-adds, a GPU rounds where the interpreter and the reference do.
    kernel[((count + BLOCK - 1) // BLOCK,)](
        *arguments, index, ROWS, num_warps=WARPS, enable_fp_fusion=False
    )


def _operand(x: Tensor, width: int) -> tuple[Tensor, Indexing]:
    return x, _CONTIGUOUS if x.is_contiguous() else _indexing(x.shape, x.stride(), width)


@functools.lru_cache(maxsize=256)
def _indexing(shape: tuple[int, ...], strides: tuple[int, ...], width: int) -> Indexing:
    """`indexing_for` with its flag as a constant, so only one form of a kernel is compiled."""
    by_rows, *numbers = indexing_for(shape, strides, width)
    return triton.language.constexpr(by_rows), *numbers


def _reach(x: Tensor) -> int:
    """How far the last element lies from the first."""
    if x.is_contiguous():
        return x.numel() - 1
    return sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


@functools.cache
def _jit(formula: Callable[..., Any]) -> Any:
    tl = triton.language
    return triton.jit(rebind(formula, primitives, tl=tl, Value=tl.tensor))
