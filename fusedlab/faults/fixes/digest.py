"""A tensor in a few numbers, so that two processes can compare whole runs."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

_BUCKETS = 31
ROUNDING = 1e-5  # relative to a tensor's norm


class Digest(NamedTuple):
    """`sums` adds the elements into a few buckets with random signs, which keeps distances."""

    dtype: str
    shape: tuple[int, ...]
    history: int
    not_finite: tuple[int, int]  # how many elements are infinite, and how many are NaN
    norm: float
    sums: tuple[float, ...]

    def is_close(self, other: "Digest") -> bool:
        if self[:4] != other[:4]:
            return False
        is_rounded = "float" in self.dtype or "complex" in self.dtype
        rounding = ROUNDING**2 if self.dtype == "torch.float64" else ROUNDING * is_rounded
        return math.dist(self.sums, other.sums) <= rounding * self.norm


def digest(tensor: Tensor, history: int) -> Digest:
    values = tensor.detach().to_dense().cpu()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    values = values.flatten().double()
    not_finite = (0, 0)
    if not math.isfinite(norm := values.norm().item()):
        not_finite = int(values.isinf().sum()), int(values.isnan().sum())
        values = values.nan_to_num(0, 0, 0)
        norm = values.norm().item()
    if len(values) > _BUCKETS:
        values = torch.nn.functional.pad(values, (0, -len(values) % _BUCKETS))
        values = (values * _signs(len(values))).view(-1, _BUCKETS).sum(0)
    shape = tuple(tensor.shape)
    return Digest(str(tensor.dtype), shape, history, not_finite, norm, tuple(values.tolist()))


@lru_cache(maxsize=64)
def _signs(count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)  # not the program's stream
    return torch.randint(2, (count,), generator=generator, dtype=torch.int8, device="cpu") * 2 - 1
