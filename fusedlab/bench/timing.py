"""Timing on a noisy machine.

1. Variants take turns within one run, so that a busy machine slows them alike.
2. The order of the turns is shuffled, since whichever follows a heavy variant finds cold caches.
3. A turn is several calls, so that a short step does not pay for another's cache misses.
4. Each variant reports its median, after each round is scaled to the machine's usual speed.
"""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import geometric_mean, median
from typing import Any

import torch
from torch import Tensor

MIN_ROUNDS = 5
TURN_SECONDS = 0.01

Action = Callable[[], object]
Layer = Callable[[Tensor], Tensor]


def interleaved(
    steps: Mapping[str, Action],
    *,
    seconds: float = 2.0,
    device: str = "cpu",
    prepare: Action = lambda: None,
) -> dict[str, float]:
    """Return the median seconds a call of each step. `prepare` runs before each, untimed."""
    turn = _cuda_turn if torch.device(device).type == "cuda" else _cpu_turn
    for step in steps.values():
        turn(step, prepare, 1)  # compiles, if it has to
    calls = {
        name: max(1, round(TURN_SECONDS / min(turn(step, prepare, 2))))
        for name, step in steps.items()
    }
    rounds: list[dict[str, float]] = []
    deadline, order = time.perf_counter() + seconds, random.Random(0)
    while len(rounds) < MIN_ROUNDS or time.perf_counter() < deadline:
        names = order.sample(list(steps), len(steps))
        rounds.append({name: median(turn(steps[name], prepare, calls[name])) for name in names})
    means = [geometric_mean(times.values()) for times in rounds]
    pairs, usual = list(zip(rounds, means, strict=True)), median(means)
    return {name: usual * median(times[name] / mean for times, mean in pairs) for name in steps}


def time_layers(
    layers: Mapping[str, Layer],
    shape: Sequence[int],
    dtype: torch.dtype = torch.float32,
    device: str = "cpu",
    seconds: float = 2.0,
    grad: bool = True,
) -> dict[str, float]:
    """Time some layers against each other, on normally distributed values.

    Args:
        layers: Functions of a tensor, by name. Each returns a tensor of the same shape, and may
            overwrite its input.
        shape: The input's shape.
        dtype: The input's dtype.
        device: Where to run.
        seconds: About how long to spend on all layers together.
        grad: Time forward and backward. If false, time forward alone.

    Returns:
        The median seconds of one call, by name.

    Example:
        >>> import torch
        >>> from fusedlab import lab
        >>> times = lab.time_layers({"relu": torch.relu, "tanh": torch.tanh}, [64], seconds=0.01)
        >>> list(times)
        ['relu', 'tanh']
    """
    values, buffer, incoming = (torch.randn(*shape, dtype=dtype, device=device) for _ in range(3))
    weight = torch.zeros((), device=device, requires_grad=True)

    def step(layer: Layer) -> None:
        if grad:
            layer(_PreviousLayer.apply(weight, buffer)).backward(incoming)
        else:
            layer(buffer)

    steps = {name: partial(step, layer) for name, layer in layers.items()}
    return interleaved(steps, seconds=seconds, device=device, prepare=lambda: buffer.copy_(values))


class _PreviousLayer(torch.autograd.Function):
    """Returns a buffer that may be overwritten and needs a gradient, at no cost."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, buffer: Tensor) -> Tensor:
        return buffer.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None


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
