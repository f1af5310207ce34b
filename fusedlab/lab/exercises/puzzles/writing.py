"""Puzzles about where a write may go."""

import copy
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from fusedlab.draw.charts import bars
from fusedlab.lab.blocks import table
from fusedlab.lab.exercises.checking import (
    Layer,
    leaves_input_alone,
    require_close,
    require_tensor,
    same_function,
    same_function_in_place,
    without_faults,
    writable,
)
from fusedlab.lab.exercises.costs import calls_of, makes_at_most
from fusedlab.lab.exercises.grading import require
from fusedlab.observe import internals


def no_new_tensor(answer: Layer) -> None:
    same_function_in_place(answer, lambda x: 2 * x + 1)
    makes_at_most(answer, (6,), 0, "it makes a new tensor on the way.")


def one_clone(answer: Layer) -> None:
    same_function(answer, lambda x: 2 * (x * 2).sigmoid() - 1)
    names = calls_of(answer, (6,)).names
    wanted = Counter(["mul_", "sigmoid_", "mul_", "sub_", "clone"])
    got = Counter(names)
    picture = table(["call", "yours", "wanted"], [(n, got[n], wanted[n]) for n in wanted | got])
    require(got == wanted, "It is right, but keep all four writes, and add one `clone`.", picture)


def the_diagonal(answer: Layer) -> None:
    same_function_in_place(answer, lambda x: x * (1 - torch.eye(*x.shape)), [(2, 2), (5, 5)])
    makes_at_most(answer, (5, 5), 0, "it makes a new tensor. A view would do.")


def a_step_by_hand(answer: Any) -> None:
    for rate in (0.1, 0.5):
        _one_step(answer, torch.randn(6, requires_grad=True), rate)


def _one_step(answer: Any, w: Tensor, rate: float) -> None:
    w.grad = torch.randn_like(w)
    right = w.detach() - rate * w.grad
    without_faults(lambda: answer(w, rate))
    require_close(w, right, "The caller's `w` must change, to w − rate × w.grad.")
    state = table(["requires_grad", "version"], [(str(w.requires_grad), internals.version(w))])
    require(w.is_leaf and w.requires_grad, "`w` must stay a leaf that requires grad.", state)
    hint = "The version did not move, so an old graph would use the new weights with no error."
    require(internals.version(w), hint, state)


def no_clone(answer: Layer) -> None:
    same_function(answer, lambda x: 3 * x.relu())
    leaves_input_alone(answer)
    makes_at_most(answer, (6,), 6, "it makes more than one new tensor.")


def sum_and_difference(answer: Layer) -> None:
    def reference(x: Tensor) -> Tensor:
        return torch.stack([x[0] + x[1], x[0] - x[1]])

    same_function_in_place(answer, reference, [(2, 3), (2, 16)])
    makes_at_most(answer, (2, 16), 32, "it makes more than two new rows.")


def the_smallest_copy(answer: Layer) -> None:
    same_function_in_place(answer, lambda x: torch.cat([x[:1] * x[1], x[1:]]), [(2, 3), (16, 4)])
    makes_at_most(answer, (16, 4), 12, "it makes more than three new rows.")


def the_silent_fault(answer: Any) -> None:
    def weights(x: Tensor) -> Tensor:
        return (x - x.mean()).softmax(-1)

    leaf, x = writable(torch.randn(6))
    log: list[Any] = []
    y = answer(x, log)
    require_tensor(y, x.shape)
    right = weights(leaf) * leaf
    require_close(y, right, "The values are wrong.")
    # Before `same_function`, whose report would name the line.
    got_grad, right_grad = (torch.autograd.grad(out.sum(), leaf)[0] for out in (y, right))
    require_close(got_grad, right_grad, "The values are right, and the gradient is wrong.")
    same_function(lambda x: answer(x, []), lambda x: weights(x) * x)
    leaves_input_alone(lambda x: answer(x, []))
    logged = torch.as_tensor(log[0]) if len(log) == 1 else None
    hint = "It is right, but `log` must still get one preview: the weights, with their top at 1."
    require_close(logged, weights(x) / weights(x).max(), hint)


def two_losses(answer: Any) -> None:
    nets, x = {"actor": nn.Linear(3, 2), "critic": nn.Linear(2, 1)}, torch.randn(8, 3)
    twins, passes = copy.deepcopy(nets), Counter[str]()
    for name, net in nets.items():
        net.register_forward_hook(lambda *_, name=name: passes.update([name]))
    optimizers = [torch.optim.SGD(net.parameters(), 0.5) for net in nets.values()]
    without_faults(lambda: answer(*nets.values(), *optimizers, x))

    score = twins["critic"](twins["actor"](x))
    losses = {"actor": -score.mean(), "critic": (score - 1).square().mean()}
    flat = nn.utils.parameters_to_vector
    for name, twin in twins.items():
        grads = torch.autograd.grad(losses[name], list(twin.parameters()), retain_graph=True)
        right = flat(twin.parameters()) - 0.5 * torch.cat([grad.flatten() for grad in grads])
        hint = f"It runs, but the {name} must step on its own loss alone, at the old weights."
        require_close(flat(nets[name].parameters()), right, hint)
    is_once = all(passes[name] == 1 for name in nets)
    chart = bars({name: passes[name] for name in nets}, "forward passes")
    require(is_once, "It is right, but call each net just once.", chart)
