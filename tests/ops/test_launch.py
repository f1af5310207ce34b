"""Whatever tensor is on its way to a kernel, the result is right or there is a clear error."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close

from fusedlab import use_backend
from fusedlab.functional import act_dropout, relu_dropout
from tests.ops.oracle import BACKENDS, KERNELS, MODULES, ONE_OF_EACH_KIND, fused, mask_like, stock


class Subclass(torch.Tensor):
    pass


def with_storage_of(x, size):
    x = x.clone()
    x.untyped_storage().resize_(size)
    return x


SAME_VALUES = {
    "a copy": torch.clone,
    "strided": lambda t: torch.stack([t, t], dim=-1)[..., 0],
    "at an odd address": lambda t: F.pad(t.flatten(), (1, 0))[1:].view(t.shape),
    "lazily negated": lambda t: torch._neg_view(-t),
    "a subclass": lambda t: t.as_subclass(Subclass),
    "in float64": lambda t: t.double() if t.is_floating_point() else t,
}
ROUNDED = {
    "floats in bfloat16": lambda t: t.bfloat16() if t.is_floating_point() else t,
    "all through bfloat16": lambda t: t.bfloat16().to(t.dtype),
}
BROKEN = {
    "shorter": lambda t: t[:-1],
    "longer": lambda t: torch.cat([t, t]),
    "one element, which would broadcast": lambda t: t.flatten()[:1],
    "another rank": lambda t: t[None],
    "integers": lambda t: t.int(),
    "another device": lambda t: t.to("meta"),
}


def hooked_gradient(hook, name, transposed, inplace, create_graph, device):
    """The fused op's gradient when `hook` changes all that is saved, and stock PyTorch's."""
    leaf = torch.randn(9, 31, device=device)
    leaf = (leaf.t() if transposed else leaf).requires_grad_()
    grad = torch.randn_like(leaf)
    with saved_tensors_hooks(lambda t: hook(t.detach()), lambda t: t):
        y = fused(leaf.clone(), MODULES[name], 0.3, seed=2**40 + 1, inplace=inplace)
    (got,) = torch.autograd.grad(y, leaf, grad, create_graph=create_graph)
    keep = mask_like(leaf, 0.3, seed=2**40 + 1)
    return got.detach(), stock(leaf, MODULES[name], 0.3, keep, grad)[1].float()


calls = st.tuples(st.sampled_from(ONE_OF_EACH_KIND), st.booleans(), st.booleans(), st.booleans())


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("hook", SAME_VALUES | ROUNDED)
@settings(max_examples=12)
@given(call=calls)
def test_a_hook_that_keeps_the_values_keeps_the_gradient(backend, device, hook, call):
    with use_backend(backend):
        got, want = hooked_gradient((SAME_VALUES | ROUNDED)[hook], *call, device)
    rounding = 2**-5 if hook in ROUNDED else 1e-5
    assert_close(got, want, rtol=rounding, atol=rounding)


@pytest.mark.parametrize("hook", BROKEN)
@settings(max_examples=32)
@given(call=calls)
def test_a_hook_that_breaks_what_was_saved_is_named(hook, call):
    with pytest.raises(RuntimeError, match="saved-tensor hook"):
        hooked_gradient(BROKEN[hook], *call, "cpu")


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize(
    "hook",
    [lambda t: with_storage_of(t, 0), lambda t: with_storage_of(t, 8), torch.Tensor.to_sparse],
)
def test_a_hook_that_takes_the_memory_away(device, name, hook):
    with pytest.raises(RuntimeError, match="less memory than its shape needs"):
        hooked_gradient(hook, name, False, False, False, device)


def test_a_saved_input_whose_data_was_replaced(device):
    x = torch.randn(4096, device=device, requires_grad=True) * 1
    y = act_dropout(x, "silu")
    x.data = x.new_empty(0)
    with pytest.raises(RuntimeError, match=r"assignment to \.data"):
        y.sum().backward()


@pytest.mark.parametrize("size", [0, 4092])
@pytest.mark.parametrize("step", [1, 3])
def test_an_input_or_a_gradient_whose_storage_was_resized(device, size, step):
    x = torch.ones(1024, device=device)[::step]
    y = relu_dropout(x.clone().requires_grad_())
    x.untyped_storage().resize_(size)
    message = "less memory than its shape needs|out of bounds for storage"
    with pytest.raises(RuntimeError, match=message):
        relu_dropout(x, inplace=True)
    with pytest.raises(RuntimeError, match=message):
        y.backward(x)


@pytest.mark.parametrize(("backend", "device"), KERNELS)
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize(
    "lazy",
    [
        lambda t: torch._efficientzerotensor(t.shape, device=t.device),
        lambda t: torch._efficientzerotensor(len(t) + 1, device=t.device)[1:],
        torch._neg_view,
    ],
    ids=["ZeroTensor", "part of a ZeroTensor", "negated"],
)
def test_values_that_are_not_in_memory(backend, device, name, lazy):
    x, grad = torch.randn(2, 200, device=device)
    keep = mask_like(x, 0.5)
    with use_backend(backend):
        y = fused(lazy(x), MODULES[name], 0.5)
        (got,) = torch.autograd.grad(fused(x.requires_grad_(), MODULES[name], 0.5), x, lazy(grad))
    assert_close(y, stock(lazy(x.detach()).clone(), MODULES[name], 0.5, keep, grad)[0].float())
    assert_close(got, stock(x, MODULES[name], 0.5, keep, lazy(grad).clone())[1].float())


def test_an_l1_loss_with_a_gradient_penalty(device):
    """Its double backward sends a ZeroTensor."""
    x = torch.randn(128, device=device, requires_grad=True)
    keep = mask_like(x, 0.5)

    def penalty_gradient(layer):
        loss = F.l1_loss(layer(x * x), torch.ones_like(x))
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    got = penalty_gradient(lambda h: fused(h, "relu", 0.5))
    assert_close(got, penalty_gradient(lambda h: h.relu() * keep * 2))


def test_a_sparse_gradient():
    table = torch.ones(5, 8, requires_grad=True)
    y = relu_dropout(table)
    F.embedding(torch.tensor([1, 3]), y, sparse=True).sum().backward()
    assert_close(table.grad, y.detach() * torch.tensor([[0], [1], [0], [1], [0]]))


def test_a_gradient_does_not_inherit_the_odd_stride_of_a_dimension_of_size_one():
    x, incoming = torch.ones(4, 8, 1, 1, requires_grad=True), torch.ones(4, 1, 1, 8)
    (grad,) = torch.autograd.grad(relu_dropout(x), x, incoming.permute(0, 3, 1, 2))
    assert grad.stride() == x.stride()


def test_autograd_can_still_add_to_a_gradient_in_place():
    x, addresses = torch.randn(1000, requires_grad=True) * 1, []
    x.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    y = x + relu_dropout(x)
    y.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    (y * 2).sum().backward()
    assert addresses[0] == addresses[1]


@pytest.mark.parametrize(
    "wrong",
    [
        {"target": torch.ones(63)},
        {"target": torch.ones(64, dtype=torch.float16)},
        {"target": with_storage_of(torch.ones(64), 8)},
        {"bits": torch.ones(7, dtype=torch.uint8)},
        {"seed": torch.tensor(1, dtype=torch.int8)},
    ],
    ids=["short target", "narrow target", "freed target", "short bits", "narrow seed"],
)
def test_the_registered_operator_checks_every_tensor(wrong):
    operands = {
        "source": torch.ones(64),
        "target": torch.ones(64),
        "bits": torch.ones(8, dtype=torch.uint8),
        "seed": torch.tensor(1),
    }
    source, target, bits, seed = (operands | wrong).values()
    with pytest.raises(RuntimeError, match="the fused op"):
        torch.ops.fusedlab.forward(
            source, target, [bits], seed, None, "relu", "relu", 0.0, 0.0, 0.5
        )
