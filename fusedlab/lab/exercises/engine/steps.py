"""One check for each step. It gets the notebook's names."""

from collections import Counter
from typing import Any
from unittest.mock import Mock

import numpy as np

from fusedlab.draw.grids import matrix
from fusedlab.lab.exercises.engine import pairs
from fusedlab.lab.exercises.engine.twin import (
    INCOMING,
    PYTORCH,
    Names,
    X,
    agree,
    gradient,
    require_same,
    run,
    side_by_side,
)
from fusedlab.lab.exercises.grading import Review, require, solved

_HALF = "slice(0, 3)"


def one_node(engine: Names) -> None:
    a, b = engine["leaf"](X), engine["leaf"](X + 3)
    y = engine["mul"](a, b)
    require(getattr(y, "grad_fn", None), "Return a Tensor whose `grad_fn` is a new Node.")
    require_same(y.values, X * (X + 3), "The values must be a × b.")
    require_same(a.values, X, "Leave the inputs as they are.")
    edges = list(y.grad_fn.next_functions)
    require(edges == [a.grad_fn, b.grad_fn], "Its `next_functions` are a's node, and then b's.")
    grads = _run_alone(y)
    require(len(grads) == 2, "The rule returns a list of two gradients: a's, and then b's.")
    require_same(grads[0], INCOMING * b.values, "a's gradient is `grad`, times the slope along a.")
    require_same(grads[1], INCOMING * a.values, "b's gradient is `grad`, times the slope along b.")
    for saved in y.grad_fn.saved:  # other values show whether the rule reads what was saved
        saved.unpack = lambda: np.zeros(len(X))
    hint = "List a and b in `saved`, and use only the values that the rule is given."
    require(not np.any(y.grad_fn.run(INCOMING.copy())), hint)


def _run_alone(t: Any) -> Any:
    """What the tensor's own node passes on."""
    incoming = INCOMING[: len(t.values)]
    passed = t.grad_fn.run(grad := incoming.copy())
    require_same(grad, incoming, "Copy the gradient before you write: another node may share it.")
    return passed


def chain_rule(engine: Names) -> None:
    _gradients_flow({**engine, "backward": lambda y, grad: engine["send"](y.grad_fn, grad)})


def each_node_once(engine: Names) -> None:
    _gradients_flow(engine)
    runs: Counter[int] = Counter()

    def counted(t: Any, level: int) -> Any:
        def rule(grad: np.ndarray) -> list[np.ndarray]:
            runs[level] += 1
            return [grad]

        return engine["Tensor"](t.values, engine["Node"](rule, [t.grad_fn]))

    y = engine["leaf"](X)
    for level in range(8):
        y = counted(y, level)
        y = engine["add"](y, engine["add"](y, y) if level % 2 else y)
    engine["backward"](y, INCOMING.copy())
    most = max(runs.values())
    require(most == 1, f"It is right, but one node ran {most} times. Run the newest node first.")


def _gradients_flow(engine: Names) -> None:
    agree(engine, "out = exp(x)", "Run the node, and pass its result on.")
    agree(engine, "out = exp(exp(x))", "Go on until you reach the leaf.")
    agree(engine, "out = mul(exp(x), x)", "Each gradient goes to its own next function.")
    agree(engine, "out = mul(one, x)", "A constant has no node: skip the None, and go on.")
    agree(engine, "y = exp(x); out = mul(y, y)", "Gradients that meet at a node add up.")
    hint = "`add` passes one array to both inputs, so never write into a gradient with `+=`."
    agree(engine, "y = exp(x); z = mul(x, x); out = add(add(z, y), add(y, z))", hint)


def a_write(engine: Names) -> None:
    t = run("t = add(x, x)", engine)["t"]
    memory, t.write = t.values, Mock(wraps=t.write)
    require(engine["mul_"](t, 3.0) is t, "Return `t` itself.")
    require(t.write.called and t.values is memory, "Change the values with `t.write`.")
    _run_alone(t)
    require(not t.grad_fn.saved, "The slope is `factor` whatever `t` holds, so save no tensor.")
    hint = "`t` now has a new history: a node that leads to its old one."
    agree(engine, "out = add(x, x); mul_(out, 3.0)", hint)
    hint = "Make a new node, and leave the old one as it is: `y` still leads there."
    agree(engine, "t = add(x, x); y = add(t, one); mul_(t, 3.0); out = add(y, t)", hint)


