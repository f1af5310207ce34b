"""The checks of lesson 15. PyTorch counts the FLOPs and the bytes, and nothing is timed."""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from fusedlab.functional import relu_dropout
from fusedlab.lab.exercises.grading import Check, require
from fusedlab.memory.traffic import bytes_moved

Formula = Callable[..., Any]


def _moved(run: Callable[[], object]) -> int:
    return sum(size for _, size in bytes_moved(run))


def matmul_cost(answer: Formula) -> None:
    for m, k, n in ((3, 5, 7), (16, 2, 9)):
        product = partial(torch.mm, torch.ones(m, k), torch.ones(k, n))
        with FlopCounterMode(display=False) as counter:
            product()
        got = answer(m, k, n)
        is_pair = isinstance(got, (tuple, list)) and len(got) == 2
        require(is_pair, "Return two numbers: the FLOPs, and the bytes.")
        yours = f"For m, k, n = {m}, {k}, {n} you count"
        hint = "Each of the m × n results takes k multiplications and k additions."
        require(got[0] == counter.get_total_flops(), f"{yours} {got[0]} FLOPs. {hint}")
        hint = "It reads both factors and writes the result, at 4 bytes per element."
        require(got[1] == _moved(product), f"{yours} {got[1]} bytes. {hint}")


def the_roofline(answer: Formula) -> None:
    for flops, moved, speed, bandwidth in ((10, 80, 50, 20), (900, 60, 200, 40), (0, 6, 7, 4)):
        got, arithmetic, memory = (
            answer(flops, moved, speed, bandwidth),
            flops / speed,
            moved / bandwidth,
        )
        require(isinstance(got, Real), "Return a number of seconds.")
        hint = (
            f"The arithmetic takes {arithmetic:g} s and the memory {memory:g} s. You say {got:g}."
        )
        is_right = math.isclose(got, max(arithmetic, memory))
        require(is_right, f"{hint} They run at the same time, and both have to finish.")


def predict_the_pair(answer: Formula) -> None:
    for n, bandwidth in ((4096, 1e9), (10_000, 2.5e10)):
        x = torch.ones(n)
        stock = _moved(x.relu_) + _moved(partial(F.dropout, x, 0.1, inplace=True))
        fused = _moved(partial(relu_dropout, x, 0.1, inplace=True))
        got = answer(n, bandwidth)
        is_pair = isinstance(got, (tuple, list)) and len(got) == 2
        require(is_pair, "Return two times in seconds: stock, and then fused.")
        hints = {
            "stock": "Add up what each of the four passes reads and writes.",
            "fused": "One pass reads each element, and writes it back.",
        }
        for (name, hint), seconds, right in zip(hints.items(), got, (stock, fused), strict=True):
            yours = f"Your {name} time stands for {seconds * bandwidth / n:.3g} bytes per element."
            require(math.isclose(seconds * bandwidth, right, rel_tol=0.005), f"{yours} {hint}")


CHECKS: dict[str, Check] = {
    "matmul cost": matmul_cost,
    "the roofline": the_roofline,
    "predict the pair": predict_the_pair,
}
