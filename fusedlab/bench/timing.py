"""Timing that survives a noisy machine: variants take turns, and each reports its median."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

MIN_ROUNDS = 5


def interleaved(
    steps: Mapping[str, Callable[[], object]], *, seconds: float = 2.0, device: str = "cpu"
) -> dict[str, float]:
    """Return the median seconds a call of each step, after about `seconds` of taking turns."""
    for step in steps.values():
        step()  # compiles, if it has to
    # A turn is several calls, so that a short step does not pay for its neighbour's cache misses.
    calls = {name: max(1, round(0.01 / _time(step, 2, device))) for name, step in steps.items()}
    samples: dict[str, list[float]] = {name: [] for name in steps}
    deadline = time.perf_counter() + seconds
    rounds = 0
    while rounds < MIN_ROUNDS or time.perf_counter() < deadline:
        for name, step in steps.items():
            samples[name].append(_time(step, calls[name], device))
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def _time(step: Callable[[], object], calls: int, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - start) / calls
