"""What is written, what is saved, and what is refused."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fusedlab import backend_for, use_backend
from fusedlab.functional import act_dropout, relu_dropout
from fusedlab.nn import ActDropout, ReLUDropout
from tests.ops.oracle import MODULES, VARIANTS


def activations(*shape, device="cpu"):
    leaf = torch.randn(shape, device=device, requires_grad=True)
    return leaf, leaf.clone()


@pytest.mark.parametrize(("name", "save"), VARIANTS)
def test_what_is_saved(device, name, save):
    _, x = activations(8000, device=device)
    y = act_dropout(x, name, 0.5, inplace=True, save=save)
    saved = [t for t in (*y.grad_fn.saved_tensors, *vars(y.grad_fn).values()) if torch.is_tensor(t)]
    extra = sum(t.nbytes for t in saved if t.data_ptr() != y.data_ptr())
    bits, seed, copy = 1000, 8, 32000
    if save == "output":
        assert extra == 0
    elif name in ("identity", "relu", "relu6", "hardtanh"):
        assert extra == bits
    elif name == "leaky_relu":
        assert extra == bits + seed
    elif name in ("elu", "selu", "sigmoid", "tanh"):
        assert extra == seed
    else:
        assert extra == copy + seed


def test_forward_allocates_the_bits_and_the_seed_alone():
    _, x = activations(80_000)
    with torch.profiler.profile(profile_memory=True) as profile:
        relu_dropout(x, inplace=True)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == 10_000 + 8


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("training", [True, False])
def test_a_write_moves_the_version_counter(device, grad_mode, training):
    x = torch.randn(9, device=device, requires_grad=True).exp()
    loss = x.sum()
    with grad_mode():
        assert relu_dropout(x, training=training, inplace=True) is x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_output_may_be_overwritten(device):
    leaf, x = activations(100, device=device)
    y = relu_dropout(x, inplace=True)
    want = (y != 0) * 2.0
    y += 1
    y.sum().backward()
    assert_close(leaf.grad, want)


def test_a_saved_output_may_not_be_overwritten():
    y = act_dropout(activations(9)[1], "relu", save="output")
    y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_residual_branch_keeps_its_gradient(device):
    leaf, x = activations(100, device=device)
    y = relu_dropout(x, inplace=True)
    ((y + leaf) * 3).sum().backward()
    assert_close(leaf.grad, 3 + 6.0 * (y != 0))


@pytest.mark.parametrize("name", ["relu", "tanh", "gelu"])
def test_the_view_that_linear_returns(device, name):
    linear = nn.Linear(4, 6, device=device)
    x = torch.randn(2, 3, 4, device=device)
    gradients = []
    for inplace in (False, True):
        torch.manual_seed(1)
        y = act_dropout(linear(x), name, inplace=inplace)
        gradients.append(torch.autograd.grad(y.square().sum(), linear.weight))
    assert_close(*gradients)
    assert "CopySlices" not in y.grad_fn.next_functions[0][0].name()


def test_a_view_that_is_more_than_a_reshape_of_its_base():
    leaf, base = activations(8)
    y = relu_dropout(torch._neg_view(base), 1e-9, inplace=True)
    assert_close(y, (-leaf).relu())
    assert_close(torch.autograd.grad(y.sum(), leaf)[0], -1.0 * (leaf < 0))

    leaf, base = activations(8)
    view = base.view(2, 4)
    view.data = -torch.ones(2, 4)  # its base no longer shares its memory
    assert not relu_dropout(view, inplace=True).any()
    assert torch.equal(base, leaf)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", MODULES)
def test_evaluation_is_the_stock_activation(device, name, inplace):
    leaf, x = activations(100, device=device)
    y, want = ActDropout(MODULES[name], inplace=inplace).eval()(x), MODULES[name](leaf)
    assert_close(y, want)
    assert_close(torch.autograd.grad(y.sum(), leaf), torch.autograd.grad(want.sum(), leaf))
    with torch.no_grad():
        assert torch.equal(ActDropout(MODULES[name], inplace=inplace).eval()(leaf.clone()), want)


def view_made_under_no_grad(x):
    with torch.no_grad():
        return x[1:]


def inference_tensor(x):
    with torch.inference_mode():
        return x * 1


def view_from_a_backward_hook(x):
    module = nn.Identity()
    module.register_full_backward_hook(lambda *_: None)
    return module(x)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x.detach().requires_grad_(), "a leaf Variable"),
        (lambda x: x.detach().requires_grad_()[1:], "a view of a leaf"),
        (lambda x: x.detach().view(-1).requires_grad_().view(6, 4), "a view of a leaf"),
        (lambda x: x[:1].expand(5, 6), "overlap"),
        (lambda x: x.flatten().unfold(0, 4, 2), "overlap"),
        (lambda x: x.chunk(2)[0], "chunk"),
        (view_made_under_no_grad, "no_grad"),
        (inference_tensor, "inference"),
        (view_from_a_backward_hook, "backward hook"),
    ],
)
def test_a_refused_write_changes_nothing(make, message):
    x = make(activations(4, 6)[1])
    before, state = x.detach().clone(), torch.get_rng_state()
    with pytest.raises(RuntimeError, match=message):
        relu_dropout(x, inplace=True)
    assert torch.equal(x.detach(), before)
    assert torch.equal(state, torch.get_rng_state())
    assert relu_dropout(x).shape == x.shape


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"input": torch.ones(3, dtype=torch.int64)}, TypeError, "floating point"),
        ({"input": torch.ones(3, dtype=torch.complex64)}, TypeError, "floating point"),
        ({"input": torch.ones(3).to_sparse()}, TypeError, "dense"),
        ({"input": [1.0]}, TypeError, "must be a tensor"),
        ({"p": 1.5}, ValueError, "between 0 and 1"),
        ({"p": -0.1, "training": False}, ValueError, "between 0 and 1"),
        ({"p": float("nan")}, ValueError, "between 0 and 1"),
        ({"p": "0.5"}, TypeError, "must be a number"),
        ({"activation": "swish"}, ValueError, "choose from"),
        ({"activation": nn.PReLU()}, ValueError, "choose from"),
        ({"activation": torch.relu}, TypeError, "must be a name"),
        ({"activation": nn.ELU(-1.0)}, ValueError, "negative"),
        ({"activation": "gelu", "save": "output"}, ValueError, "not available"),
        ({"save": "input"}, ValueError, "save must be"),
        ({"channelwise": True}, ValueError, "N, C"),
    ],
)
def test_bad_arguments(arguments, error, message):
    x = -torch.ones(3)
    with pytest.raises(error, match=message):
        act_dropout(**{"input": x, "activation": "relu", "inplace": True} | arguments)
    assert x.tolist() == [-1, -1, -1]


def test_a_module_refuses_when_it_is_built():
    with pytest.raises(ValueError, match="between 0 and 1"):
        ReLUDropout(2)


def test_the_back_end_can_be_asked_and_forced(device):
    x = torch.ones(3, device=device)
    native = {"cpu": "numba", "cuda": "triton"}.get(device, "reference")
    assert backend_for(x) == native
    assert backend_for(x.to("meta")) == "reference"
    with use_backend("reference"):
        assert backend_for(x) == "reference"
    assert backend_for(x) == native
    with use_backend("numba"), pytest.raises(RuntimeError, match="needs a CPU tensor"):
        backend_for(x.to("meta"))
    with pytest.raises(ValueError, match="unknown back end"), use_backend("fast"):
        pass
