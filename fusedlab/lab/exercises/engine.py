"""The checks of lesson 10, which run small programs on the learner's engine and on PyTorch.

Backward "refuses" a program only if `Saved.unpack` raises. Any other error is shown as itself.
"""

import itertools
import math
import random
import traceback
from collections import Counter
from collections.abc import Mapping
from functools import partial
from numbers import Real
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock, patch

import numpy as np
import torch
import torch.nn.functional as F

from fusedlab.draw.charts import curves
from fusedlab.draw.grids import matrix
from fusedlab.lab.blocks import code, values
from fusedlab.lab.exercises.grading import Check, Miss, Review, require, solved
from fusedlab.lab.exercises.steps import Names, Step, checks_of

X = np.array([-1.0, -0.5, 0.25, 0.5, 1.0, 1.5])
INCOMING = np.array([0.5, -1.25, 2.5, -0.75, 1.5, -3.0])
PYTORCH: Names = {
    "leaf": lambda numbers: torch.tensor(numbers, requires_grad=True),
    "Tensor": torch.tensor,
    "View": lambda base, index: base[index],
    "backward": lambda y, grad: y.backward(torch.tensor(grad)),
    "data": lambda t: t.data,
    "mask_": lambda t, mask: t.mul_(torch.tensor(mask)),
    **{name: getattr(torch.Tensor, name) for name in ("add_", "mul_", "relu_", "detach")},
    **{name: getattr(torch, name) for name in ("add", "mul", "exp", "relu", "sigmoid")},
    **{name: getattr(F, name) for name in ("gelu", "leaky_relu")},
}
_EPOCHS = 60
_SLICES = ("slice(1, 4)", "slice(0, 2)", "slice(1, None, 2)", "slice(-2, None)")
_ARRAYS = (
    "Keep Tensors and arrays apart. `saved` lists Tensors, and their numbers are in `.values`. "
    "A rule gets NumPy arrays, and returns a list of them."
)


def run(program: str, names: Names) -> dict[str, Any]:
    """A program starts from the leaf `x`, or the constant `one`, and calls its result `out`."""
    scope = {**names, "x": names["leaf"](X), "one": names["Tensor"](np.ones(len(X)))}
    exec(compile(program, __file__, "exec"), scope)  # our file, so that errors name the learner's
    return scope


def numbers(tensor: Any) -> np.ndarray:
    return tensor.detach().numpy() if isinstance(tensor, torch.Tensor) else tensor.values


def gradient(scope: Names) -> np.ndarray | None:
    """None if backward refuses."""
    out = scope["out"]
    is_pytorch = isinstance(out, torch.Tensor)
    if not is_pytorch:  # a view makes a new node at each read, which step 3 does not know of
        out = scope["Tensor"](out.values, out.grad_fn)
    try:
        scope["backward"](out, INCOMING[: len(numbers(out))].copy())
    except RuntimeError as error:
        functions = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        is_blank_or_endless = isinstance(error, (NotImplementedError, RecursionError))
        if not is_pytorch and (is_blank_or_endless or "unpack" not in functions):
            raise
        return None
    return np.asarray(scope["x"].grad)


def agree(engine: Names, program: str, hint: str) -> None:
    """Require PyTorch's values, and its gradient or its refusal."""
    yours, theirs = run(program, engine), run(program, PYTORCH)
    listing = code(program.replace("; ", "\n"))
    require(hasattr(yours["out"], "values"), "Return a Tensor.", listing)
    got, right = numbers(yours["out"]), numbers(theirs["out"])
    _require_same(got, right, f"This program's values are wrong. {hint}", listing)
    got_grad, right_grad = gradient(yours), gradient(theirs)
    if right_grad is None:
        require(got_grad is None, f"PyTorch refuses this, and you do not. {hint}", listing)
    else:
        require(got_grad is not None, f"PyTorch runs this, and you raise. {hint}", listing)
        _require_same(got_grad, right_grad, f"This program's gradient is wrong. {hint}", listing)


