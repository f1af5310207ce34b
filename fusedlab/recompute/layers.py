"""Steps for the layers that cannot simply run again: dropout, max pooling and batch norm."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from fusedlab.observe import internals
from fusedlab.recompute.steps import collecting_saves, convert, whole_storage

# Eight bytes of 0 or 1, read as an int64 and multiplied by this, land in the top byte as bits.
_GATHER_BITS = 0x0102040810204080


def mask_as_bits(mask: Tensor) -> Tensor:
    """PyTorch's dropout saves zeros, and one other value for the elements that it keeps."""
    flags = whole_storage(mask).bool()
    flags = functional.pad(flags, (0, -len(flags) % 8)) if len(flags) % 8 else flags
    return (flags.view(torch.int64) * _GATHER_BITS).bitwise_right_shift_(56).to(torch.uint8)


def mask_from_bits(bits: Tensor, kept: Tensor) -> Tensor:
    numbers = torch.arange(256, device=bits.device)
    is_set = (numbers[:, None] >> numbers[:8] & 1).bool()
    elements_for_byte = torch.where(is_set, kept, kept.new_zeros(()))
    return elements_for_byte.index_select(0, bits.int())


def drop_in_place(x: Tensor, mask: Tensor) -> Tensor:
    return x.mul_(mask[0] if mask.dim() > x.dim() else mask)  # x may have no batch dimension


def drop(x: Tensor, mask: Tensor, scale: float | None, strides: tuple[int, ...]) -> Tensor:
    """A bool mask comes with a scale. Any other has it in its values."""
    if scale is None:
        result = x * (mask[0] if mask.dim() > x.dim() else mask)
    else:
        result = torch.ops.aten.native_dropout_backward(x, mask, scale)
    return result if result.stride() == strides else convert(result, strides, result.dtype)


@lru_cache(maxsize=256)
def dropout_scale(device: torch.device, dtype: torch.dtype, p: float) -> float | None:
    """The scale with which `drop` rounds as an accelerator's fused dropout does, if any does."""
    keeping_generator = torch.random.fork_rng([device], device_type=device.type)
    with internals.no_dispatch_modes(), keeping_generator:
        wide = torch.promote_types(dtype, torch.float32)
        x = torch.linspace(1, 2, 4099, dtype=wide, device=device).to(dtype)
        expected, mask = torch.native_dropout(x, p, True)
        for precision in (wide, dtype):  # in which the kernel may hold its scale
            ones = torch.ones_like(x, dtype=precision)
            scale = torch.native_dropout(ones, p, True)[0].max().item()
            if mask.any() and torch.equal(drop(x, mask, scale, x.stride()), expected):
                return scale
    return None


def pooling_index_dtype(x: Tensor, dims: int) -> torch.dtype:
    """Max pooling saves int64 indices, but each counts only within one channel."""
    return torch.int16 if x.shape[-dims:].numel() <= 2**15 else torch.int32


def pooled(
    x: Tensor,
    indices: Tensor,
    dims: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: torch.dtype,
) -> Tensor:
    """The maxima, with no second search for them."""
    rows = (*x.shape[:-dims], -1)
    maxima = x.reshape(rows).gather(-1, indices.reshape(rows))
    return convert(maxima.view(shape), strides, dtype)


def norm_factors(
    mean: Tensor, inverse_std: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """The mean, the scale and the shift of each channel, in the kernel's own precision."""
    if mean.itemsize < 4:
        mean, inverse_std = mean.float(), inverse_std.float()
    scale = inverse_std if weight is None else inverse_std * weight.detach()
    return torch.stack([mean, scale, torch.zeros_like(mean) if bias is None else bias.detach()])


def normalized(x: Tensor, factors: Tensor) -> Tensor:
    """The second pass of a CPU batch norm, through its kernel for evaluation."""
    mean, scale, shift = factors.unbind()
    return torch.native_batch_norm(x, scale, shift, mean, torch.ones_like(mean), False, 0, 0)[0]


def is_normalized_exactly(x: Tensor, parameters: list[Tensor]) -> bool:
    """Whether `normalized` gives the bits that a batch norm in training does."""
    if not x.is_cpu or not all(each.is_contiguous() for each in parameters):
        return False
    layout = torch.contiguous_format if x.is_contiguous() else torch.channels_last
    dtype = parameters[0].dtype if parameters else x.dtype
    return x.is_contiguous(memory_format=layout) and _kernels_agree(x.dtype, dtype, layout)


@lru_cache
def _kernels_agree(dtype: torch.dtype, weights: torch.dtype, layout: torch.memory_format) -> bool:
    """PyTorch does not promise that the two kernels round alike, so try them."""
    with internals.no_dispatch_modes(), torch.device("cpu"):
        draws = torch.randn(2 + 4 * 35, 67, generator=torch.Generator().manual_seed(0))
        weight, bias = draws[:2].to(weights)
        x = draws[2:].view(4, 67, 5, 7).to(dtype, memory_format=layout).requires_grad_()
        with collecting_saves() as saves:
            expected = functional.batch_norm(x, None, None, weight, bias, True)
        with torch.no_grad():
            again = normalized(x, norm_factors(saves[-2], saves[-1], weight, bias))
            return torch.equal(again, expected)
