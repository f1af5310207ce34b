"""Where a tensor's elements lie, in a form that a GPU can follow with no division.

With runs of (size, stride), innermost first, item i lies at i * stride, plus a carry for each time
that it has passed the end of a run. Counting those times is a division by the run's size, which
becomes a multiplication and a shift (Granlund and Montgomery, PLDI 1994).
"""

from itertools import pairwise

from fusedlab.ops.layout import runs

# Whether items are whole rows of 8 elements, the innermost stride, and then a multiplier, a shift
# and a carry for each run but the last.
Place = tuple[int, ...]


def place(shape: tuple[int, ...], strides: tuple[int, ...], bits: int) -> Place:
    """For indices below 2 ** (bits - 1)."""
    (size, stride), *outer = runs(shape, strides)
    by_rows = stride == 1 and size % 8 == 0 and all(step % 8 == 0 for _, step in outer)
    if by_rows:
        inner = [(size // 8, 1)] if size > 8 or not outer else []
        found = inner + [(length, step // 8) for length, step in outer]
    else:
        found = [(size, stride), *outer]
    numbers = [by_rows, found[0][1]]
    for (size, stride), (_, next_stride) in pairwise(found):
        shift = (size - 1).bit_length() - 1
        multiplier = -(-(2 ** (bits + shift)) // size)  # rounded up
        numbers += [multiplier, shift, next_stride - size * stride]
    return tuple(numbers)
