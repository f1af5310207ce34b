"""The checks of the puzzles, in order. Their text is in the assignment, and in lesson 12."""

import copy
import random
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedlab.draw.charts import bars
from fusedlab.lab.blocks import table, values
from fusedlab.lab.exercises import rules
from fusedlab.lab.exercises.costs import CallLog, calls_of, holds_at_most, makes_at_most
from fusedlab.lab.exercises.grading import Check, require
from fusedlab.lab.exercises.rules import LARGE, Layer, require_close, same_function, writable
from fusedlab.observe import internals

LINES = (
    "y += 1",
    "y = y + 1",
    "y[0] = 0",
    "y = y.view(-1)",
    "y = y.clone()",
    "y = y.float()",
    "y.detach().neg_()",
    "y.data.neg_()",
    "y.clone().neg_()",
)
OPERATIONS = ("exp", "log", "sin", "tanh", "sqrt", "abs", "neg", "reciprocal", "square", "round")
_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "addmm", "einsum")


def no_new_tensor(answer: Layer) -> None:
    rules.same_function_in_place(answer, lambda x: 2 * x + 1)
    makes_at_most(answer, (6,), 0, "it makes a new tensor on the way.")
    calls = {f"{count} elements": len(calls_of(answer, (count,))) for count in (6, 12)}
    hint = "It is right, but it loops over the elements. Work on all of x at once."
    require(len(set(calls.values())) == 1, hint, bars(calls, "calls"))


def one_clone(answer: Layer) -> None:
    same_function(answer, lambda x: 2 * (x * 2).sigmoid() - 1)
    wanted = Counter(["mul_", "sigmoid_", "mul_", "sub_", "clone"])
    got = Counter(call.name for call in calls_of(answer, (6,)) if call.writes or call.new_sizes)
    picture = table(["call", "yours", "wanted"], [(n, got[n], wanted[n]) for n in wanted | got])
    require(got == wanted, "It is right, but keep all four writes, and add one `clone`.", picture)


def the_diagonal(answer: Layer) -> None:
    rules.same_function_in_place(answer, lambda x: x * (1 - torch.eye(*x.shape)), [(2, 2), (5, 5)])
    makes_at_most(answer, (5, 5), 0, "it makes a new tensor. A view would do.")


def a_step_by_hand(answer: Any) -> None:
    for rate in (0.1, 0.5):
        _one_step(answer, torch.randn(6, requires_grad=True), rate)


def _one_step(answer: Any, w: Tensor, rate: float) -> None:
    w.grad = torch.randn_like(w)
    right = w.detach() - rate * w.grad
    rules.without_faults(lambda: answer(w, rate))
    require_close(w, right, "The caller's `w` must change, to w − rate × w.grad.")
    state = table(["requires_grad", "version"], [(str(w.requires_grad), internals.version(w))])
    require(w.is_leaf and w.requires_grad, "`w` must stay a leaf that requires grad.", state)
    hint = "The version did not move, so an old graph would use the new weights with no error."
    require(internals.version(w), hint, state)


def the_version(answer: Any) -> None:
    chance = random.Random(0)
    for length in range(1, 9):  # short programs first, since they make the clearest hints
        for _ in range(60):
            lines = chance.choices(LINES, k=length)
            got, versions = _predicted(answer, lines.copy()), _versions(lines)
            picture = table(["line", "version afterwards"], zip(lines, versions, strict=True))
            require(got == versions[-1], f"For these lines you predict {got!r}.", picture)


def _versions(lines: list[str]) -> list[int | None]:
    scope, versions = {"y": torch.zeros(3)}, []
    for line in lines:
        exec(line, scope)
        versions.append(internals.version(scope["y"]))
    return versions


def the_error(answer: Any) -> None:
    rows = []
    for name in OPERATIONS:
        got = [_predicted(answer, name, target) for target in ("input", "output")]
        right = [_raises(name, target) for target in ("input", "output")]
        rows.append((name, *map(repr, got), "✓" if got == right else "✗"))
    wrong = sum(row[-1] == "✗" for row in rows)
    picture = table(["operation", "your input", "your output", "both right"], rows)
    require(not wrong, f"{wrong} of the {len(rows)} operations behave differently.", picture)


