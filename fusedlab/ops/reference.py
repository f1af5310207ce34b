"""The back end in plain torch. It runs on any device, and defines what the kernels must compute.

All back ends share one contract:

1. Operands have one shape and any strides, and `target` may be `source`. In "backward", `source`
   is the incoming gradient.
2. Elements are numbered in row-major order, and element i gets the seed's i-th random number.
   With `channels`, those strides pick the number instead. A `seed` of None keeps everything.
3. Where a rule saves bits, "forward" writes them to `saved`: bit j of byte i is element 8i + j's.
4. A dropped element's bit is clear. If backward draws the mask again, it may have either value.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedlab.ops.internals import is_exporting
from fusedlab.ops.philox import random_words
from fusedlab.ops.spec import Spec


def run(
    direction: str,
    source: Tensor,
    target: Tensor,
    saved: Tensor | None,
    seed: Tensor | None,
    channels: list[int] | None,
    spec: Spec,
) -> None:
    if direction == "backward" and saved is not None:
        target.copy_(gradient(source, saved, seed, channels, spec))
        return
    x = _widen(source)
    rule, (a, b) = spec.rule, _arguments(spec, x)
    keep = keep_mask(x, seed, channels, spec)
    if saved is not None and rule.bit is not None:
        saved.copy_(_pack(rule.bit(x, a, b) & keep))
    target.copy_(torch.where(keep, rule.value(x, a, b) * spec.scale, 0.0))


def gradient(
    grad: Tensor, saved: Tensor, seed: Tensor | None, channels: list[int] | None, spec: Spec
) -> Tensor:
    """The input's gradient, in ops that can be differentiated once more."""
    g = _widen(grad) * spec.scale
    saved = _unpack(saved, g.shape) if spec.rule.saves == "bit" else _widen(saved) * spec.unscale
    result = spec.rule.gradient(g, saved, *_arguments(spec, g))
    return torch.where(keep_mask(g, seed, channels, spec), result, 0.0).to(grad.dtype)


def keep_mask(like: Tensor, seed: Tensor | None, channels: list[int] | None, spec: Spec) -> Tensor:
    """True where dropout keeps an element; broadcasts against `like`."""
    if seed is None:
        return torch.ones((), dtype=torch.bool, device=like.device)
    if channels is None:
        return (draws(like.numel(), seed) >= spec.threshold).reshape(like.shape)
    # A stride of 0 marks a dimension that shares its channel's number.
    shape = [size if stride else 1 for size, stride in zip(like.shape, channels, strict=True)]
    count = math.prod(shape)
    numbers = torch.arange(count, device=like.device).as_strided(shape, channels)
    return (draws(count, seed) >= spec.threshold)[numbers]


def draws(count: int, seed: Tensor) -> Tensor:
    """The first `count` 16-bit random numbers of a seed."""
    counter = torch.arange((count + 7) // 8, device=seed.device)
    halves = [half for word in random_words(counter, seed) for half in (word & 0xFFFF, word >> 16)]
    numbers = torch.stack([half.int() for half in halves], dim=-1).flatten()
    # Not a slice, whose bound torch.export cannot prove for a dynamic size.
    return numbers.as_strided((count,), (1,)) if is_exporting() else numbers[:count]


def _widen(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _arguments(spec: Spec, like: Tensor) -> tuple[Tensor, Tensor]:
    a, b = (torch.full((), v, dtype=like.dtype, device=like.device) for v in (spec.a, spec.b))
    return a, b


def _pack(flags: Tensor) -> Tensor:
    octets = F.pad(flags.flatten().to(torch.uint8), (0, -flags.numel() % 8)).view(-1, 8)
    return (octets << _shifts(flags)).sum(dim=1, dtype=torch.uint8)


def _unpack(bits: Tensor, shape: Sequence[int]) -> Tensor:
    flags = (bits.unsqueeze(1) >> _shifts(bits)) & 1
    return flags.flatten()[: math.prod(shape)].bool().view(tuple(shape))


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=like.device)
