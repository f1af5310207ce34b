"""Timing that survives a noisy machine: variants take turns, and each reports its median."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

MIN_ROUNDS = 5
TURN_SECONDS = 0.01

Action = Callable[[], object]


def interleaved(
    steps: Mapping[str, Action],
    *,
    seconds: float = 2.0,
    device: str = "cpu",
    prepare: Action = lambda: None,
) -> dict[str, float]:
    """Return the median seconds a call of each step. `prepare` runs before each, off the clock."""
    turn = _cuda_turn if torch.device(device).type == "cuda" else _cpu_turn
    for step in steps.values():
        turn(step, prepare, 1)  # compiles, if it has to
    # A turn is several calls, so that a short step does not pay for its neighbour's cache misses.
    calls = {
        name: max(1, round(TURN_SECONDS / min(turn(step, prepare, 2))))
        for name, step in steps.items()
    }
    samples: dict[str, list[float]] = {name: [] for name in steps}
    deadline = time.perf_counter() + seconds
    rounds, order = 0, random.Random(0)
    while rounds < MIN_ROUNDS or time.perf_counter() < deadline:
        # Whichever follows a heavy step finds the caches cold for a turn, so the order varies.
        for name in order.sample(list(steps), len(steps)):
            samples[name] += turn(steps[name], prepare, calls[name])
        rounds += 1
    return {name: statistics.median(times) for name, times in samples.items()}


def _cpu_turn(step: Action, prepare: Action, calls: int) -> list[float]:
    times = []
    for _ in range(calls):
        prepare()
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return times


def _cuda_turn(step: Action, prepare: Action, calls: int) -> list[float]:
    # Events time the stream, and let the host queue ahead as it does in training.
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(calls)]
    for start, end in pairs:
        prepare()
        start.record()
        step()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairs]
