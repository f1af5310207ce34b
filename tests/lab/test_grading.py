"""What holds for every exercise: a tick is earned, and a teacher can add a check."""

import itertools
import tracemalloc

import pytest
import torch
import torch.nn.functional as F

from fusedlab import lab
from fusedlab.functional import relu_dropout
from fusedlab.lab.exercises import grade
from fusedlab.observe.calls import watching


def lean(x):
    return relu_dropout(x, 0.25, inplace=True)


def wasteful(x):
    return F.dropout(x, 0.25, inplace=True).relu_()


def test_an_interrupt_in_any_call_of_the_answer_gives_no_verdict_and_leaves_nothing_on():
    for stop_at in itertools.count():
        calls = itertools.count()

        def interrupted(x, calls=calls, stop_at=stop_at):
            if next(calls) == stop_at:
                raise KeyboardInterrupt
            return lean(x)

        try:
            verdict = grade("lean block", interrupted)
        except KeyboardInterrupt:
            assert not tracemalloc.is_tracing()
        else:
            break
    assert next(calls) == stop_at > 5
    assert verdict.good
    assert "32 bits" in grade("lean block", wasteful).text


def test_a_hook_that_was_left_on_gives_no_tick():
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t):
        verdict = grade("skip connection", lambda x: x.relu().add_(x))
    assert verdict.good is None
    assert "hook is on" in verdict.text


def test_a_blind_spot_gives_no_tick():
    def hidden(x):
        for interceptor in watching():
            interceptor.cannot_see("a part")
        return x.relu() + x

    verdict = grade("skip connection", hidden)
    assert (verdict.good, verdict.text) == (None, "Cannot tell. The check could not see a part.")


def test_memory_that_cannot_be_counted_gives_no_tick():
    with torch.autograd.profiler.profile():
        verdict = grade("lean block", lean)
    assert verdict.good is None
    assert "could not count the memory" in verdict.text


def test_a_check_needs_no_grad_mode_of_the_notebook():
    with torch.no_grad():
        assert grade("skip connection", lambda x: x.relu() + x).good


def test_a_reference_that_gives_nan_for_some_inputs_agrees_with_itself():
    lab.check("root")(lambda answer: lab.same_function(answer, torch.sqrt))
    assert grade("root", lambda x: x**0.5).good
    assert not grade("root", lambda x: x.abs().sqrt()).good


def test_a_teachers_exercise():
    @lab.check("cube")
    def check_cube(answer):
        lab.same_function(answer, lambda x: x**3)
        lab.require(answer(torch.ones(1).double()).dtype == torch.float64, "Keep the dtype.")

    def cube(x):
        return x * x * x

    assert lab.exercise("cube")(cube) is cube
    lab.assert_solved("cube", cube)
    assert "Version error" in grade("cube", lambda x: (x * x).mul(x).add(0 * x.zero_())).text
    with pytest.raises(AssertionError, match="Keep the dtype"):
        lab.assert_solved("cube", lambda x: cube(x).float())


@pytest.mark.parametrize("check", [lambda answer: False, lambda answer: (yield)])
def test_a_check_that_returns_its_result_is_refused(check):
    lab.check("returns")(check)
    with pytest.raises(TypeError, match="a check returns nothing"):
        grade("returns", 1)


def test_bad_names_are_refused():
    with pytest.raises(ValueError, match=r"no exercise 'nope'. Add it with @lab.check"):
        lab.exercise("nope")
    with pytest.raises(ValueError, match="already"):
        lab.check("softplus")
    with pytest.raises(TypeError, match="name the exercise"):
        lab.check(print)


def cube_with(derivative):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return derivative(grad, *ctx.saved_tensors)

    return Cube.apply


@pytest.mark.parametrize(
    ("derivative", "hint"),
    [
        (lambda grad, x: grad * 3 * x**2, "Solved"),
        (lambda grad, x: grad * 2 * x**2, "`Cube.backward` must return"),
        (lambda grad, x: grad.abs() * 3 * x**2, "`Cube.backward` must return"),
        (lambda grad, x: 3 * x**2, "`Cube.backward` must return"),
        (lambda grad, x: grad.mul_(3 * x**2), "wrote into the incoming gradient"),
        (lambda grad, x: grad * 3 * x.view(-1).view_as(x) ** 2, "(On a transposed input.)"),
    ],
)
def test_same_function_on_a_custom_function(derivative, hint):
    lab.check("a cube")(lambda answer: lab.same_function(answer, lambda x: x**3))
    verdict = grade("a cube", cube_with(derivative))
    assert hint in verdict.text
    assert "detach" not in verdict.text


def test_a_scalar_result_gets_gradients_of_both_signs():
    lab.check("sum")(lambda answer: lab.same_function(answer, lambda x: (x**3).sum()))
    for sign, is_right in ((torch.clone, True), (torch.abs, False)):
        cube = cube_with(lambda grad, x, sign=sign: sign(grad) * 3 * x**2)
        assert grade("sum", lambda x, cube=cube: cube(x).sum()).good is is_right


def test_a_reference_that_is_no_true_derivative_needs_no_gradcheck():
    rounded = cube_with(lambda grad, x: grad)
    lab.check("straight through")(lambda answer: lab.same_function(answer, rounded))
    assert grade("straight through", rounded).good


def asserts(answer):
    assert answer(2) == 5


@pytest.mark.parametrize(
    ("check", "answer", "is_the_checks"),
    [
        (lambda answer: lab.require(answer(2) == {}["four"], ""), lambda x: x * x, True),
        (lambda answer: lab.same_function(answer, lambda x: x.cubed()), lambda x: x, True),
        (lambda answer: lab.require(answer(torch.ones(2)) == 1, ""), lambda x: x, True),
        (lambda answer: lab.require(answer(2), ""), lambda x: x.square(), False),
        (lambda answer: lab.require(answer(2), ""), lambda: 4, False),
        (lambda answer: lab.require(answer(torch.ones(2)), ""), torch.nn.Linear(3, 3), False),
        (lambda answer: lab.same_function(answer, torch.exp), cube_with(lambda *_: 1 / 0), False),
        (asserts, lambda x: x * x, False),
    ],
)
def test_an_error_is_the_answers_or_the_checks(check, answer, is_the_checks):
    lab.check("errors")(check)
    verdict = grade("errors", answer)
    assert verdict.good is (None if is_the_checks else False)
    assert ("error is in the check" in verdict.text) == is_the_checks
    assert "test_grading.py:" in verdict.text