def break_it(engine: Names) -> Review:
    def at(values: np.ndarray) -> Any:
        return engine["program"](engine["leaf"](values))

    x = engine["leaf"](X)
    out = engine["program"](x)
    require(getattr(out, "grad_fn", None), "Return a Tensor that was computed from x.")
    got = gradient({**engine, "x": x, "out": out})
    if got is None:
        return solved("your engine has learnt to refuse this program.")
    nudges = 1e-6 * np.eye(len(X))
    right = np.array([INCOMING @ (at(X + h).values - at(X - h).values) / 2e-6 for h in nudges])
    picture = side_by_side({"your engine": got, "by nudging x": right})
    hint = "This gradient is right. Which operation saves a tensor, and which tensor is that?"
    require(not np.allclose(got, right, rtol=1e-4, atol=1e-6), hint, picture)
    return solved("nothing was raised, and the gradient is wrong.", picture)


def version_counter(engine: Names) -> None:
    raises = "`unpack` must raise a RuntimeError if the tensor was written since it was saved."
    agree(engine, "out = exp(x); mul_(out, 2.0)", raises)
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


def a_view(engine: Names) -> None:
    base = run("t = add(x, x)", engine)["t"]
    part = engine["View"](base, slice(1, 4))
    require_same(part.values, 2 * X[1:4], "Its values are the base's, at `index`.")
    require(np.shares_memory(part.values, base.values), "A view must not copy.")
    hint = "The node puts `grad` at `index`, in an array of zeros of the base's length."
    agree(engine, "out = View(exp(x), slice(1, 4))", hint)
    _run_alone(part)
    hint = "A write to the base changes the view too, so they need one counter."
    agree(engine, f"t = add(x, x); v = View(t, {_HALF}); out = mul(v, v); mul_(t, 2.0)", hint)
    hint = "Make the node anew each time, from the history that the base has now."
    agree(engine, f"t = add(x, x); out = View(t, {_HALF}); mul_(t, 2.0)", hint)


def a_write_through_a_view(engine: Names) -> None:
    hint = "Outside `index`, the gradient goes to the base's old node. Inside, it goes to `node`."
    agree(engine, "out = add(x, x); mul_(View(out, slice(1, 4)), 3.0)", hint)
    agree(engine, f"out = View(add(x, x), {_HALF}); mul_(out, 3.0)", hint)
    _run_alone(run(f"out = add(x, x); mul_(View(out, {_HALF}), 3.0)", engine)["out"])


def detach_and_data(engine: Names) -> None:
    for name in ("detach", "data"):
        scope = run(f"t = exp(x); out = {name}(t)", engine)
        is_shared = np.shares_memory(getattr(scope["out"], "values", 0), scope["t"].values)
        require(is_shared, f"`{name}` must return a Tensor on the same memory.")
        agree(engine, f"y = exp(x); out = mul(y, {name}(y))", f"`{name}` has no history.")
    agree(engine, "out = exp(x); mul_(detach(out), 2.0)", "`detach` shares the counter.")
    agree(engine, "out = exp(x); mul_(data(out), 2.0)", "`data` has a counter of its own.")


def like_pytorch(engine: Names) -> Review:
    agree(engine, "out = relu_(add(x, x))", "Write first, and save afterwards.")
    agree(engine, "out = add(x, x); relu_(out)", "Write into `t`, and move its `grad_fn`.")
    agree(engine, "out = relu_(add(x, x)); mul_(out, 2.0)", "Save `t` itself.")
    _run_alone(run("out = relu_(add(x, x))", engine)["out"])
    pictures: list[object] = []
    for target in pairs.TARGETS:
        yours = pairs.outcomes(pairs.with_more_operations(engine), target)
        theirs = pairs.outcomes(PYTORCH, target)
        hint = f"For writes to the {target}, your outcomes differ from PyTorch's."
        require(yours == theirs, hint, "Yours:", matrix(yours), "PyTorch's:", matrix(theirs))
        pictures += [f"A write to the first operation's {target}:", matrix(yours)]
    count = len(pairs.TARGETS) * len(yours)
    return solved(f"your engine gives PyTorch's outcome in all {count} cases.", *pictures)
