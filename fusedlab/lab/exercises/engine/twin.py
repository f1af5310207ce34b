"""Run one small program on the learner's engine and on PyTorch, under the same names."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from fusedlab.lab.blocks import code, values
from fusedlab.lab.exercises.grading import Miss, require

Names = Mapping[str, Any]  # a notebook's globals, or PYTORCH

X = np.array([-1.0, -0.5, 0.25, 0.5, 1.0, 1.5])
INCOMING = np.linspace(0.5, 1.5, len(X))

PYTORCH: Names = {
    "leaf": lambda numbers: torch.tensor(numbers, requires_grad=True),
    "Tensor": torch.tensor,
    "View": lambda base, index: base[index],
    "backward": lambda y, grad: y.backward(torch.tensor(grad)),
    "add_": torch.Tensor.add_,
    "mul_": lambda t, factor: t.mul_(torch.tensor(factor)),
    "data": lambda t: t.data,
    "gelu": F.gelu,
    "leaky_relu": F.leaky_relu,
    **{name: getattr(torch, name) for name in ("add", "mul", "exp", "relu", "sigmoid")},
    **{name: getattr(torch, name) for name in ("detach", "relu_")},
}


def run(program: str, names: Names) -> dict[str, Any]:
    """A program starts from the leaf `x`, or the constant `one`, and calls its result `out`."""
    scope = {**names, "x": names["leaf"](X), "one": names["Tensor"](np.ones(len(X)))}
    exec(compile(program, __file__, "exec"), scope)  # our file, so that errors name the learner's
    return scope


def numbers(tensor: Any) -> np.ndarray:
    return tensor.detach().numpy() if isinstance(tensor, torch.Tensor) else tensor.values


def gradient(scope: Names) -> np.ndarray | None:
    """None if backward refuses."""
    try:
        scope["backward"](scope["out"], INCOMING[: len(numbers(scope["out"]))].copy())
    except (NotImplementedError, RecursionError):  # both are RuntimeErrors, and neither a refusal
        raise
    except RuntimeError:
        return None
    return np.asarray(scope["x"].grad)


def require_same(got: Any, right: np.ndarray, hint: str, *pictures: object) -> None:
    if np.shape(got) != right.shape or not np.allclose(got, right):
        is_numbers = got is not None and np.asarray(got).dtype != object
        rows = {"yours": got, "right": right} if is_numbers else {"right": right}
        raise Miss(hint, *pictures, side_by_side(rows))


def side_by_side(rows: Mapping[str, Any]) -> object:
    return values({name: torch.tensor(np.array(row, float)) for name, row in rows.items()})


def agree(engine: Names, program: str, hint: str) -> None:
    """Require PyTorch's values, and its gradient or its refusal."""
    yours, theirs = run(program, engine), run(program, PYTORCH)
    listing = code(program.replace("; ", "\n"))
    require(hasattr(yours["out"], "values"), "Return a Tensor.", listing)
    got, right = numbers(yours["out"]), numbers(theirs["out"])
    require_same(got, right, f"This program's values are wrong. {hint}", listing)
    got_grad, right_grad = gradient(yours), gradient(theirs)
    if right_grad is None:
        require(got_grad is None, f"PyTorch refuses this, and you do not. {hint}", listing)
    else:
        require(got_grad is not None, f"PyTorch runs this, and you raise. {hint}", listing)
        require_same(got_grad, right_grad, f"This program's gradient is wrong. {hint}", listing)
