"""Rules for a layer with a backward of the learner's own, and for one that drops at random."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedlab.lab.blocks import values
from fusedlab.lab.exercises.checking import (
    Layer,
    require_close,
    require_tensor,
    weights_like,
    without_faults,
    writable,
)
from fusedlab.lab.exercises.grading import Miss, require

SHAPE = (128, 256)
CHANCE = 0.025  # over 6 standard deviations of a share, among half of SHAPE's elements


def apply_of(answer: Any) -> Layer:
    is_function = isinstance(answer, type) and issubclass(answer, torch.autograd.Function)
    require(is_function, "Write a class that derives from `torch.autograd.Function`.")
    return lambda *args: answer.apply(*args)  # looked up at each call, so that `explain` sees it


def on_transposed_input(check: Callable[[Tensor], object]) -> None:
    try:
        check(torch.randn(SHAPE).t())
    except Miss as miss:
        raise Miss(f"On a transposed input: {miss}", *miss.pictures) from None


def activation_then_dropout(layer: Layer, activation: Layer, p: float, inputs: Tensor) -> None:
    """The mask is read from the output, so any way of drawing it will do."""
    leaf, x = writable(inputs)
    y = layer(x)
    require_tensor(y, inputs.shape)
    twin = inputs.clone().requires_grad_()
    activated, kept = activation(twin), y.detach() != 0
    require(not kept[activated == 0].any(), "Negative inputs must come out as 0.")
    for sign, side in {"positive": activated > 0, "negative": activated < 0}.items():
        dropped = share(~kept[side]) if side.any() else p
        hint = f"With p = {p}, it drops about {dropped:.0%} of the {sign} values."
        require(abs(dropped - p) < CHANCE, hint)
    right = activated * kept / (1 - p)
    require_close(y, right, "A kept value must be the activation's result, times 1 / (1 − p).")
    y.backward(weights_like(y))
    (right_grad,) = torch.autograd.grad(right, twin, weights_like(y))
    require_close(leaf.grad, right_grad, "Backward must apply forward's factors to the gradient.")


def draws_anew(layer: Layer, p: float) -> None:
    """A hit, with chance p, leaves a positive input at 0 or below. Two draws both hit with p²."""
    first, *later = (layer(writable(torch.rand(SHAPE) + 1)[1]) <= 0 for _ in range(3))
    neighbours = [first.roll(step, dim) for dim in (0, 1) for step in (1, 2, 4)]
    rules = {"Draw a new mask in each call.": later, "Draw for each element alone.": neighbours}
    for hint, others in rules.items():
        for other in others:
            picture = values({"one draw": first, "another": other})
            require(abs(share(first & other) - p * p) < CHANCE, hint, picture)


def behaves_like_a_builtin(layer: Layer, other: Layer | None = None) -> None:
    """What a larger graph asks of a backward that is right alone. `other` has other settings."""
    inputs, incoming = torch.randn(SHAPE), weights_like(torch.empty(SHAPE))

    def forward() -> tuple[Tensor, Tensor]:
        leaf, x = writable(inputs)
        return leaf, layer(x)

    def backward(leaf: Tensor, y: Tensor) -> Tensor:
        shared = incoming.clone()
        (grad,) = torch.autograd.grad(y, leaf, shared, retain_graph=True)
        hint = "Backward wrote into the incoming gradient, which another branch may share."
        require_close(shared, incoming, hint)
        return grad.clone()

    leaf, y = forward()
    right = backward(leaf, y)

    def still_right(hint: str, may_refuse: bool = False) -> None:
        try:
            require_close(backward(leaf, y), right, hint)
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            require(may_refuse, hint, "PyTorch's version check raised.")

    still_right("A second backward fails or differs. Leave what forward saved as it is.")
    (other or layer)(writable(-inputs)[1])
    still_right("A later call spoils this call's backward. Keep each call's state on its `ctx`.")
    y.detach().neg_()
    still_right(
        "A later write to the output makes the gradient wrong, with no error. "
        "Keep tensors with `ctx.save_for_backward`, which checks their versions.",
        may_refuse=True,
    )
    without_faults(lambda: backward(*forward()))


def share(mask: Tensor) -> float:
    return float(mask.float().mean())
