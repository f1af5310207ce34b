"""Runs inside a lesson's kernel, and lets the lab's timers give only results that can be trusted.

1. A timing counts only if other programs left the processors alone while it was taken. On a
   virtual machine they may be out of sight, so a small fixed job must also run at full speed.
2. It is taken again until two that count agree, for every variant in it.
3. After a few tries it raises, and so the lesson is not stored.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch

from fusedlab import lab

TRIES = 8
MAX_RATIO = 1.15  # of the slower result to the faster
MAX_OTHER_CORES = 0.25  # kept busy by other programs, on average
FIRST_PROBES, MAX_WAIT = 40, 5  # to learn the full speed, and seconds to wait for it

_probes: list[float] = []


def slowdown() -> float:
    """How much longer a fixed job takes now than at best. 0 is full speed."""
    matrix, start = torch.ones(512, 512), time.perf_counter()
    for _ in range(20):
        matrix @ matrix
    sum(range(2_000_000))
    _probes.append(time.perf_counter() - start)
    return _probes[-1] / min(_probes) - 1


def with_load(take: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and how many cores were busy with something else meanwhile, seen or unseen."""
    deadline = time.perf_counter() + MAX_WAIT
    while (before := slowdown()) > MAX_OTHER_CORES or len(_probes) < FIRST_PROBES:
        if time.perf_counter() > deadline:
            break
    psutil.cpu_percent()  # the next call gives the share since this one
    start, own = time.perf_counter(), time.process_time()
    result = take()
    own_cores = (time.process_time() - own) / (time.perf_counter() - start)
    others = psutil.cpu_percent() / 100 * psutil.cpu_count() - own_cores
    return result, max(others, before, slowdown())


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