def _require_same(got: Any, right: np.ndarray, hint: str, *pictures: object) -> None:
    require(isinstance(got, np.ndarray) and got.dtype != object, _ARRAYS, *pictures)
    if got.shape != right.shape or not np.allclose(got, right):
        raise Miss(hint, *pictures, _side_by_side({"yours": got, "right": right}))


def _side_by_side(rows: Mapping[str, Any]) -> object:
    return values({name: torch.tensor(np.array(row, float)) for name, row in rows.items()})


def _passed_on(t: Any, count: int = 1) -> Any:
    """Run the tensor's own node, which has this many inputs."""
    incoming, node = INCOMING[: len(t.values)], t.grad_fn
    require(hasattr(node, "run"), "The result's `grad_fn` must be a Node.")
    nexts = [each is None or hasattr(each, "run") for each in node.next_functions]
    require(nexts == [True] * count, "`next_functions` lists one `grad_fn` for each input.")
    saved = [each.unpack().copy() for each in node.saved]
    passed = node.run(grad := incoming.copy())
    _require_same(grad, incoming, "Copy the gradient before you write: another node may share it.")
    for each, before in zip(node.saved, saved, strict=True):
        _require_same(each.unpack(), before, "A rule must leave the saved values as they are.")
    is_list = isinstance(passed, (list, tuple)) and len(passed) == count
    require(is_list, "The rule returns a list, with one gradient for each input.")
    require(all(isinstance(each, np.ndarray) for each in passed), _ARRAYS)
    return passed


def _saves_of(engine: Names, function: Any, *arguments: object) -> tuple[Any, list[Any]]:
    """The function's result, and the tensors that it saved."""
    with patch.dict(engine, Saved=(spy := Mock(wraps=engine["Saved"]))):
        result = function(*arguments)
    saved = [call.args[0] for call in spy.call_args_list]
    require(all(hasattr(tensor, "values") for tensor in saved), _ARRAYS)
    return result, saved


def _written(engine: Names, name: str, right: np.ndarray, *arguments: object) -> tuple[Any, Any]:
    """Run an in-place operation on 2x. Returns the tensor, and those that were saved."""
    t = run("t = add(x, x)", engine)["t"]
    memory, old, t.write = t.values, t.grad_fn, Mock(wraps=t.write)
    result, saved = _saves_of(engine, engine[name], t, *arguments)
    require(result is t, "Return `t` itself.")
    require(t.write.called and t.values is memory, "Change the values with `t.write`.")
    call = ", ".join(["t", *map(str, arguments)])
    _require_same(t.values, right, f"After `{name}({call})`, the values are wrong.")
    is_moved = t.grad_fn is not old and old in getattr(t.grad_fn, "next_functions", ())
    require(
        is_moved, "Give `t` a new history: a Node that leads to `t.grad_fn`. And leave the old one."
    )
    return t, saved


def one_node(engine: Names) -> None:
    a, b = engine["leaf"](X), engine["leaf"](0.75 - 2 * X)
    y, saved = _saves_of(engine, engine["mul"], a, b)
    require(getattr(y, "grad_fn", None), "Return a Tensor whose `grad_fn` is a new Node.")
    _require_same(y.values, X * (0.75 - 2 * X), "The values must be a × b.")
    _require_same(a.values * b.values, y.values, "Leave the inputs as they are.")
    edges = list(y.grad_fn.next_functions)
    require(edges == [a.grad_fn, b.grad_fn], "Its `next_functions` are a's node, and then b's.")
    for grad, name, other in zip(_passed_on(y, 2), "ab", (b, a), strict=True):
        hint = f"{name}'s gradient is `grad`, times the derivative of a × b by {name}."
        _require_same(grad, INCOMING * other.values, hint)
    for each in y.grad_fn.saved:  # other values show whether the rule reads what was saved
        each.unpack = lambda: np.zeros(len(X))
    hint = "List a and b in `saved`, and use only the values that the rule is given."
    require(not np.any(y.grad_fn.run(INCOMING.copy())), hint)
    require(set(saved) == {a, b}, "Save `a` and `b` themselves: no copy, and nothing else.")


