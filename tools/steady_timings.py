"""Runs inside a lesson's kernel, and lets the lab's timers give only results that can be trusted.

1. A timing counts only if other programs left the processors alone while it was taken.
2. It is taken again until two that count agree, for every variant in it.
3. After a few tries it raises, and so the lesson is not stored.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import psutil

from fusedlab import lab

TRIES = 8
MAX_RATIO = 1.15  # of the slower result to the faster
MAX_OTHER_CORES = 0.25  # kept busy by other programs, on average


def with_load(take: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and how many cores were busy with something else meanwhile."""
    psutil.cpu_percent()  # the next call gives the share since this one
    start, own = time.perf_counter(), time.process_time()
    result = take()
    own_cores = (time.process_time() - own) / (time.perf_counter() - start)
    return result, psutil.cpu_percent() / 100 * psutil.cpu_count() - own_cores


def steady(timer: Callable[..., Any], times_of: Callable[[Any], Any]) -> Callable[..., Any]:
    refusal: list[str] = []

    @functools.wraps(timer)
    def repeated(*args: Any, **kwargs: Any) -> Any:
        counted: list[Any] = []
        if refusal:  # the lesson is lost, so spend no more time on it
            raise RuntimeError(refusal[0])
        for _ in range(TRIES):
            result, load = with_load(lambda: timer(*args, **kwargs))
            if load > MAX_OTHER_CORES:
                continue
            for earlier in counted:
                pairs = zip(times_of(result), times_of(earlier), strict=True)
                if all(max(pair) <= MAX_RATIO * min(pair) for pair in pairs):
                    return result
            counted.append(result)
        refusal.append(
            f"noisy timings: {TRIES - len(counted)} of {TRIES} tries ran beside other programs, "
            f"and no two of the rest agree within {MAX_RATIO - 1:.0%}"
        )
        raise RuntimeError(refusal[0])

    return repeated


def install() -> None:
    lab.time_layers = steady(lab.time_layers, dict.values)
    lab.time_steps = steady(lab.time_steps, dict.values)
    lab.cost = steady(lab.cost, lambda cost: [cost.ms])
