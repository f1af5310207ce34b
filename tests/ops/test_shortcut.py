"""The usual call takes the short cut, and nobody could tell from the result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fusedlab import use_backend
from fusedlab.functional import act_dropout, relu_dropout
from fusedlab.ops import dispatch, shortcut
from tests.ops.oracle import DTYPES, MODULES, VARIANTS


@pytest.fixture
def long_ways(monkeypatch):
    """The direction and the back end of each call that went the long way."""
    calls, run = [], dispatch.run
    monkeypatch.setattr(dispatch, "run", lambda *call: (calls.append(call[:2]), run(*call)))
    return calls


@pytest.mark.parametrize(
    ("name", "inplace"), [("relu", True), ("leaky_relu", True), ("tanh", True), ("silu", False)]
)
def test_the_usual_call_takes_it_both_ways(long_ways, name, inplace):
    x = torch.randn(4, 50, requires_grad=True) * 1
    act_dropout(x, name, inplace=inplace).backward(torch.ones(4, 50))
    assert long_ways == []


def test_an_unusual_gradient_leaves_it_in_backward_alone(long_ways):
    x = torch.ones(200, requires_grad=True)
    y = relu_dropout(x)
    y.sum().backward()  # expanded
    assert long_ways == [("backward", "numba")]
    assert torch.equal(x.grad, y)


def test_a_forced_back_end_is_obeyed_after_a_call_that_took_it(long_ways):
    x = torch.ones(200, requires_grad=True)
    relu_dropout(x)
    with use_backend("reference"):
        relu_dropout(x).backward(torch.ones(200))
    assert long_ways == [("forward", "reference"), ("backward", "reference")]


def test_a_gradient_does_not_inherit_the_odd_stride_of_a_dimension_of_size_one():
    x, incoming = torch.ones(4, 8, 1, 1, requires_grad=True), torch.ones(4, 1, 1, 8)
    (grad,) = torch.autograd.grad(relu_dropout(x), x, incoming.permute(0, 3, 1, 2))
    assert grad.stride() == x.stride()


def all_that_shows(variant, dtype, shape, p, inplace):
    torch.manual_seed(1)
    leaf = torch.randn(shape, dtype=dtype, requires_grad=True)
    x, saved = leaf * 1, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = act_dropout(x, MODULES[variant[0]], p, inplace=inplace, save=variant[1])
    y.backward(torch.randn_like(y))
    tensors = [t.tolist() for t in (x, y, leaf.grad, *saved, torch.rand(1))]
    return tensors, y is x, y.stride(), x._version, y._version, y.grad_fn.name()


@settings(max_examples=40)
@given(
    variant=st.sampled_from(VARIANTS),
    dtype=st.sampled_from(DTYPES[::2]),
    shape=st.lists(st.integers(0, 9), max_size=3),
    p=st.sampled_from([0.0, 0.3, 1.0]),
    inplace=st.booleans(),
)
def test_the_long_way_gives_the_same(variant, dtype, shape, p, inplace):
    short = all_that_shows(variant, dtype, shape, p, inplace)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shortcut, "plan_for", lambda *_: None)
        assert all_that_shows(variant, dtype, shape, p, inplace) == short
