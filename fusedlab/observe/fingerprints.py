"""Tell whether a tensor's values have changed, without keeping a copy of them.

1. A `checksum` is exact. It reads the bytes that a tensor covers, so it notices the writes that no
   version counter does. Up to 128 KiB it is their CRC. Above that it is the CRC of their row and
   column sums, which PyTorch and `checksum_kernel.py` compute alike.
2. A `Sketch` allows for rounding. It compares two runs of the same code, which may have used
   different kernels, or have run in different processes.
"""

import ctypes
import math
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from fusedlab.observe import internals
from fusedlab.observe.internals import outside_transforms

_SMALL = 1 << 17  # bytes; above this, summing with PyTorch beats a CRC
_WIDTHS = (1021, 1031, 1033, 1039, 1049)  # primes
_BUCKETS = 31
_Memory = ctypes.c_char * (1 << 40)
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Region(NamedTuple):
    """The bytes of a storage that a tensor covers: runs of `length`, repeated along `outer`."""

    start: int
    length: int
    outer: tuple[tuple[int, int], ...]  # (count, stride) pairs

    @property
    def end(self) -> int:
        return self.start + self.length + sum((count - 1) * step for count, step in self.outer)


class Sketch(NamedTuple):
    """A tensor summed up in a few numbers. Two sketches differ about as much as their tensors."""

    dtype: str
    shape: tuple[int, ...]
    not_finite: tuple[int, int]  # how many elements are infinite, and how many are NaN
    norm: float
    sums: tuple[float, ...]  # of the elements, with random signs

    def is_close(self, other: "Sketch", tolerance: float) -> bool:
        """Whether the two tensors agree, within a tolerance relative to this one's norm."""
        is_alike = self[:3] == other[:3]
        return is_alike and math.dist(self.sums, other.sums) <= tolerance * self.norm


def sketch_of(tensor: Tensor) -> Sketch:
    with outside_transforms():
        values = tensor.detach().to_dense()
        values = values if values.is_cuda else values.cpu()  # not every device has float64
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        values = values.flatten().double()
        not_finite = (0, 0)
        if not math.isfinite(norm := values.norm().item()):
            not_finite = int(values.isinf().sum()), int(values.isnan().sum())
            values = values.nan_to_num(0, 0, 0)
            norm = values.norm().item()
        if len(values) > _BUCKETS:
            values = torch.nn.functional.pad(values, (0, -len(values) % _BUCKETS))
            signs = _signs(len(values).bit_length(), values.device)[: len(values)]
            values = (values * signs).view(-1, _BUCKETS).sum(0)
        sums = tuple(values.tolist())
    return Sketch(str(tensor.dtype), tuple(tensor.shape), not_finite, norm, sums)


@cache
def _signs(bits: int, device: torch.device) -> Tensor:
    """A fixed table of 2**bits random signs, so that tensors of many sizes share a few tables."""
    generator = torch.Generator().manual_seed(0)  # not the program's stream
    draws = torch.randint(2, (1 << bits,), generator=generator, dtype=torch.int8, device="cpu")
    return (draws * 2 - 1).to(device)


def may_overlap(one: Region | None, other: Region | None) -> bool:
    """Whether two regions of a storage may share bytes. An unknown region, None, may."""
    return one is None or other is None or (one.start < other.end and other.start < one.end)


def region_of(tensor: Tensor) -> Region | None:
    if not internals.has_values(tensor) or tensor.numel() == 0:
        return None
    width = tensor.element_size()
    start = int(tensor.storage_offset()) * width
    if tensor.is_contiguous():
        return Region(start, tensor.numel() * width, ())
    length, outer = width, []
    for stride, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride * width == length:
            length *= count
        elif stride and count > 1:
            outer.append((count, stride * width))
    return Region(start, length, tuple(reversed(outer)))


def checksum_of(tensor: Tensor, strides: tuple[int, ...] = ()) -> int | None:
    """A tensor's checksum. With `strides`, the one that it would have in that layout."""
    if strides and len(strides) == tensor.dim() and strides != tensor.stride():
        with outside_transforms():
            once = tensor.detach()[tuple(slice(None if stride else 1) for stride in strides)]
            order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
            tensor = once.permute(order).contiguous()
    return checksum(internals.storage_of(tensor), region_of(tensor))


def checksum(storage: UntypedStorage | None, region: Region | None) -> int | None:
    """The checksum of the region's bytes, in order. None if the memory cannot be read now."""
    if storage is None or region is None:
        return None
    if region.end > storage.nbytes():  # sharded training frees storages for a while
        return None
    start, length, outer = region
    device = storage.device
    if device.type == "cpu" and not outer:
        address = storage.data_ptr() + start
        if length <= _SMALL:
            return _crc(address, length)
        if address % 8 == 0 and (sums := _kernel.worth_using(length)):
            rows, width = _table_shape(length)
            folded = 8 * rows * width
            return _crc(address + folded, length - folded, zlib.crc32(sums(address, rows, width)))
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    steps = (start, length, *(stride for _, stride in outer))
    width = next(width for width in _WORDS if all(step % width == 0 for step in steps))
    with outside_transforms():
        words = torch.empty(0, dtype=_WORDS[width], device=device).set_(
            storage,
            start // width,
            (*(count for count, _ in outer), length // width),
            (*(stride // width for _, stride in outer), 1),
        )
        data = (words.clone() if start % 8 else words).contiguous().view(-1).view(torch.uint8)
        digest = (data if len(data) <= _SMALL else _sums(data)).cpu()
    return _crc(digest.data_ptr(), len(digest))


def checksum_of_array(array: np.ndarray) -> int:
    return zlib.crc32(array.tobytes())


def _sums(data: Tensor) -> Tensor:
    """Fold the bytes into a table of words, and add up each row and each column.

    Either alone is blind to values that move along it.
    """
    rows, width = _table_shape(len(data))
    table = data[: 8 * width * rows].view(torch.int64).view(rows, width)
    sums = torch.cat([table.sum(0), table.sum(1)])
    return torch.cat([sums.view(torch.uint8), data[table.nbytes :]])


def _table_shape(length: int) -> tuple[int, int]:
    """The rows and the width of the table that `_sums` folds so many bytes into.

    The width divides none of the tensor's sizes. So the tensor's own rows, which programs do
    shuffle, never line up with the table's.
    """
    width = next(width for width in _WIDTHS if length % width)
    return length // (8 * width), width


def _crc(address: int, length: int, so_far: int = 0) -> int:
    # Not through .numpy(), which would leave the storage unable to resize.
    return zlib.crc32(memoryview(_Memory.from_address(address))[:length], so_far)


class _ChecksumKernel:
    """Loads the Numba kernel, which gives the same sums as `_sums` in a third of the time."""

    def __init__(self) -> None:
        self.bytes_to_wait = 1 << 30  # Numba takes a second to load, which a short run would feel
        self._is_tried = False
        self._sums: Callable[[int, int, int], bytes] | None = None

    def worth_using(self, length: int) -> Callable[[int, int, int], bytes] | None:
        self.bytes_to_wait -= length
        if self.bytes_to_wait < 0 and not self._is_tried:
            self._is_tried = True  # first, as the line tracer may want a checksum during the load
            with suppress(Exception):  # the user's Numba may be off, or too old for their NumPy
                from fusedlab.observe import checksum_kernel

                self._sums = checksum_kernel.loaded()
        return self._sums


_kernel = _ChecksumKernel()
