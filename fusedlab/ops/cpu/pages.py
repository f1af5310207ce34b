"""Ask Linux for huge pages under a large new output, as NumPy does for its arrays."""

import ctypes
import functools
import mmap
from typing import Any

from torch import Tensor

# malloc maps a block of this size afresh each time, and its page faults cost more than the kernel.
FRESH_BYTES = 32 << 20


def prefer_huge(target: Tensor) -> None:
    """It is only advice: it changes no value, and the system may refuse it."""
    if hasattr(mmap, "MADV_HUGEPAGE") and target.is_contiguous():
        lead = -target.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(target.data_ptr() + lead), target.nbytes - lead
        _libc().madvise(start, ctypes.c_size_t(length - length % mmap.PAGESIZE), mmap.MADV_HUGEPAGE)


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None)
