"""The elementwise part of lesson 02's matrix: a first operation, a write, and backward."""

import math
from typing import Any

import numpy as np

from fusedlab.lab.exercises.engine.twin import Names, gradient, run

FIRST = {
    "relu": "relu(h)",
    "sigmoid": "sigmoid(h)",
    "exp": "exp(h)",
    "gelu": "gelu(h)",
    "leaky_relu": "leaky_relu(h)",
    "x * x": "mul(h, h)",
    "x + 1": "add(h, one)",
}
WRITES = {
    "t + 1": "add(t, one)",
    "add_(1)": "add_(t, 1.0)",
    "relu_()": "relu_(t)",
    "dropout": "mul_(t, [0.0, 2.0, 2.0, 0.0, 2.0, 0.0])",
    "t[0] = 0": "mul_(View(t, slice(0, 1)), 0.0)",
    "mul_(1)": "mul_(t, 1.0)",
    ".data *= -2": "mul_(data(t), -2.0)",
}
TARGETS = {"output": "y", "input": "h"}


def outcomes(names: Names, target: str) -> dict[tuple[str, str], str]:
    """Each pair is "right", "error" or "wrong", against the same program with no write."""
    found = {}
    for row, first in FIRST.items():
        forward = f"h = add(x, x); y = {first}; out = add(y, one); t = {TARGETS[target]}"
        right: Any = gradient(run(forward, names))
        for column, write in WRITES.items():
            got = gradient(run(f"{forward}; {write}", names))
            is_right = got is not None and np.allclose(got, right)
            found[row, column] = "error" if got is None else "right" if is_right else "wrong"
    return found


def with_more_operations(engine: Names) -> Names:
    """The few that the lesson does not ask for, built on the learner's Tensor and Node."""

    def operation(function: Any, slope: Any, saves_output: bool) -> Any:
        def apply(x: Any) -> Any:
            y = engine["Tensor"](function(x.values))
            saved = [y if saves_output else x]
            y.grad_fn = engine["Node"](lambda grad, t: [grad * slope(t)], [x.grad_fn], saved)
            return y

        return apply

    def add_(t: Any, number: float) -> None:
        t.write(t.values + number)  # its slope is 1, so the history may stay

    return {
        **engine,
        "add_": add_,
        "mul_": lambda t, factor: engine["mul_"](t, np.array(factor)),
        "relu": operation(lambda x: x * (x > 0), lambda y: y > 0, True),
        "sigmoid": operation(lambda x: 1 / (1 + np.exp(-x)), lambda y: y * (1 - y), True),
        "gelu": operation(lambda x: x * _below(x), lambda x: _below(x) + x * _density(x), False),
        "leaky_relu": operation(lambda x: x * _leak(x), _leak, False),
    }


def _leak(x: np.ndarray) -> np.ndarray:
    return np.where(x > 0, 1, 0.01)


def _below(x: np.ndarray) -> np.ndarray:
    """The standard normal distribution's mass below x."""
    return (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def _density(x: np.ndarray) -> np.ndarray:
    return np.exp(-x * x / 2) / math.sqrt(2 * math.pi)
