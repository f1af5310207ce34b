"""Lesson 10, worked through as a learner would: each step on top of the answers before it."""

import random

import numpy as np
import pytest

from fusedlab.lab.exercises import engine
from fusedlab.lab.exercises.engine import CHECKS, PYTORCH, gradient, numbers, run
from tests.lab.answers import count_of, edited, graded, printed_exercises, run_cell, with_prints
from tests.lab.course import read

PRINTED = {name: pair for name, pair in printed_exercises() if name in CHECKS}
CELLS = [cell.source for cell in read("10_build_autograd.ipynb").cells if cell.cell_type == "code"]
GIVEN = [cell for cell in CELLS if "lab." not in cell]


def solved_up_to(step=None):
    """The notebook after Run All, and then the answers to the steps before this one."""
    names = {}
    for cell in GIVEN:
        run_cell(cell, names)
    for starter, _ in PRINTED.values():
        assert not graded(starter, names).good
    for name, (_, answer) in PRINTED.items():
        if name == step:
            break
        verdict = graded(answer, names)
        assert verdict.good, (name, verdict.text)
    return names


def test_the_lesson_has_each_step_in_order():
    assert list(PRINTED) == list(CHECKS)


@pytest.mark.parametrize("step", CHECKS)
def test_a_starter_waits_for_its_own_code_alone(step):
    verdict = graded(PRINTED[step][0], solved_up_to(step))
    assert verdict.text.startswith("Not yet" if step == "version counter" else "Your turn")


def test_a_step_names_the_earlier_one_that_it_needs():
    verdict = graded(PRINTED["a write"][1], solved_up_to("each node once"))
    assert (verdict.good, "step 3 (`backward`)" in verdict.text) == (None, True)


def test_after_a_restart_a_step_says_which_cells_have_to_run():
    verdict = graded(PRINTED["a write"][1], {"np": np})
    assert verdict.good is None
    assert "define `Tensor`, `Saved`, `Node`, `leaf`, `add`, `exp`, and" in verdict.text
    assert "step 1 (`mul`), 3 (`backward`)." in verdict.text


def test_a_step_is_not_blamed_for_a_wrong_one_before_it():
    names = solved_up_to("version counter")
    graded(edited(PRINTED["a write"][1], "factor]", "3]"), names)
    verdict = graded(PRINTED["version counter"][1], names)
    assert (verdict.good, "step 4 (`mul_`)" in verdict.text) == (None, True)


def test_a_print_costs_nothing():
    names = solved_up_to("one node")
    assert all(graded(with_prints(answer), names).good for _, answer in PRINTED.values())


def test_earlier_steps_stay_solved_on_the_finished_engine():
    names = solved_up_to()
    assert all(graded(answer, names).good for _, answer in PRINTED.values())


@pytest.mark.parametrize("target", engine.TARGETS)
def test_the_finished_engine_gives_pytorchs_outcome_for_each_pair(target):
    outcomes = engine.outcomes(engine.with_more_operations(solved_up_to()), target)
    assert outcomes == engine.outcomes(PYTORCH, target)
    savers = {"output": ["relu", "sigmoid", "exp"], "input": ["gelu", "leaky_relu", "x * x"]}[
        target
    ]
    assert [row for row in engine.FIRST if outcomes[row, "mul_(1)"] == "error"] == savers
    assert [row for row in engine.FIRST if outcomes[row, ".data *= -2"] == "wrong"] == savers


def random_program(chance):
    """Whole tensors are a, b and c, and halves are u and v."""
    lines = [
        "a = add(x, x); b = exp(x); c = add(x, one); u = View(a, slice(0, 3)); v = View(c, slice(2, 5))"
    ]
    for _ in range(chance.randint(1, 5)):
        kind, half = chance.choice(["abc", "uv"]), chance.choice(["slice(0, 3)", "slice(1, 6, 2)"])
        t, p, q = chance.choices(kind, k=3)
        lines.append(chance.choice([
            f"{t} = add({p}, {q})", f"{t} = mul({p}, {q})", f"mul_({t}, 0.5)", f"relu_({t})",
            f"u = View({chance.choice('abc')}, {half})", f"mul_(View({t}, slice(1, 2)), -2.0)",
            f"mul_(detach({t}), 2.0)", f"mul_(data({t}), 2.0)",
        ]))  # fmt: skip
    return "; ".join([*lines, "out = add(View(add(a, add(b, c)), slice(0, 3)), add(u, v))"])


def test_the_finished_engine_agrees_with_pytorch_on_random_programs():
    names, chance, refused = solved_up_to(), random.Random(0), 0
    for program in (random_program(chance) for _ in range(400)):
        yours, theirs = run(program, names), run(program, PYTORCH)
        assert np.allclose(numbers(yours["out"]), numbers(theirs["out"])), program
        got, right = gradient(yours), gradient(theirs)
        assert got is right if got is None or right is None else np.allclose(got, right), program
        refused += right is None
    assert 40 < refused < 360


