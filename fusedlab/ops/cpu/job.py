"""The kernels' arguments, as one record that Python, the walker and the kernels read by name."""

import numpy as np

_INTEGERS = (
    # The walker fills these in, for each stretch of contiguous elements that it hands to a kernel.
    *("source", "target", "saved"),  # addresses; 0 for what is absent
    *("first", "length"),  # the number of the first element, and how many there are
    "seed",
    # The address of size, stride, size, stride, ... innermost first, then a 0. 0 if contiguous.
    *("source_runs", "target_runs", "saved_runs", "draws_runs"),
    "draws",  # the address of the channels' random numbers
    *("kernel", "item_size", "saves_bits", "is_forward", "threshold"),
)
_FLOATS = ("scale", "unscale", "a", "b")
FIELDS = dict.fromkeys(_INTEGERS, "i8") | dict.fromkeys(_FLOATS, "f8")
JOB = np.dtype(list(FIELDS.items()))


class Job:
    """The record in memory. It keeps alive the arrays that it holds the addresses of."""

    def __init__(self, **fields: float | np.ndarray) -> None:
        self.fields, self._record = fields, np.zeros(1, JOB)
        for name, value in fields.items():
            self._record[name] = value.ctypes.data if isinstance(value, np.ndarray) else value
        self.address = self._record.ctypes.data
