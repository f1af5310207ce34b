"""The checks of lessons 00 to 09, 11 and 19. Each checks just the rules that its task states."""

import copy
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlab.functional import relu_dropout
from fusedlab.lab.exercises import rules
from fusedlab.lab.exercises.costs import calls_of, holds_at_most, ops_of
from fusedlab.lab.exercises.grading import Check, Miss, require
from fusedlab.lab.exercises.rules import LARGE, Layer, leaves_input_alone, same_function
from fusedlab.memory.find_leaks import find_leaks
from fusedlab.memory.measure import measure
from fusedlab.memory.traffic import bytes_moved

Train = Callable[[nn.Module, Any, Tensor], object]

_WITHIN = 0.02  # one tensor of a Transformer block is 5% of what it holds


def skip_connection(answer: Layer) -> None:
    same_function(answer, lambda x: x.relu() + x)
    leaves_input_alone(answer)


def lean_block(answer: Layer) -> None:
    inputs, incoming = torch.randn(LARGE), rules.incoming_for(LARGE)
    rules.without_faults(
        lambda: rules.activation_then_dropout(answer, F.relu, 0.25, inputs, incoming)
    )
    rules.draws_anew(answer, 0.25)
    holds_at_most(answer, 1, "One is enough.")
    rules.behaves_like_a_builtin(rules.in_place(answer, "It makes a new tensor. Ask for in place."))


def softplus(answer: Layer) -> None:
    same_function(answer, F.softplus)
    leaves_input_alone(answer)
    ops = ops_of(answer, (16,))
    is_ready_made = ops & {"softplus", "logaddexp", "log_sigmoid", "logsumexp"}
    is_built = "exp" in ops and ops & {"log", "log1p"} and not is_ready_made
    require(is_built, "Build it from `exp` and `log`.")
    count = sum(len(call.new_sizes) for call in calls_of(answer, (16,)))
    require(count <= 2, f"It is right, but makes {count} new tensors. One of the writes was safe.")


def strides(answer: Layer) -> None:
    base = torch.randn(40, 8, requires_grad=True)[:5]  # so that wrong strides stay in the storage
    inputs = {
        "a plain matrix": base,
        "a transposed x, whose strides are not those of a plain matrix": base.t(),
        "a slice, which has an offset of its own": base[1:, 2::2],
    }
    for kind, x in inputs.items():
        right = x[1:, 1:].t()
        y: Any = answer(x)
        rules.require_tensor(y, right.shape)
        require(y.untyped_storage() is x.untyped_storage(), "It is a copy. Return a view of x.")
        require(y.stride() == right.stride(), f"For {kind}, the strides {y.stride()} are wrong.")
        require(y.is_set_to(right), f"For {kind}, the offset {y.storage_offset()} is wrong.")
        is_direct = "AsStrided" in y.grad_fn.name() and y.grad_fn.next_functions[0][0] is x.grad_fn
        require(is_direct, "Use one `as_strided`, and no other view.")


def running_product(answer: Layer) -> None:
    same_function(answer, lambda x: x.cumprod(0), [(4, 2), (1, 2), (7, 3)])
    for name in ops_of(answer, (4, 2)) & {"cumprod", "prod", "cumsum"}:
        raise Miss(f"Keep a loop that multiplies rows, with no `{name}`.")


def half_silu(answer: Layer) -> None:
    def reference(x: Tensor) -> Tensor:
        half = x.size(1) // 2
        return torch.cat([F.silu(x[:, :half]), x[:, half:]], dim=1)

    rules.same_function_in_place(answer, reference, [(2, 4), (2, 5, 3), (3, 8, 2, 2)])


def save_less(answer: Any) -> None:
    layer = rules.apply_of(answer)
    hint = "Backward must give grad × sigmoid(x). Write sigmoid(x) with y."
    same_function(layer, F.softplus, wrong_gradient=hint)
    holds_at_most(layer, 0, "The output tells all, and the next layer holds it anyway.")
    rules.behaves_like_a_builtin(layer)


def clipped_tanh(answer: Layer) -> None:
    same_function(answer, lambda x: x.tanh().clamp(-0.5, 0.5))
    leaves_input_alone(answer)


def leaky_dropout(answer: Any) -> None:
    apply, leaky = rules.apply_of(answer), partial(F.leaky_relu, negative_slope=0.1)

    def layer(p: float) -> Layer:
        return rules.in_place(lambda x: apply(x, p), "The output is new memory. Write into x.")

    inputs, incoming = torch.randn(LARGE), rules.incoming_for(LARGE)
    for p in (0.25, 0.0, 0.6):
        rules.activation_then_dropout(layer(p), leaky, p, inputs, incoming)
        rules.draws_anew(layer(p), p)
    check = partial(rules.activation_then_dropout, layer(0.25), leaky, 0.25)
    rules.in_other_layouts(check, inputs, incoming)
    for shape in ((32771,), (31, 33, 35)):
        check(torch.randn(shape), rules.incoming_for(shape))
    rules.behaves_like_a_builtin(layer(0.25), other=layer(0.6))
    holds_at_most(layer(0.25), 16, "Two bool masks take 16.")


