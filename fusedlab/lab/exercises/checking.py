"""What the exercises' checks have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedlab.faults.explain import explain

Layer = Callable[..., Any]


class Miss(Exception):
    """The answer is not right yet. The message is the hint."""


def require(condition: object, hint: str) -> None:
    if not condition:
        raise Miss(hint)


def close(got: Tensor | None, right: Tensor | None) -> bool:
    if got is None or right is None or got.shape != right.shape:
        return False
    return torch.allclose(got.to(right.dtype), right, rtol=1e-4, atol=1e-5)


def without_faults(run: Callable[[], object]) -> None:
    report = explain(run)
    if report.findings:
        raise Miss(f"{report.verdict} {report.findings[0].why}")
    if report.error is not None:
        raise report.error


def forward_and_backward(layer: Layer, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """The output, and x's gradient under uneven weights. The layer gets a tensor it may write."""
    leaf, outputs = x.clone().requires_grad_(), []

    def run() -> None:
        output = layer(leaf.clone())
        require(isinstance(output, Tensor), "Return a tensor.")
        require(output.requires_grad, "The result is cut off from the graph, so no gradient flows.")
        outputs.append(output.detach().clone())
        output.backward(weights_like(output))

    without_faults(run)
    return outputs[0], leaf.grad


def weights_like(output: Tensor) -> Tensor:
    return torch.linspace(0.5, 1.5, output.numel(), dtype=output.dtype).view(output.shape)


def same_function(answer: Layer, reference: Layer, shapes: Sequence[Sequence[int]]) -> None:
    for shape in shapes:
        x = torch.randn(tuple(shape))
        (got, grad), (right, right_grad) = (forward_and_backward(f, x) for f in (answer, reference))
        require(close(got, right), f"For an input of shape {tuple(shape)}, the values are wrong.")
        require(
            close(grad, right_grad),
            "The values are right and nothing is raised, but the gradient is wrong. Autograd does "
            "not see what is done through `.data` or `detach`, or under `no_grad`.",
        )


def is_in_place(layer: Layer, x: Tensor) -> bool:
    hidden = x.clone().requires_grad_().clone()
    return layer(hidden).data_ptr() == hidden.data_ptr()
