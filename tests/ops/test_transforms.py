"""torch.func, forward mode and double backward, against stock PyTorch with the same mask."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

from tests.ops.oracle import MODULES, VARIANTS, fused, mask_like


def vmap_then_backward(layer, x, v):
    batch = torch.stack([x, v]).requires_grad_()
    y = torch.vmap(layer)(batch)
    return y, torch.autograd.grad(y.square().sum(), batch)


def vmap_of_grad(layer, x, v):
    return torch.vmap(func.grad(lambda x: layer(x).square().sum()))(torch.stack([x, v]))


def grad_of_vmap(layer, x, v):
    return func.grad(lambda batch: torch.vmap(layer)(batch).square().sum())(torch.stack([x, v]))


def vmap_over_backward(layer, x, v):
    y = layer(x.requires_grad_())
    pull = torch.vmap(lambda grad: torch.autograd.grad(y, x, grad))
    return pull(torch.stack([v, 2 * v]))


def jvp(layer, x, v):
    return func.jvp(layer, (x,), (v,))


def hessian(layer, x, v):
    return func.hessian(lambda x: (layer(x) * v).square().sum())(x)


def functionalize(layer, x, v):
    return func.functionalize(layer)(x)


def reverse_over_forward(layer, x, v):
    with forward_ad.dual_level():
        y, tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x.requires_grad_(), v)))
    return tangent, torch.autograd.grad((y * tangent).sum(), x)


def a_dual_gradient(layer, x, v):
    y = layer(x.requires_grad_())
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(y, x, forward_ad.make_dual(v, v.cos()))
        return tuple(forward_ad.unpack_dual(gradient))


def double_backward(layer, x, v):
    (slope,) = torch.autograd.grad(layer(x.requires_grad_()).square(), x, v, create_graph=True)
    return slope, torch.autograd.grad(slope.abs().sum(), x)


PYTORCH_LACKS = {(functionalize, "selu"), (a_dual_gradient, "silu")}


@pytest.mark.parametrize(
    "transform",
    [
        vmap_then_backward,
        vmap_of_grad,
        grad_of_vmap,
        vmap_over_backward,
        jvp,
        hessian,
        functionalize,
        reverse_over_forward,
        a_dual_gradient,
        double_backward,
    ],
)
@settings(max_examples=30)
@given(
    variant=st.sampled_from(VARIANTS),
    p=st.sampled_from([0.0, 0.3]),
    inplace=st.booleans(),
    channelwise=st.booleans(),
    transposed=st.booleans(),
)
def test_a_transform_gives_what_it_gives_for_stock(
    transform, variant, p, inplace, channelwise, transposed
):
    name, save = variant
    assume((transform, name) not in PYTORCH_LACKS)
    x, v = torch.randn(2, 3, 4, 2, dtype=torch.float64) * 3

    def hidden(x):
        return x.clone().transpose(0, 2) if transposed else x.clone()

    keep = mask_like(hidden(x), p, channelwise=channelwise)

    def ours(x):
        y = fused(hidden(x), MODULES[name], p, inplace=inplace, channelwise=channelwise, save=save)
        return y.transpose(0, 2) if transposed else y

    def theirs(x):
        y = MODULES[name](hidden(x)) * keep / (1 - p)
        return y.transpose(0, 2) if transposed else y

    assert_close(transform(ours, x.clone(), v), transform(theirs, x.clone(), v))


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_a_relus_output_may_be_overwritten_under_a_transform_too(p):
    x = torch.randn(50)
    got = func.grad(lambda x: fused(x, "relu", p).mul_(3).sum())(x)
    assert_close(got, (x > 0) * mask_like(x, p) * 3 / (1 - p))
