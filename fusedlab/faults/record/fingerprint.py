"""Checksums of a tensor's memory, which notice the writes that no version counter does."""

import ctypes
import zlib
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from fusedlab.observe import internals

_SMALL = 1 << 16  # bytes; above this, summing with PyTorch beats a CRC
_COLUMNS = 1021  # a prime, so that swapping rows of a tensor moves values between columns
_Memory = ctypes.c_char * _SMALL
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class Region(NamedTuple):
    """The bytes of a storage that a tensor covers: runs of `length`, repeated along `outer`."""

    start: int
    length: int
    outer: tuple[tuple[int, int], ...]  # (count, stride) pairs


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


def checksum_of(tensor: Tensor) -> int | None:
    return checksum(internals.storage_of(tensor), region_of(tensor))


def checksum(storage: UntypedStorage | None, region: Region | None) -> int | None:
    """None where the memory cannot be read now."""
    if storage is None or region is None:
        return None
    start, length, outer = region
    reach = sum((count - 1) * stride for count, stride in outer) if outer else 0
    if start + reach + length > storage.nbytes():  # sharded training frees storages for a while
        return None
    device = storage.device
    if device.type == "cpu" and not outer and length <= _SMALL:
        return _crc(storage.data_ptr() + start, length)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    steps = (start, length, *(stride for _, stride in outer))
    width = next(width for width in _WORDS if all(step % width == 0 for step in steps))
    words = torch.empty(0, dtype=_WORDS[width], device=device).set_(
        storage,
        start // width,
        (*(count for count, _ in outer), length // width),
        (*(stride // width for _, stride in outer), 1),
    )
    return _crc_of_sums(words.contiguous().view(-1))


def _crc_of_sums(words: Tensor) -> int:
    rows = len(words) // _COLUMNS
    if rows:
        rows -= 1 - rows % 2  # an even number of flipped sign bits would cancel
        sums = words[: rows * _COLUMNS].view(rows, _COLUMNS).sum(0, dtype=words.dtype)
        words = torch.cat([sums, words[rows * _COLUMNS :]])
    words = words.cpu()
    return _crc(words.data_ptr(), words.nbytes)


def _crc(address: int, length: int) -> int:
    # Not through .numpy(), which would leave the storage unable to resize.
    return zlib.crc32(memoryview(_Memory.from_address(address))[:length])