def _raises(name: str, target: str) -> bool:
    _, x = writable(torch.ones(3))
    y = getattr(torch, name)(x)
    loss = y.sum()
    (x if target == "input" else y).add_(1)
    try:
        loss.backward()
    except RuntimeError:
        return True
    return False


def _predicted(answer: Any, *question: object) -> object:
    log = CallLog(answer, *question)
    picture = table(["your calls into PyTorch"], [[call.name] for call in log.calls[:8]])
    require(not log.calls, "Predict it: your function may not run PyTorch.", picture)
    return log.result


def no_clone(answer: Layer) -> None:
    same_function(answer, lambda x: 3 * x.relu())
    rules.leaves_input_alone(answer)
    makes_at_most(answer, (6,), 6, "it makes more than one new tensor.")


def sum_and_difference(answer: Layer) -> None:
    def reference(x: Tensor) -> Tensor:
        return torch.stack([x[0] + x[1], x[0] - x[1]])

    rules.same_function_in_place(answer, reference, [(2, 3), (2, 16)])
    makes_at_most(answer, (2, 16), 32, "it makes more than two new rows.")


def the_smallest_copy(answer: Layer) -> None:
    rules.same_function_in_place(
        answer, lambda x: torch.cat([x[:1] * x[1], x[1:]]), [(2, 3), (16, 4)]
    )
    makes_at_most(answer, (16, 4), 12, "it makes more than three new rows.")


def the_silent_fault(answer: Any) -> None:
    def weights(x: Tensor) -> Tensor:
        return (x - x.mean()).softmax(-1)

    leaf, x = writable(torch.randn(6))
    log: list[Any] = []
    y = answer(x, log)
    rules.require_tensor(y, x.shape)
    right = weights(leaf) * leaf
    require_close(y, right, "The values are wrong.")
    # Before `same_function`, whose report would name the line.
    got_grad, right_grad = (torch.autograd.grad(out.sum(), leaf)[0] for out in (y, right))
    require_close(got_grad, right_grad, "The values are right, and the gradient is wrong.")
    same_function(lambda x: answer(x, []), lambda x: weights(x) * x)
    rules.leaves_input_alone(lambda x: answer(x, []))
    logged = torch.as_tensor(log[0]) if len(log) == 1 else None
    hint = "It is right, but `log` must still get one preview: the weights, with their top at 1."
    require_close(logged, weights(x) / weights(x).max(), hint)


def two_losses(answer: Any) -> None:
    nets, x = {"actor": nn.Linear(3, 2), "critic": nn.Linear(2, 1)}, torch.randn(8, 3)

    def update(nets: dict[str, nn.Linear]) -> None:
        answer(
            *nets.values(), *(torch.optim.SGD(net.parameters(), 0.5) for net in nets.values()), x
        )

    old = copy.deepcopy(nets)
    rules.without_faults(lambda: update(nets))
    score = old["critic"](old["actor"](x))
    losses = {"actor": -score.mean(), "critic": (score - 1).square().mean()}
    flat = nn.utils.parameters_to_vector
    for name, net in old.items():
        grads = torch.autograd.grad(losses[name], list(net.parameters()), retain_graph=True)
        right = flat(net.parameters()) - 0.5 * torch.cat([grad.flatten() for grad in grads])
        hint = f"It runs, but the {name} must step on its own loss alone, at the old weights."
        require_close(flat(nets[name].parameters()), right, hint)
    # A forward pass is a matrix product with a net's output size, however it is called.
    products = [call for call in CallLog(update, old).counted() if call.name in _PRODUCTS]
    sizes = Counter(size for call in products for size in call.new_sizes[-1:])
    passes = {name: sizes[len(x) * net.out_features] for name, net in nets.items()}
    chart = bars(passes, "forward passes")
    require(max(passes.values()) <= 1, "It is right, but call each net just once.", chart)


