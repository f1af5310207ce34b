"""With our hooks on, autograd does what it does with none."""

import gc
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

from fusedlab.observe import internals, saved_hooks
from fusedlab.observe.calls import Interceptor, Observer


def checked(*inputs):
    return saved_tensors_hooks(*saved_hooks.checked(inputs))


def no_hooks(*inputs):
    return nullcontext()


@pytest.mark.parametrize("overwritten", ["input", "output"])
def test_an_overwritten_tensor_raises_pytorchs_error(overwritten):
    def message(hooks):
        x = torch.ones(3, requires_grad=True).exp()
        with hooks(x):
            y = x.sin() if overwritten == "input" else x.tanh()
        (x if overwritten == "input" else y).detach().add_(1)
        with pytest.raises(RuntimeError) as caught:
            torch.autograd.grad(y.sum(), x)
        return str(caught.value).partition("Hint")[0].replace("Backward0", "")

    assert message(checked) == message(no_hooks)


@pytest.mark.parametrize("replaced", ["input", "output"])
def test_new_data_reaches_backward_only_where_it_does_without_hooks(replaced):
    def gradient(hooks):
        x = torch.ones(3, requires_grad=True) * 2
        with hooks(x):
            y = x.sin() if replaced == "input" else x.exp()
        (x if replaced == "input" else y).data = torch.zeros(3)
        return torch.autograd.grad(y.sum(), x)[0].tolist()

    assert gradient(checked) == gradient(no_hooks)


@pytest.mark.parametrize("op", [torch.exp, torch.exp_])
def test_a_saved_output_does_not_keep_itself_alive(op):
    x = torch.ones(3, requires_grad=True) * 2
    with checked(x):
        y = op(x)
    storage = weakref.ref(y.untyped_storage())
    gc.disable()
    try:
        del x, y
        assert storage() is None
    finally:
        gc.enable()


class Log(Observer):
    def __init__(self):
        self.events = []

    def packed(self, tensor):
        return "token"

    def hook_returned(self, token, content):
        self.events.append((token, content.dtype))

    def unpacked(self, token, tensor):
        self.events.append((token, tensor.dtype))


def test_an_observer_sees_what_the_users_hooks_make_and_is_pushed_once():
    interceptor, x = Interceptor(log := Log()), torch.full((3,), 1 / 3, requires_grad=True)
    with saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        assert saved_hooks.push_observed(interceptor, saved_hooks.checked([x]))
        assert not saved_hooks.push_observed(interceptor, saved_hooks.checked([x]))
        y = x.sin()
        saved_hooks.pop()
    y.sum().backward()
    assert log.events == [("token", torch.float16), ("token", torch.float32)]
    assert torch.equal(x.grad, x.half().float().cos())
    assert not internals.has_saved_tensor_hooks()


def test_no_hooks_are_pushed_where_pytorch_forbids_them():
    def loss(x):
        assert not saved_hooks.push(saved_hooks.checked([x]))
        return x.sin()

    assert torch.func.grad(loss)(torch.tensor(0.0)) == 1