def count_the_bytes(answer: Callable[[int, int], Any]) -> None:
    seed = 16  # bytes that the task leaves out
    for count, dtype in ((4096, torch.float32), (1024, torch.bfloat16), (6400, torch.float64)):
        _, x = rules.writable(torch.ones(count, dtype=dtype))
        operators = dict(bytes_moved(partial(_fused_step, x)))
        got, forward = answer(count, dtype.itemsize), operators["fusedlab::forward"]
        require(isinstance(got, (Real, Tensor)), "Return a number of bytes.")
        near_misses = {
            forward: "That is forward alone. Backward moves bytes too.",
            4 * x.nbytes: "Close. The mask is written once and read once as well.",
            4 * x.nbytes + count / 8: "Close. Forward writes the mask, and backward reads it.",
            4 * x.nbytes + 2 * count: "Close. The mask is a bit per element, not a byte.",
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
        rules.without_faults(lambda: train(cell, optimizer, chunks.clone()))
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
        not rules.close(got, weights_after(partial(loop, torch.zeros_like))),
        "It runs, but the cell now forgets everything between chunks. Keep the state's values.",
    )
    rules.require_close(
        got,
        weights_after(partial(loop, Tensor.detach)),
        "It runs, but the weights end up wrong. Take one step a chunk, on that chunk's gradient.",
    )


def transformer_bytes(answer: Callable[..., Any]) -> None:
    # No size is 1 and no two are equal, so that a factor cannot go missing or be swapped unseen.
    sizes = [(2, 8, 64, 3), (5, 48, 32, 2), (3, 160, 24, 2)]  # batch, length, width, blocks
    require(not bytes_moved(partial(answer, *sizes[0])), "Use arithmetic alone, with no tensors.")
    counts = [answer(*each) for each in sizes]
    require(all(isinstance(count, Real) for count in counts), "Return a number of bytes.")
    got, (batch, length, _, blocks) = np.array(counts, float), np.array(sizes).T
    right = np.array([measure(_transformer, torch.randn(s[:3]), s[3]).saved_bytes for s in sizes])
    weights = 4 * blocks * batch * length**2
    near_misses = {
        "That counts numbers. Each takes 4 bytes.": right / 4,
        "That is one block. Each block holds as much.": right / blocks,
        "The attention weights are missing.": right - weights,
        "Each sequence has attention weights of its own.": right - weights + weights / batch,
    }
    hints = [hint for hint, near in near_misses.items() if np.allclose(got, near, _WITHIN)]
    for each, count, error in zip(sizes, got, got / right - 1, strict=True):
        off = f"For {each} you count {count:,.0f} bytes, {abs(error):.1%} too "
        off += f"{'many' if error > 0 else 'few'}. It must come within {_WITHIN:.0%}."
        require(abs(error) <= _WITHIN, hints[0] if hints else off)


def _transformer(x: Tensor, blocks: int) -> Tensor:
    width = x.size(-1)
    for _ in range(blocks):
        q, k, v = nn.Linear(width, 3 * width)(nn.LayerNorm(width)(x)).chunk(3, dim=-1)
        x = x + nn.Linear(width, width)((q @ k.mT / width**0.5).softmax(-1) @ v)
        hidden = F.relu(nn.Linear(width, 4 * width)(nn.LayerNorm(width)(x)))
        x = x + nn.Linear(4 * width, width)(F.dropout(hidden, 0.1))
    return x


def validation(answer: Callable[..., Any]) -> None:
    net = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 256))
    batches, results = [torch.randn(16, 8) for _ in range(12)], list[Any]()
    report = find_leaks(lambda: results.append(answer(net, batches)))
    if report.error:
        raise report.error
    (got,) = results
    require(isinstance(got, tuple) and len(got) == 2, "Return the mean loss and the list.")
    with torch.no_grad():
        outputs = [net(batch) for batch in batches]
        loss = torch.stack([each.square().mean() for each in outputs]).mean()
        require(isinstance(got[0], (Real, Tensor)), "The mean loss must be a number.")
        require(rules.close(torch.as_tensor(got[0]).float(), loss), "The mean loss is wrong.")
        columns = [torch.as_tensor(each) for each in got[1]]
        pairs = zip(columns, outputs, strict=False)
        is_right = all(a.shape == (16,) and rules.close(a, b[:, 0]) for a, b in pairs)
        require(is_right and len(columns) == 12, "The list must have each output's first column.")
    for leak in report.leaks:
        raise Miss(f"The results are right, but memory grows. {leak.cause}", report.drawing())


CHECKS: dict[str, Check] = {
    "skip connection": skip_connection,
    "lean block": lean_block,
    "softplus": softplus,
    "strides": strides,
    "running product": running_product,
    "half silu": half_silu,
    "save less": save_less,
    "clipped tanh": clipped_tanh,
    "leaky dropout": leaky_dropout,
    "count the bytes": count_the_bytes,
    "carried state": carried_state,
    "transformer bytes": transformer_bytes,
    "validation": validation,
}