def chain_rule(engine: Names) -> None:
    _gradients_flow({**engine, "backward": lambda y, grad: engine["send"](y.grad_fn, grad)})


def each_node_once(engine: Names) -> None:
    _gradients_flow(engine)
    chance, runs = random.Random(0), Counter[int]()

    def rule(at: int, grad: np.ndarray) -> list[np.ndarray]:
        runs[at] += 1
        require(runs[at] == 1, "It is right, but one node ran twice. Run the newest node first.")
        return [grad, grad]

    for _ in range(40):  # in random graphs, every order that works only by luck comes to fail
        runs.clear()
        x = engine["leaf"](X)
        nodes, paths = [x.grad_fn], [1]
        for at in range(10):
            inputs = chance.choices(range(len(nodes))[-4:], k=2)
            nodes.append(engine["Node"](partial(rule, at), [nodes[each] for each in inputs]))
            paths.append(sum(paths[each] for each in inputs))
        engine["backward"](engine["Tensor"](X, nodes[-1]), INCOMING.copy())
        _require_same(x.grad, paths[-1] * INCOMING, "A node must wait for all its gradients.")


def _gradients_flow(engine: Names) -> None:
    agree(engine, "out = exp(x)", "Run the node, and pass its result on.")
    agree(engine, "out = exp(exp(x))", "Go on until you reach the leaf.")
    agree(engine, "out = mul(exp(x), x)", "Each gradient goes to its own next function.")
    agree(engine, "out = mul(one, x)", "A constant has no node: skip the None, and go on.")
    agree(engine, "y = exp(x); out = mul(y, y)", "Gradients that meet at a node add up.")
    hint = "`add` passes one array to both inputs, so never write into a gradient with `+=`."
    agree(engine, "y = exp(x); z = mul(x, x); out = add(add(z, y), add(y, z))", hint)


def a_write(engine: Names) -> None:
    for factor in (3.0, -0.5, 2, 1.0, 0.0):
        t, saved = _written(engine, "mul_", 2 * X * factor, factor)
        require(not saved, "The derivative is `factor` whatever `t` holds, so save no tensor.")
        hint = f"The new node passes on `grad` times `factor`, which is {factor} here."
        _require_same(_passed_on(t)[0], INCOMING * factor, hint)
    hint = "Make a new node, and leave the old one as it is: `y` still leads there."
    agree(engine, "t = add(x, x); y = add(t, one); mul_(t, 3.0); out = add(y, t)", hint)
    agree(engine, "out = add(x, x); mul_(out, 3.0); mul_(out, -2.0)", "Each write has its factor.")


def break_it(engine: Names) -> Review:
    def at(values: np.ndarray) -> np.ndarray:
        return engine["program"](engine["leaf"](values)).values

    def copying(tensor: Any) -> object:
        return SimpleNamespace(unpack=tensor.values.copy().copy)

    scope = run("out = program(x)", engine)
    require(getattr(scope["out"], "grad_fn", None), "Return a Tensor that was computed from x.")
    if (got := gradient(scope)) is None:
        return solved("your engine has learnt to refuse this program.")
    right = np.array([INCOMING @ (at(X + h) - at(X - h)) / 2e-6 for h in 1e-6 * np.eye(len(X))])
    picture = _side_by_side({"your engine": got, "by nudging x": right})
    hint = "This gradient is right. Which operation saves a tensor, and which tensor is that?"
    require(not np.allclose(got, right, 1e-4, 1e-6), hint, picture)
    with patch.dict(engine, Saved=copying):
        with_copies: Any = gradient(run("out = program(x)", engine))
    hint = "It is wrong, but not because a saved tensor changed. Use only the engine's operations."
    require(np.allclose(with_copies, right, 1e-4, 1e-6), hint, picture)
    return solved("nothing was raised, and the gradient is wrong.", picture)


