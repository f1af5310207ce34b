"""The kernels' arguments. Python packs them, and the walker and the kernels read them by name."""

import struct
from typing import NamedTuple

import numpy as np


class Job(NamedTuple):
    """An address is 0 for what is absent."""

    kernel: int
    length: int  # in elements
    target: int
    source: int = 0
    saved: int = 0
    draws: int = 0
    bits: int = 0
    # The address of size, stride, size, stride, ... innermost first, then a 0. 0 if contiguous.
    target_runs: int = 0
    source_runs: int = 0
    saved_runs: int = 0
    draws_runs: int = 0
    first: int = 0  # the number of the element at the addresses
    item_size: int = 0
    writes_bits: int = 0
    seed: int = 0
    threshold: int = 0
    scale: float = 0.0
    unscale: float = 0.0
    a: float = 0.0
    b: float = 0.0


_CODES = {name: "d" if kind is float else "q" for name, kind in Job.__annotations__.items()}
RECORD = np.dtype(list(_CODES.items()))
pack = struct.Struct("".join(_CODES.values())).pack
