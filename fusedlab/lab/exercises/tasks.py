"""The checks of lessons 00 to 09. Each checks the rules that its task states, and no others."""

import copy
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlab.functional import relu_dropout
from fusedlab.lab.exercises.budget import transformer_bytes
from fusedlab.lab.exercises.checking import (
    Layer,
    close,
    leaves_input_alone,
    require_close,
    require_tensor,
    same_function,
    same_function_in_place,
    without_faults,
    works_in_place,
    writable,
)
from fusedlab.lab.exercises.costs import calls_of, holds_at_most
from fusedlab.lab.exercises.functions import (
    SHAPE,
    activation_then_dropout,
    apply_of,
    behaves_like_a_builtin,
    draws_anew,
    on_transposed_input,
)
from fusedlab.lab.exercises.grading import Check, require
from fusedlab.memory.traffic import bytes_moved

Train = Callable[[nn.Module, Any, Tensor], object]


def skip_connection(answer: Layer) -> None:
    same_function(answer, lambda x: x.relu() + x)
    leaves_input_alone(answer)


def lean_block(answer: Layer) -> None:
    without_faults(lambda: activation_then_dropout(answer, F.relu, 0.25, torch.randn(SHAPE)))
    draws_anew(answer, 0.25)
    holds_at_most(answer, 1, "One is enough.")
    works_in_place(answer, torch.randn(SHAPE), "It makes a new tensor. Ask for in place.")
    behaves_like_a_builtin(answer)


def softplus(answer: Layer) -> None:
    same_function(answer, F.softplus)
    leaves_input_alone(answer)
    calls = calls_of(answer, (16,))
    has_log = calls.include("log") or calls.include("log1p")
    is_ready_made = any(map(calls.include, ("softplus", "logaddexp", "log_sigmoid")))
    require(
        calls.include("exp") and has_log and not is_ready_made, "Build it from `exp` and `log`."
    )
    count = calls.new_sizes.count(16)
    require(count <= 2, f"It is right, but makes {count} new tensors. One of the writes was safe.")


def running_product(answer: Layer) -> None:
    same_function(answer, lambda x: x.cumprod(0), [(4, 2), (1, 2), (7, 3)])
    calls = calls_of(answer, (4, 2))
    for name in ("cumprod", "prod", "cumsum"):
        require(not calls.include(name), f"Keep a loop that multiplies rows, with no `{name}`.")


def half_silu(answer: Layer) -> None:
    def reference(x: Tensor) -> Tensor:
        half = x.size(1) // 2
        return torch.cat([F.silu(x[:, :half]), x[:, half:]], dim=1)

    same_function_in_place(answer, reference, [(2, 4), (2, 5, 3), (3, 8, 2, 2)])


def save_less(answer: Any) -> None:
    layer = apply_of(answer)
    hint = "Backward must give grad × sigmoid(x). Write sigmoid(x) with y."
    same_function(layer, F.softplus, wrong_gradient=hint)
    holds_at_most(layer, 0, "The output tells all, and the next layer holds it anyway.")
    behaves_like_a_builtin(layer)


def clipped_tanh(answer: Layer) -> None:
    same_function(answer, lambda x: x.tanh().clamp(-0.5, 0.5))
    leaves_input_alone(answer)


def leaky_dropout(answer: Any) -> None:
    apply, leaky = apply_of(answer), partial(F.leaky_relu, negative_slope=0.1)

    def layer(p: float) -> Layer:
        def declared(x: Tensor) -> Tensor:
            y = apply(x, p)
            require_tensor(y, x.shape)
            require(y.data_ptr() == x.data_ptr(), "The output is new memory. Write into x.")
            require(y is x, "Autograd does not know of the write. Call `ctx.mark_dirty(x)`.")
            return y

        return declared

    for p in (0.25, 0.0, 0.6):
        activation_then_dropout(layer(p), leaky, p, torch.randn(SHAPE))
    on_transposed_input(partial(activation_then_dropout, layer(0.25), leaky, 0.25))
    draws_anew(layer(0.25), 0.25)
    behaves_like_a_builtin(layer(0.25), other=layer(0.6))
    holds_at_most(layer(0.25), 16, "Two bool masks take 16.")


def count_the_bytes(answer: Callable[[int, int], Any]) -> None:
    seed = 16  # bytes that the task leaves out
    for count, dtype in ((4096, torch.float32), (1024, torch.bfloat16), (6400, torch.float64)):
        _, x = writable(torch.ones(count, dtype=dtype))
        operators = dict(bytes_moved(partial(_fused_step, x)))
        got, forward = answer(count, dtype.itemsize), operators["fusedlab::forward"]
        require(isinstance(got, (Real, Tensor)), "Return a number of bytes.")
        near_misses = {
            forward: "That is forward alone. Backward moves bytes too.",
            4 * x.nbytes: "Close. The mask is written once and read once as well.",
            4 * x.nbytes + count / 8: "Close. Forward writes the mask, and backward reads it.",
            4 * x.nbytes + 2 * count: "Close. The mask is a bit an element, not a byte.",
        }
        hint = next(
            (hint for near, hint in near_misses.items() if abs(got - near) <= seed),
            f"For {count} elements of {dtype.itemsize} bytes you count {got:.0f}. "
            "List what each of the two passes reads, and what it writes.",
        )
        require(abs(got - forward - operators["fusedlab::backward"]) <= seed, hint)


def _fused_step(x: Tensor) -> None:
    relu_dropout(x, 0.1, inplace=True).backward(torch.ones_like(x))


def carried_state(answer: Train) -> None:
    first, chunks = nn.RNNCell(3, 4), torch.randn(5, 2, 3)

    def weights_after(train: Train) -> Tensor:
        cell = copy.deepcopy(first)
        optimizer = torch.optim.SGD(cell.parameters(), 0.05, momentum=0.5)
        without_faults(lambda: train(cell, optimizer, chunks.clone()))
        return nn.utils.parameters_to_vector(cell.parameters()).detach()

    def loop(carry: Layer, cell: nn.Module, optimizer: Any, chunks: Tensor) -> None:
        hidden = torch.zeros(2, 4)
        for chunk in chunks:
            hidden = cell(chunk, carry(hidden))
            optimizer.zero_grad()
            hidden.square().sum().backward()
            optimizer.step()

    got = weights_after(answer)
    require(
        not close(got, weights_after(partial(loop, torch.zeros_like))),
        "It runs, but the cell now forgets everything between chunks. Keep the state's values.",
    )
    require_close(
        got,
        weights_after(partial(loop, Tensor.detach)),
        "It runs, but the weights end up wrong. Take one step a chunk, on that chunk's gradient.",
    )


CHECKS: dict[str, Check] = {
    "skip connection": skip_connection,
    "lean block": lean_block,
    "softplus": softplus,
    "running product": running_product,
    "half silu": half_silu,
    "save less": save_less,
    "clipped tanh": clipped_tanh,
    "leaky dropout": leaky_dropout,
    "count the bytes": count_the_bytes,
    "carried state": carried_state,
    "transformer bytes": transformer_bytes,
}