def version_counter(engine: Names) -> None:
    raises = "`unpack` must raise a RuntimeError if the tensor was written since it was saved."
    agree(engine, "out = add(x, x); mul_(out, 2.0)", "`write` must still change the values.")
    agree(engine, "out = mul(exp(x), x)", "With no write, `unpack` returns the values.")
    agree(engine, "out = exp(x); mul_(out, 2.0)", raises)
    agree(engine, "out = exp(x); mul_(out, 2.0); mul_(out, 2.0)", raises)
    agree(engine, "t = add(x, x); out = mul(t, t); mul_(t, 1.0)", "Count writes, not changes.")
    hint = "A write before the save does no harm."
    agree(engine, "t = add(x, x); mul_(t, 2.0); out = mul(t, t)", hint)
    agree(engine, "t = add(x, x); mul_(t, 2.0); out = mul(t, t); mul_(t, 2.0)", raises)
    hint = "Each tensor has a counter of its own."
    agree(engine, "out = add(exp(x), one); mul_(out, 2.0)", hint)
    hint = "Check only when backward needs the tensor."
    agree(engine, "unused = exp(x); mul_(unused, 2.0); out = exp(x)", hint)
    scope = run("t = add(x, x); memory = t.values; mul_(t, 2.0)", engine)
    require((t := scope["t"]).values is scope["memory"], "`write` must keep to the same memory.")
    version = getattr(getattr(t, "counter", None), "version", None)
    require(version == 1, "Keep the number of writes in `t.counter.version`.")
    require(np.shares_memory(engine["Saved"](t).unpack(), t.values), "Saving must not copy.")
    shared = run("out = exp(x); t = add(x, x); t.counter = out.counter; mul_(t, 2.0)", engine)
    hint = "Tensors will share counters. So count in the one `self.counter`, and read only that."
    require(gradient(shared) is None, hint)


def a_view(engine: Names) -> None:
    for index in _SLICES:
        scope = run(f"t = exp(x); v = View(t, {index}); right = t.values[{index}]", engine)
        view = scope["v"]
        _require_same(view.values, scope["right"], "Its values are the base's, at `index`.")
        require(np.shares_memory(view.values, scope["right"]), "A view must not copy.")
        hint = "A write to the base changes the view too, so they need one counter."
        require(getattr(view, "counter", None) is scope["t"].counter, hint)
        _passed_on(view)
        hint = "The node puts `grad` at `index`, in a new array of zeros of the base's length."
        agree(engine, f"v = View(exp(x), {index}); out = mul(exp(v), v)", hint)
        agree(engine, f"out = View(View(exp(x), {index}), slice(1, 2))", hint)
    hint = "Make the node anew each time, from the history that the base has now."
    agree(engine, "t = add(x, x); out = View(t, slice(0, 3)); out.grad_fn; mul_(t, 2.0)", hint)
    setter = getattr(engine["View"].grad_fn, "fset", None)
    require(setter, "Keep the last three lines, which the next step needs.")


def a_write_through_a_view(engine: Names) -> None:
    hint = "Outside `index`, the gradient goes to the base's old node. Inside, it goes to `node`."
    for index in _SLICES:
        scope = run(f"t = add(x, x); index = {index}; node = exp(View(t, index)).grad_fn", engine)
        t, old, node = scope["t"], scope["t"].grad_fn, scope["node"]
        t.grad_fn = engine["copy_slices"](t, scope["index"], node)
        passed = _passed_on(t, 2)
        sizes = dict(zip(t.grad_fn.next_functions, map(len, passed), strict=True))
        require(sizes == {old: len(X), node: len(X[scope["index"]])}, hint)
        agree(engine, f"out = add(x, x); mul_(View(out, {index}), -3.0)", hint)
        agree(engine, f"out = View(add(x, x), {index}); mul_(View(out, slice(0, 1)), 0.5)", hint)


