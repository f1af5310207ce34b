"""Rules that many exercises share: the right values, the right gradient, and no fault."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusedlab.faults.display.graph import draw_graph
from fusedlab.faults.display.timeline import draw_timeline
from fusedlab.faults.explain import explain
from fusedlab.lab.blocks import values
from fusedlab.lab.exercises.grading import CannotTell, Miss, require

Layer = Callable[..., Any]

_SHAPES = ((6,), (8, 16))
UNSEEN_BY_AUTOGRAD = (
    "The values are right and nothing is raised, but the gradient is wrong. Autograd does not see "
    "what is done through `.data` or `detach`, or under `no_grad`."
)


def close(got: Tensor | None, right: Tensor) -> bool:
    return got is not None and got.shape == right.shape and bool(_agree(got, right).all())


def require_close(got: Tensor | None, right: Tensor, hint: str) -> None:
    """The picture starts at the first value that differs."""
    if got is None or got.shape != right.shape:
        raise Miss(hint, values({"right": right}))
    if wrong := (~_agree(got, right)).flatten().nonzero().tolist():
        start = wrong[0][0] if right.numel() > 8 else 0
        raise Miss(hint, values({"yours": got.flatten()[start:], "right": right.flatten()[start:]}))


def _agree(got: Tensor, right: Tensor) -> Tensor:
    return torch.isclose(got.to(right.dtype), right, rtol=1e-4, atol=1e-5, equal_nan=True)


def require_tensor(output: object, shape: Sequence[int]) -> None:
    if not isinstance(output, Tensor):
        raise Miss(
            f"Return a tensor. It returns {'nothing' if output is None else 'another type'}."
        )
    got, right = tuple(output.shape), tuple(shape)
    require(got == right, f"The result has shape {got}, and should have shape {right}.")
    require(output.requires_grad, "The result is cut off from the graph, so no gradient flows.")


def without_faults(run: Callable[[], object]) -> None:
    report = explain(run)
    if report.findings:
        finding = report.findings[0]
        picture = (
            draw_graph(finding.graph) if finding.graph else draw_timeline(report.timeline, finding)
        )
        raise Miss(f"{report.verdict} {finding.why}", picture)
    if report.error is not None:
        raise report.error
    if report.blind_spots:
        raise CannotTell(f"The check could not see {report.blind_spots[0]}.")


def writable(x: Tensor) -> tuple[Tensor, Tensor]:
    """A leaf with x's values, and a copy of it that stands for an earlier layer's output."""
    leaf = x.detach().clone().requires_grad_()
    return leaf, leaf.clone()


def weights_like(output: Tensor) -> Tensor:
    """An uneven incoming gradient: one of ones would hide a backward that ignores it."""
    return torch.linspace(0.5, 1.5, output.numel(), dtype=output.dtype).view(output.shape)


def same_function(
    answer: Layer,
    reference: Layer,
    shapes: Sequence[Sequence[int]] = _SHAPES,
    wrong_gradient: str = UNSEEN_BY_AUTOGRAD,
) -> None:
    """Require the reference's values and gradient on random inputs, with no in-place fault."""
    for shape in shapes:
        _same_on(torch.randn(tuple(shape)), answer, reference, wrong_gradient)


def _same_on(x: Tensor, answer: Layer, reference: Layer, wrong_gradient: str) -> None:
    twin, twin_input = writable(x)
    right = reference(twin_input)
    (right_grad,) = torch.autograd.grad(right, twin, weights_like(right))
    leaf, outputs = x.requires_grad_(), []

    def run() -> None:
        output = answer(leaf.clone())
        require_tensor(output, right.shape)
        outputs.append(output.detach().clone())
        output.backward(weights_like(output))

    without_faults(run)
    require_close(
        outputs[0], right, f"For an input of shape {tuple(x.shape)}, the values are wrong."
    )
    require_close(leaf.grad, right_grad, wrong_gradient)


def leaves_input_alone(answer: Layer, shape: Sequence[int] = (8, 16)) -> None:
    leaf, x = writable(torch.randn(tuple(shape)))
    answer(x)
    require_close(x, leaf, "It is right, but it overwrites x, which the caller may still need.")


def works_in_place(answer: Layer, x: Tensor, hint: str) -> None:
    _, x = writable(x)
    memory = x.untyped_storage()
    y = answer(x)
    is_in_place = y.data_ptr() == x.data_ptr() == memory.data_ptr()
    require(is_in_place, hint, values({"the result": y, "x afterwards": x}))


def same_function_in_place(
    answer: Layer,
    reference: Layer,
    shapes: Sequence[Sequence[int]] = _SHAPES,
    wrong_gradient: str = UNSEEN_BY_AUTOGRAD,
) -> None:
    """The caller may go on with the result or with x, so both must be right."""

    def x_afterwards(x: Tensor) -> Tensor:
        answer(x)
        return x

    same_function(answer, reference, shapes, wrong_gradient)
    hint = "The result is a copy. Write into x, and return x."
    works_in_place(answer, torch.randn(tuple(shapes[0])), hint)
    hint = "The result is right, but x's own gradient is not. A Function calls `ctx.mark_dirty(x)`."
    same_function(x_afterwards, reference, shapes[:1], hint)