WAIT = "waiting[earlier] = waiting.get(earlier, 0) + passed"
MOVE = "t.grad_fn = Node(lambda grad: [grad * factor], [t.grad_fn])"
CLIP = "t.write(np.maximum(t.values, 0))"
NEWEST, SCALE = "max(waiting, key=lambda node: node.number)", "t.write(t.values * factor)"
SORTED = """order = []
    def visit(node):
        if node is not None and node not in order:
            for earlier in node.next_functions: visit(earlier)
            order.append(node)
    visit(y.grad_fn)
    waiting = {y.grad_fn: grad}"""
MIXED = "Keep Tensors and arrays apart"

# The step, the hint, and parts of the printed answer, each with what takes its place.
EDITS = [
    ("one node", "Solved", "[grad * b, grad * a]", "(b * grad, a * grad)"),
    ("one node", "Solved", "rule(grad, a, b)", "rule(grad, b, a)", "saved=[a, b]", "saved=(b, a)"),
    ("one node", "a's gradient", "grad * b, grad * a", "grad * a, grad * b"),
    ("one node", "a's gradient", "grad * b, grad * a", "b, a"),
    ("one node", "List a and b", "rule(grad, a, b)", "rule(grad, a=a.values, b=b.values)", ", saved=[a, b]", ""),
    ("one node", "`next_functions`", "[a.grad_fn, b.grad_fn]", "[a, b]"),
    ("one node", "whose `grad_fn`", ", node)", ")"),
    ("one node", "Keep the name", "def mul", "def times"),
    ("chain rule", "until you reach the leaf", "send(earlier, passed)", "earlier.run(passed)"),
    ("chain rule", "gradient is wrong", "send(earlier, passed)", "send(earlier, grad)"),
    ("chain rule", "raised AttributeError", "earlier is not None", "True"),
    ("chain rule", "skip the None", "if earlier is not None:", "if earlier is None: return\n        else:"),
    ("each node once", "Solved", "max(waiting, key=lambda node: node.number)", "sorted(waiting, key=lambda n: -n.number)[0]"),
    ("each node once", "one node ran", "    waiting = {", "    return send(y.grad_fn, grad)\n    waiting = {"),
    ("each node once", "one node ran", "max(", "min("),
    ("each node once", "one node ran", "max(waiting, key=lambda node: node.number)", "next(iter(waiting))"),
    ("each node once", "gradient is wrong", "waiting.get(earlier, 0) + ", ""),
    ("each node once", "never write into a gradient", WAIT, "waiting[earlier] = waiting[earlier].__iadd__(passed) if earlier in waiting else passed"),
    ("a write", "a new history", MOVE, "pass"),
    ("a write", "with `t.write`", "t.write(t.values * factor)", "t.values *= factor"),
    ("a write", "Return `t` itself", "return t", "return Tensor(t.values, t.grad_fn)"),
    ("a write", "leave the old one", MOVE, "old = t.grad_fn.rule; t.grad_fn.rule = lambda grad, *s: old(grad * factor, *s)"),
    ("a write", "save no tensor", MOVE, "t.grad_fn = Node(lambda grad, t: [grad * factor], [t.grad_fn], [t])"),
    ("a write", "Copy the gradient", "[grad * factor]", "[grad.__imul__(factor)]"),
    ("one node", "Copy the gradient", "[grad * b, grad * a]", "[grad * b, grad.__imul__(a)]"),
    ("like PyTorch", "Copy the gradient", "[grad * (y > 0)]", "[grad.__imul__(y > 0)]"),
    ("version counter", "the same memory", "self.values[:] = values", "self.values = values"),
    ("break it", "Solved", "y = exp(x)", "t = add(x, x); y = mul(t, t); mul_(t, 3.0)"),
    ("break it", "This gradient is right", "exp(x)", "add(x, x)"),
    ("break it", "This gradient is right", "2.0", "1.0"),
    ("break it", "computed from x", "return ", ""),
    ("version counter", "Solved", "now != self.version", "now > self.version"),
    ("version counter", "must raise a RuntimeError", "+= 1", "+= 0"),
    ("version counter", "must raise a RuntimeError", "+= 1", "= 1"),
    ("version counter", "before the save", "now != self.version", "now > 0"),
    ("version counter", "Count writes, not changes", "self.values[:] = values\n        self.counter.version += 1", "self.counter.version += int((self.values != values).any()); self.values[:] = values"),
    ("version counter", "a counter of its own", "self.counter = Counter()", "self.counter = Counter; Counter.version = getattr(Counter, 'version', 0)"),
    ("version counter", "must not copy", "return self.tensor.values", "return self.tensor.values.copy()"),
    ("a view", "must not copy", "base.values[index]", "base.values[index].copy()"),
    ("a view", "one counter", "base.counter", "Counter()"),
    ("a view", "array of zeros", "np.zeros", "np.ones"),
    ("a view", "anew each time", "self.counter = base.counter", "self.counter, self.old = base.counter, base.grad_fn", "[self.base.grad_fn]", "[self.old]"),
    ("a write through a view", "Outside `index`", "outside[index] = 0", "pass"),
    ("a write through a view", "Outside `index`", "return Node(rule, [base.grad_fn, node])", "return base.grad_fn"),
    ("a write through a view", "Copy the gradient", "outside = grad.copy()", "outside, grad = grad, grad.copy()"),
    ("detach and data", "shares the counter", "detached.counter = t.counter", "pass"),
    ("detach and data", "counter of its own", "return Tensor(t.values)", "return detach(t)"),
    ("detach and data", "same memory", "return Tensor(t.values)", "return Tensor(t.values.copy())"),
    ("detach and data", "no history", "detached = Tensor(t.values)", "detached = Tensor(t.values, t.grad_fn)"),
    ("like PyTorch", "Write first", CLIP, "pass", "return t", CLIP + "; return t"),
    ("like PyTorch", "Save `t` itself", "saved=[t]", "saved=[Tensor(t.values.copy())]"),
    ("like PyTorch", "with `t.write`", CLIP, "t.values[:] = np.maximum(t.values, 0)"),
    ("one node", "themselves: no copy", "saved=[a, b]", "saved=[Tensor(a.values.copy()), Tensor(b.values.copy())]"),
    ("one node", "themselves: no copy", "saved=[a, b]", "saved=[Tensor(a.values), Tensor(b.values)]"),
    ("one node", "b's gradient", "grad * a", "-grad * a"),
    ("one node", "a's gradient", "grad * b", "abs(grad) * b"),
    ("one node", "leave the saved values", "grad * a]", "a.__imul__(grad)]"),
    ("one node", MIXED, "grad * b,", "grad * b.values,"),
    ("one node", MIXED, "a.values * b.values", "a * b"),
    ("one node", MIXED, "saved=[a, b]", "saved=[a.values, b.values]"),
    ("one node", MIXED, "[grad * b, grad * a]", "[Tensor(grad * b), Tensor(grad * a)]"),
    ("chain rule", "Solved", "earlier is not None", "earlier"),
    ("chain rule", "Solved", "    for earlier", "    stack = [(node, grad)]\n    while stack:\n        node, grad = stack.pop()\n        if node: stack += zip(node.next_functions, node.run(grad))\n    return\n    for earlier"),
    ("chain rule", "gradient is wrong", "send(earlier, passed)", "send(earlier, abs(passed))"),
    ("each node once", "Solved", "waiting = {y.grad_fn: grad}", SORTED, NEWEST, "order.pop()"),
    ("each node once", "one node ran", NEWEST, "list(waiting)[-1]"),
    ("each node once", "one node ran", NEWEST, "next(iter(reversed(waiting)))", "zip(node.next_functions, node.run(waiting.pop(node)))", "list(zip(node.next_functions, node.run(waiting.pop(node))))[::-1]"),
    ("each node once", "`for node in waiting:`", "while waiting:\n        node = " + NEWEST, "for node in waiting:", "waiting.pop(node)", "waiting[node]"),
    ("a write", "Solved", SCALE, "t.write([v * factor for v in t.values])"),
    ("a write", "Solved", SCALE, "factor = float(factor); t.write(factor * t.values)"),
    ("a write", "`mul_(t, -0.5)`, the values are wrong", "* factor", "* 3"),
    ("a write", "which is -0.5 here", "grad * factor", "grad * abs(factor)"),
    ("a write", "with `t.write`", SCALE, "pass"),
    ("a write", "with `t.write`", SCALE, "if factor != 1: " + SCALE),
    ("a write", "returns a list", "[grad * factor]", "grad * factor"),
    ("break it", "Solved", "return mul_(y, 2.0)", "z = add(y, x); mul_(y, 0.0); return z"),
    ("break it", "not because a saved tensor changed", "mul_(y, 2.0)", "Tensor(2 * y.values, y.grad_fn)"),
    ("version counter", "Solved", "self.tensor = tensor", "self.tensor, self.counter = tensor, tensor.counter", "now = self.tensor.counter", "now = self.counter"),
    ("version counter", "must raise a RuntimeError", "now != self.version", "now == self.version + 1"),
    ("version counter", "With no write", "now != self.version", "now == self.version"),
    ("version counter", "still change the values", "self.values[:] = values", "pass"),
    ("version counter", "will share counters", "self.counter.version += 1", "old, self.counter = self.counter, Counter(); self.counter.version = old.version + 1"),
    ("a view", "Solved", "np.zeros(len(self.base.values))", "np.zeros_like(self.base.values)", "] = grad", "] += grad"),
    ("a view", "Solved", "return [whole]", "return [np.eye(len(whole))[:, self.index] @ grad]"),
    ("a view", "array of zeros", "whole[self.index]", "whole[: len(grad)]"),
    ("a view", "array of zeros", "] = grad", "] = -grad"),
    ("a view", "last three lines", "@grad_fn.setter\n    def grad_fn", "def other"),
    ("a write through a view", "Solved", "[outside, grad[index]]", "[grad[index].copy(), outside]", "[base.grad_fn, node]", "[node, base.grad_fn]"),
    ("a write through a view", "Solved", "outside = grad.copy()", "outside = np.ones(len(grad))", "[outside,", "[outside * grad,"),
    ("a write through a view", "Outside `index`", "outside[index] = 0", "outside[1:4] = 0"),
    ("a write through a view", "Outside `index`", "grad[index]]", "outside[index]]"),
    ("a write through a view", "Outside `index`", "[base.grad_fn, node]", "[node, base.grad_fn]"),
    ("a write through a view", "must be a Node", "return Node", "Node"),
    ("detach and data", "Solved", "detached = Tensor(t.values)", "detached = data(t)"),
    ("detach and data", "Solved", "Tensor(t.values)", "Tensor(t.values[:], None)"),
    ("detach and data", "keeps its history", "detached = Tensor(t.values)", "detached = t; t.grad_fn = None"),
    ("like PyTorch", "Solved", CLIP, "t.write(t.values * (t.values > 0))"),
    ("like PyTorch", "Solved", "grad * (y > 0)", "np.where(y == 0, 0.0, grad)"),
    ("like PyTorch", "Where that is 0, it is 0", "y > 0", "y >= 0"),
    ("like PyTorch", "passes as it is", "grad * (y", "abs(grad) * (y"),
    ("like PyTorch", "values are wrong", "np.maximum", "np.minimum"),
    ("a layer", "Solved", "grad @ w.reshape(-1, len(x))", "w.reshape(len(grad), -1).T @ grad"),
    ("a layer", "Solved", "np.outer(grad, x).ravel()", "np.array([g * v for g in grad for v in x])"),
    ("a layer", "row i and column j gets", "np.outer(grad, x)", "np.outer(x, grad)"),
    ("a layer", "one flat array", ".ravel()", ""),
    ("a layer", "summed over i", "grad @ w.reshape(-1, len(x))", "w.reshape(len(x), -1) @ grad"),
    ("a layer", "w's node, and then x's", "[w.grad_fn, x.grad_fn]", "[x.grad_fn, w.grad_fn]"),
    ("a layer", "no copy", "saved=[w, x]", "saved=[Tensor(w.values.copy()), x]"),
    ("train a net", "Solved", "w.grad = np.zeros(len(w.values))", "w.grad[:] = 0"),
    ("train a net", "Solved", "np.ones(1))", "np.array([rate]))", "rate * w.grad", "w.grad", "loss.values[0]", "loss.values.item()"),
    ("train a net", "until you zero them", "w.grad = np.zeros(len(w.values))", "pass"),
    ("train a net", "minus `rate` times", "- rate", "+ rate"),
    ("train a net", "minus `rate` times", "(w1, w2):", "(w2,):"),
    ("train a net", "with `write`", "w.write(w.values - rate * w.grad)", "w.values -= rate * w.grad"),
    ("train a net", "a plain number", "loss.values[0]", "loss"),
    ("train a net", "expected version 0", "    backward(", "    w2.write(w2.values); backward("),
]  # fmt: skip


@pytest.mark.parametrize("row", EDITS, ids=lambda row: f"{row[0]}: {row[3]}")
def test_other_answers_get_the_right_hint(row):
    step, hint, *edits = row
    verdict = graded(edited(PRINTED[step][1], *edits), names := solved_up_to(step))
    assert hint in verdict.text
    assert verdict.good == (hint == "Solved")
    for later in list(CHECKS)[list(CHECKS).index(step) + 1 :] if verdict.good else ():
        assert graded(PRINTED[later][1], names).good, later


@pytest.mark.parametrize("name", CHECKS)
def test_each_has_three_right_answers_and_three_wrong_ones(name):
    assert 1 + count_of(EDITS, name, right=True) >= 3  # with the printed one
    assert count_of(EDITS, name, right=False) >= 3