def detach_and_data(engine: Names) -> None:
    for name, t in itertools.product(("detach", "data"), ("exp(x)", "View(exp(x), slice(1, 4))")):
        scope = run(f"t = {t}; out = {name}(t)", engine)
        is_shared = np.shares_memory(getattr(scope["out"], "values", 0), scope["t"].values)
        require(is_shared, f"`{name}` must return a Tensor on the same memory.")
        require(scope["t"].grad_fn, f"`{name}` returns a new Tensor, and `t` keeps its history.")
        agree(engine, f"y = {t}; out = mul(y, {name}(y))", f"`{name}` has no history.")
    agree(engine, "out = exp(x); mul_(detach(out), 2.0)", "`detach` shares the counter.")
    agree(engine, "out = exp(x); mul_(data(out), 2.0)", "`data` has a counter of its own.")


def like_pytorch(engine: Names) -> Review:
    t, saved = _written(engine, "relu_", np.maximum(2 * X, 0))
    require(saved == [t], "Save `t` itself, and nothing else.")
    is_refused = gradient(run("out = relu_(add(x, x))", engine)) is None
    require(not is_refused, "The node refuses its own output. Write first, and save afterwards.")
    hint = "The gradient passes as it is where the output is above 0. Where that is 0, it is 0."
    _require_same(_passed_on(t)[0], INCOMING * (X > 0), hint)
    pictures: list[object] = []
    for target in TARGETS:
        yours, theirs = outcomes(with_more_operations(engine), target), outcomes(PYTORCH, target)
        hint = f"For writes to the {target}, your outcomes differ from PyTorch's."
        require(yours == theirs, hint, "Yours:", matrix(yours), "PyTorch's:", matrix(theirs))
        pictures += [f"A write to the first operation's {target}:", matrix(yours)]
    count = len(TARGETS) * len(yours)
    return solved(f"your engine gives PyTorch's outcome in all {count} cases.", *pictures)


