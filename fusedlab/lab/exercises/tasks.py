"""The checks of the exercises, in the course's order. Stock PyTorch gives each right answer."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlab.functional import relu_dropout
from fusedlab.lab.exercises.checking import (
    Layer,
    close,
    forward_and_backward,
    is_in_place,
    require,
    same_function,
    weights_like,
    without_faults,
)
from fusedlab.memory.measure import measure
from fusedlab.memory.traffic import bytes_moved


def skip_connection(answer: Layer) -> None:
    same_function(answer, lambda x: x.relu() + x, [(16,)])


def lean_block(answer: Layer) -> None:
    x, p = torch.randn(8192), 0.25
    y, grad = forward_and_backward(answer, x)
    require(y.shape == x.shape and not y[x < 0].any(), "Negative inputs must come out as 0.")
    dropped = float((y[x > 0] == 0).float().mean())
    require(abs(dropped - p) < 0.03, f"It drops about {dropped:.1f} of the values, not {p}.")
    factor = (y != 0) / (1 - p)
    require(close(y, x * factor), "Dropout scales what it keeps by 1 / (1 − p).")
    require(close(grad, weights_like(x) * factor), "The values are right, but the gradient is not.")
    bits = 8 * measure(lambda: answer(x.clone().requires_grad_() + 0)).saved_bytes / x.numel()
    require(bits <= 1, f"It is right, but holds {bits:.0f} bits an element. One is enough.")
    require(is_in_place(answer, x), "It holds little, but makes a new tensor. Ask for in place.")


def softplus(answer: Layer) -> None:
    same_function(answer, F.softplus, [(16,)])


def running_product(answer: Layer) -> None:
    same_function(answer, lambda x: x.cumprod(0), [(4, 3), (1, 2), (6, 2)])


def half_silu(answer: Layer) -> None:
    def reference(x: Tensor) -> Tensor:
        half = x.size(1) // 2
        return torch.cat([F.silu(x[:, :half]), x[:, half:]], dim=1)

    same_function(answer, reference, [(3, 4), (2, 5, 3)])
    require(is_in_place(answer, torch.randn(3, 4)), "It is right, but copies all of x. Return x.")


def save_less(answer: Any) -> None:
    x = torch.randn(1024)
    y, grad = forward_and_backward(lambda x: answer.apply(x), x)
    require(close(y, F.softplus(x)), "Forward must still compute log(1 + exp(x)).")
    right = weights_like(x) * x.sigmoid()
    require(close(grad, right), "Backward must give grad × sigmoid(x). Write sigmoid(x) with y.")
    leaf = x.requires_grad_()
    held = measure(lambda: answer.apply(leaf + 0) * nn.Parameter(torch.ones(1))).saved_bytes
    require(
        held <= x.nbytes,
        f"It is right, but with the next layer it holds {held / x.nbytes:.0f} tensors. "
        "That layer holds your output anyway.",
    )


def clipped_tanh(answer: Layer) -> None:
    same_function(answer, lambda x: x.tanh().clamp(-0.5, 0.5), [(16,)])


def count_the_bytes(answer: Callable[[int, int], float]) -> None:
    for count, dtype in ((4096, torch.float32), (1024, torch.bfloat16)):
        x = torch.ones(count, dtype=dtype, requires_grad=True).clone()
        operators = dict(bytes_moved(lambda x=x: _fused_step(x)))  # type: ignore[misc]
        got, forward = answer(count, dtype.itemsize), operators["fusedlab::forward"]
        right = forward + operators["fusedlab::backward"]
        require(isinstance(got, (int, float)), "Return a number of bytes.")
        slack = 16  # the seed
        require(abs(got - forward) > slack, "That is forward alone. Backward moves bytes too.")
        require(got != 4 * x.nbytes, "Close. The mask is written once and read once as well.")
        require(got != 4 * x.nbytes + 2 * count, "Close. The mask is a bit an element, not a byte.")
        require(
            abs(got - right) <= slack,
            f"For {count} elements of {dtype.itemsize} bytes you count {got:.0f}. "
            "List what each of the two passes reads, and what it writes.",
        )


def _fused_step(x: Tensor) -> None:
    relu_dropout(x, 0.1, inplace=True).backward(torch.ones_like(x))


def carried_state(answer: Callable[[nn.Module, Any, Tensor], object]) -> None:
    first, chunks = nn.RNNCell(3, 4), torch.randn(4, 2, 3)

    def weights_after(train: Callable[[nn.Module, Any, Tensor], object]) -> Tensor:
        cell = copy.deepcopy(first)
        without_faults(lambda: train(cell, torch.optim.SGD(cell.parameters(), 0.1), chunks))
        return nn.utils.parameters_to_vector(cell.parameters()).detach()

    def loop(carry: Callable[[Tensor], Tensor]) -> Callable[[nn.Module, Any, Tensor], None]:
        def train(cell: nn.Module, optimizer: Any, chunks: Tensor) -> None:
            hidden = torch.zeros(2, 4)
            for chunk in chunks:
                hidden = cell(chunk, carry(hidden))
                optimizer.zero_grad()
                hidden.square().sum().backward()
                optimizer.step()

        return train

    got = weights_after(answer)
    require(
        not close(got, weights_after(loop(torch.zeros_like))),
        "It runs, but the cell now forgets everything between chunks. Keep the state's values.",
    )
    require(
        close(got, weights_after(loop(Tensor.detach))),
        "It runs, but the weights end up wrong. Take one step a chunk, on that chunk's gradient.",
    )
