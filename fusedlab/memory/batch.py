"""`largest_batch`: search for the batch size on fake tensors."""

import sys
from collections.abc import Callable
from functools import cache, partial

from fusedlab.draw.tables import bytes_in, size
from fusedlab.memory.measure import estimate_from

_LARGEST = 2**40


def largest_batch(
    step: Callable[[int], object], limit: int | str, *, for_cuda: bool = False
) -> int:
    """The largest batch size at which a step's estimated `total_bytes` is within the limit.

    Each try is a dry run of `estimate`, which needs no memory and changes nothing.

    Args:
        step: One whole training step. It gets the batch size, and makes a batch of that size.
        limit: Bytes, or a size such as "24GiB". Leave room for what `estimate` does not count.
        for_cuda: Search with `estimate_for_cuda`.

    Returns:
        The batch size, 1 or more.

    Raises:
        TypeError: If `step` is not callable, or `limit` is no size.
        ValueError: If no batch fits, or the step's memory does not grow with the batch.
        RuntimeError: As `estimate` does.

    Example:
        >>> import torch, fusedlab
        >>> fusedlab.largest_batch(lambda batch: torch.ones(batch, 256), "1MiB")
        1024
    """
    if not callable(step):
        raise TypeError(f"largest_batch needs a function to run, but got {type(step).__name__}")
    most, root = bytes_in(limit), sys._getframe()

    @cache
    def needed(batch: int) -> int:
        return estimate_from(root, partial(step, batch), for_cuda).total_bytes

    if needed(2) > most:  # BatchNorm refuses a batch of 1, so that comes last
        try:
            if needed(1) <= most:
                return 1
        except ValueError as refusal:
            raise ValueError(
                f"a batch of 2 needs {size(needed(2))}, over {size(most)}"
            ) from refusal
        raise ValueError(f"even a batch of 1 needs {size(needed(1))}, over {size(most)}")
    return _search(needed, most)


def _search(needed: Callable[[int], int], most: int) -> int:
    """Memory is nearly a straight line in the batch size, so follow the last two tries."""
    fits, too_large, tries = 2, _LARGEST, [2]
    while too_large - fits > 1:
        last, before = tries[-1], tries[-2:][0]
        slope = (needed(last) - needed(before)) / (last - before or 1)
        if slope > 0 and len(tries) % 8:
            guess = last + int((most - needed(last)) // slope)
        else:  # the weights decide the peak so far, or the line is no good guide
            guess = 16 * fits if too_large == _LARGEST else (fits + too_large) // 2
        tries.append(guess := min(max(guess, fits + 1), too_large - 1))
        if needed(guess) <= most:
            fits = guess
        else:
            too_large = guess
    if too_large == _LARGEST:
        raise ValueError("the step's memory does not grow with the batch size that it is given")
    return fits