# The elementwise part of lesson 02's matrix: a first operation, a write, and backward.
FIRST = {name: f"{name}(h)" for name in ("relu", "sigmoid", "exp", "gelu", "leaky_relu")}
FIRST |= {"x * x": "mul(h, h)", "x + 1": "add(h, one)"}
WRITES = {
    "t + 1": "add(t, one)",
    "add_(1)": "add_(t, 1.0)",
    "relu_()": "relu_(t)",
    "dropout": "mask_(t, [0.0, 2.0, 2.0, 0.0, 2.0, 0.0])",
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

    def operation(function: Any, derivative: Any, saves_output: bool, x: Any) -> Any:
        y = engine["Tensor"](function(x.values))
        saved = [y if saves_output else x]
        y.grad_fn = engine["Node"](lambda grad, t: [grad * derivative(t)], [x.grad_fn], saved)
        return y

    def mask_(t: Any, mask: list[float]) -> None:
        t.write(t.values * mask)
        t.grad_fn = engine["Node"](lambda grad: [grad * mask], [t.grad_fn])

    below = np.vectorize(lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)  # the normal distribution
    density = np.vectorize(lambda x: math.exp(-x * x / 2) / math.sqrt(2 * math.pi))
    leak = np.vectorize(lambda x: 1.0 if x > 0 else 0.01)
    table = {
        "relu": (lambda x: x * (x > 0), lambda y: y > 0, True),
        "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), lambda y: y * (1 - y), True),
        "gelu": (lambda x: x * below(x), lambda x: below(x) + x * density(x), False),
        "leaky_relu": (lambda x: x * leak(x), leak, False),
    }
    more = {name: partial(operation, *row) for name, row in table.items()}
    # The derivative of an addition is 1, so the history may stay.
    return {**engine, **more, "mask_": mask_, "add_": lambda t, n: t.write(t.values + n)}


def a_layer(engine: Names) -> None:
    for inputs in (2, 3):  # so 3 and 2 outputs
        w, x = engine["leaf"](X), engine["leaf"](INCOMING[-inputs:])
        y, saved = _saves_of(engine, engine["linear"], w, x)
        require(getattr(y, "grad_fn", None), "Return a Tensor whose `grad_fn` is a new Node.")
        leaves = [PYTORCH["leaf"](each.values) for each in (w, x)]
        right = leaves[0].view(-1, inputs) @ leaves[1]
        _require_same(y.values, numbers(right), "The values must be the matrix times x.")
        edges = list(y.grad_fn.next_functions)
        require(edges == [w.grad_fn, x.grad_fn], "Its `next_functions` are w's node, and then x's.")
        grads = torch.autograd.grad(right, leaves, torch.tensor(INCOMING[: len(right)]))
        hints = (
            "The weight in row i and column j gets grad[i] × x[j]. Return them in one flat array.",
            "x[j] gets grad[i] times the weight in row i and column j, summed over i.",
        )
        for got, grad, hint in zip(_passed_on(y, 2), grads, hints, strict=True):
            _require_same(got, numbers(grad), hint)
        require(set(saved) == {w, x}, "Save `w` and `x` themselves: no copy, and nothing else.")


def train_a_net(engine: Names) -> Review:
    """Exclusive or, with a constant 1 as a third input. PyTorch takes the same steps."""
    chance, rate = np.random.default_rng(0), 0.05
    starts = [chance.normal(0, 0.5, count) for count in (8 * 3, 8)]
    yours, theirs = ([names["leaf"](w) for w in starts] for names in (engine, PYTORCH))
    examples = [(np.array([a, b, 1.0]), float(a != b)) for a in (0, 1) for b in (0, 1)]
    losses: dict[str, list[float]] = {"your engine": [], "PyTorch": []}
    hint = "After one step, a weight must be its old value minus `rate` times its gradient."
    for x, target in examples * _EPOCHS:
        got = engine["train_step"](*yours, engine["Tensor"](x.copy()), target, rate)
        loss = (theirs[1] @ (theirs[0].view(8, 3) @ torch.tensor(x)).relu() - target) ** 2
        require(isinstance(got, Real), "Return the loss as a plain number.")
        require(math.isclose(got, loss.item(), abs_tol=1e-9), "The loss is (output − target)².")
        for w, grad, own in zip(theirs, torch.autograd.grad(loss, theirs), yours, strict=True):
            w.detach().sub_(rate * grad)
            _require_same(own.values, numbers(w), hint)
            require(own.counter.version, "Change a weight with `write`, so that the write counts.")
        hint = (
            "The first step is right, and a later one is not. Gradients add up until you zero them."
        )
        losses["your engine"].append(float(got))
        losses["PyTorch"].append(loss.item())
    means = {name: np.reshape(each, (_EPOCHS, -1)).mean(1) for name, each in losses.items()}
    first, *_, last = means["your engine"]
    text = (
        f"your engine trains a net as PyTorch does. The loss falls from {first:.2f} to {last:.4f}."
    )
    return solved(text, curves(range(1, _EPOCHS + 1), means, "epoch", "loss"))


def _with_array_hint(check: Check, answer: object) -> object:
    try:
        return check(answer)
    except (AttributeError, TypeError) as error:
        if "'numpy.ndarray' object" in str(error) or "'Tensor'" in str(error):
            error.add_note(_ARRAYS)
        raise


_STEPS = {
    "one node": Step("mul", one_node),
    "chain rule": Step("send", chain_rule, is_used_later=False),
    "each node once": Step("backward", each_node_once),
    "a write": Step("mul_", a_write),
    "break it": Step("program", break_it, is_used_later=False),
    "version counter": Step("Saved", version_counter),
    "a view": Step("View", a_view),
    "a write through a view": Step("copy_slices", a_write_through_a_view),
    "detach and data": Step("detach", detach_and_data),
    "like PyTorch": Step("relu_", like_pytorch),
    "a layer": Step("linear", a_layer),
    "train a net": Step("train_step", train_a_net),
}
_GIVEN = ("np", "Tensor", "Saved", "Node", "leaf", "add", "exp")
CHECKS: dict[str, Check] = {
    name: partial(_with_array_hint, check) for name, check in checks_of(_STEPS, _GIVEN).items()
}
