"""What one training step costs."""

import time
from collections.abc import Callable
from typing import NamedTuple

from fusedlab.memory.measure import measure


class Cost(NamedTuple):
    ms: float
    mib: float  # at the peak, with the weights and the optimizer's state


def cost(step: Callable[[], object]) -> Cost:
    """The quicker of two runs, and the memory of a third. By then an optimizer has its state."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return Cost(1000 * min(seconds), measure(step).total_bytes / 2**20)