def only_the_output(answer: Any) -> None:
    _in_place_function(answer, F.elu, 0, "Write the derivative with the output.")


def one_bit(answer: Any) -> None:
    _in_place_function(answer, torch.abs, 1, "A bool takes a whole byte. Pack eight into one.")


def no_bit(answer: Any) -> None:
    layer = rules.in_place(rules.apply_of(answer))
    for shape in (LARGE, (32771,), (31, 33, 35)):
        _flips_half(layer, torch.randn(shape), rules.incoming_for(shape))
    check = partial(_flips_half, layer)
    rules.in_other_layouts(check, torch.randn(LARGE), rules.incoming_for(LARGE))
    rules.draws_anew(layer, 0.5)
    rules.behaves_like_a_builtin(layer)
    holds_at_most(layer, 0, "What would let backward draw the same signs again?")


def _flips_half(layer: Layer, inputs: Tensor, incoming: Tensor) -> None:
    leaf, x = writable(inputs)
    y = layer(x)
    signs = (y.detach() * inputs).sign()
    require_close(y, inputs * signs, "Each value must come out as x or as −x.")
    flipped = rules.share(signs < 0)
    hint = f"It flips about {flipped:.0%} of the signs, and should flip half."
    require(abs(flipped - 0.5) < rules.CHANCE, hint, values({"x": inputs, "yours": y}))
    torch.rand(1)  # as a later layer would
    stream = torch.get_rng_state()
    hint = "Backward must flip the same signs as forward."
    require_close(rules.gradient_of(y, leaf, incoming), incoming * signs, hint)
    hint = "Backward moved PyTorch's random stream. Use a `torch.Generator` of your own."
    require_close(torch.rand(8), torch.rand(8, generator=torch.Generator().set_state(stream)), hint)


def eight_sines(answer: Any) -> None:
    def reference(x: Tensor) -> Tensor:
        for _ in range(8):
            x = x.sin()
        return x

    same_function(answer, reference)
    rules.behaves_like_a_builtin(answer)
    holds_at_most(answer, 32, "One tensor is enough to compute all the others again.")


def run_it_backwards(answer: Any) -> None:
    def reference(x: Tensor) -> Tensor:
        a, b = x.chunk(2)
        a = a + b.sin()
        return torch.cat([a, b + a.sin()])

    _in_place_function(answer, reference, 0, "Undo the two lines, last one first.")


def _in_place_function(answer: Any, reference: Layer, bits: int, hint: str) -> None:
    layer = rules.apply_of(answer)
    rules.same_function_in_place(layer, reference, [(6,), (10, 3), (4, 7, 5)])
    rules.behaves_like_a_builtin(layer)
    holds_at_most(layer, bits, hint)


class Puzzle(NamedTuple):
    function: str  # the name under which the grader's test cell looks for the answer
    points: int
    check: Check


PUZZLES = {
    "no new tensor": Puzzle("twice_plus_one", 1, no_new_tensor),
    "one clone": Puzzle("tanh", 1, one_clone),
    "the diagonal": Puzzle("zero_diagonal", 1, the_diagonal),
    "a step by hand": Puzzle("step", 1, a_step_by_hand),
    "predict the version": Puzzle("version_after", 2, the_version),
    "predict the error": Puzzle("raises", 2, the_error),
    "no clone": Puzzle("triple_relu", 2, no_clone),
    "sum and difference": Puzzle("butterfly", 2, sum_and_difference),
    "the smallest copy": Puzzle("scale_first_row", 3, the_smallest_copy),
    "the silent fault": Puzzle("attend", 3, the_silent_fault),
    "two losses": Puzzle("update", 3, two_losses),
    "only the output": Puzzle("ELU", 3, only_the_output),
    "one bit": Puzzle("Abs", 4, one_bit),
    "no bit": Puzzle("RandomSigns", 4, no_bit),
    "eight sines": Puzzle("eight_sines", 4, eight_sines),
    "run it backwards": Puzzle("Coupling", 4, run_it_backwards),
}
