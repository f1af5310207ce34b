"""Values and gradients of every back end against stock PyTorch with the same mask."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from fusedlab import use_backend
from fusedlab.ops.activations import ACTIVATIONS
from fusedlab.ops.spec import make_spec
from tests.ops.oracle import (
    BACKENDS,
    DTYPES,
    MODULES,
    ONE_OF_EACH_KIND,
    VARIANTS,
    fused,
    mask_like,
    stock,
)


@pytest.fixture(autouse=True)
def _fresh_memory_is_nan():
    torch.use_deterministic_algorithms(True)  # which fills torch.empty, so a skipped element shows
    yield
    torch.use_deterministic_algorithms(False)


def test_the_oracle_covers_the_table():
    assert MODULES.keys() == ACTIVATIONS.keys()


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("name", "save"), VARIANTS)
def test_every_activation_and_dtype(backend, device, dtype, name, save):
    edges = torch.tensor([0.0, -0.0, 6.0, 2.0, -0.5, 1e-3, -1e-3, 30.0, -30.0, 200.0, -200.0])
    x = torch.cat([torch.randn(2200) * 3, edges]).to(device, dtype).requires_grad_()
    grad = torch.randn_like(x)
    with use_backend(backend):
        y = fused(x.clone(), MODULES[name], 0.25, inplace=True, save=save)
    y.backward(grad)
    want_y, want_grad = stock(x, MODULES[name], 0.25, mask_like(x, 0.25), grad)

    # Half precision is computed in float32 and rounded once; the interpreter truncates instead.
    eps = torch.finfo(dtype).eps
    rtol, atol = (eps, 1e-6) if dtype.itemsize == 2 else (16 * eps, 16 * eps)
    assert y.dtype == x.grad.dtype == dtype
    assert_close(y.double(), want_y, rtol=rtol, atol=atol)
    if make_spec(name, 0.25).rule.saves == "output":
        atol = max(atol, 2 * eps * grad.abs().max().item() / 0.75)  # the saved output was rounded
    assert_close(x.grad.double(), want_grad, rtol=rtol, atol=4 * atol if rtol > eps else atol)


@st.composite
def layouts(draw):
    """A shape, and a way to cut a view of that shape out of a larger tensor."""
    rank = draw(st.integers(0, 4))
    shape = [draw(st.sampled_from([0, 1, 1, 2, 2, 3, 3, 5, 5, 8, 8, 9])) for _ in range(rank)]
    if rank and draw(st.booleans()):
        shape[draw(st.integers(0, rank - 1))] = draw(st.sampled_from([64, 67, 130]))
    order = draw(st.permutations(range(rank)))
    cuts = [(draw(st.integers(0, 1)), draw(st.sampled_from([1, 1, 1, 2]))) for _ in shape]
    return shape, order, cuts


def carve(layout, device):
    shape, order, cuts = layout
    sizes = [start + size * step for size, (start, step) in zip(shape, cuts, strict=True)]
    base = torch.empty_permuted(sizes, order, device=device).normal_()
    return base, tuple(slice(start, None, step) for start, step in cuts)


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@settings(max_examples=60)
@given(
    layout=layouts(),
    name=st.sampled_from(ONE_OF_EACH_KIND),
    p=st.sampled_from([0.0, 0.3, 0.3, 0.9, 1.0]),
    inplace=st.booleans(),
    channelwise=st.booleans(),
    grad_kind=st.sampled_from(["contiguous", "reversed", "expanded"]),
)
def test_any_shape_and_strides(backend, device, layout, name, p, inplace, channelwise, grad_kind):
    leaf, cut = carve(layout, device)
    base = leaf.requires_grad_().clone()
    x = base[cut]
    channelwise = channelwise and x.dim() >= 2
    grad = {
        "contiguous": torch.randn(x.shape, device=device),
        "reversed": torch.randn(x.shape[::-1], device=device).permute(tuple(range(x.dim()))[::-1]),
        "expanded": torch.randn((), device=device).expand(x.shape),
    }[grad_kind]
    grad_before = grad.clone()
    keep = mask_like(x, p, channelwise=channelwise)
    want_y, want_grad = stock(x, MODULES[name], p, keep, grad)

    with use_backend(backend):
        y = fused(x, MODULES[name], p, inplace=inplace, channelwise=channelwise)
    y.backward(grad)

    want_base = leaf.detach().clone()
    if inplace:
        assert y is x
        want_base[cut] = want_y.float()
    assert_close(base, want_base)
    assert_close(y, want_y.float())
    assert_close(leaf.grad[cut], want_grad.float())
    assert torch.equal(grad, grad_before)


@pytest.mark.parametrize(("backend", "device"), [b for b in BACKENDS if b.id != "interpreter"])
@pytest.mark.parametrize("channelwise", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.transpose(0, 3),
        lambda x: x[:, 1:9],
        lambda x: x[..., ::2],
    ],
    ids=["contiguous", "channels_last", "transposed", "channels", "stepped"],
)
def test_sizes_that_span_blocks_and_threads(backend, device, channelwise, view):
    leaf = torch.randn(7, 13, 48, 43, device=device, requires_grad=True)
    x = view(leaf.clone())
    grad = torch.randn(x.shape, device=device)
    keep = mask_like(x, 0.4, channelwise=channelwise)
    want_y, want_grad = stock(x, MODULES["leaky_relu"], 0.4, keep, grad)
    with use_backend(backend):
        y = fused(x, MODULES["leaky_relu"], 0.4, inplace=True, channelwise=channelwise)
    y.backward(grad)
    assert_close(y, want_y.float())
    assert_close(view(leaf.grad), want_grad.float())


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("name", "save"), VARIANTS)
def test_a_kept_nan_stays_nan(backend, device, dtype, name, save):
    x = torch.full((70,), torch.nan, dtype=dtype, device=device)
    with use_backend(backend):
        y = fused(x, MODULES[name], 0.5, save=save)
    assert torch.equal(y.isnan(), mask_like(x, 0.5))


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize(
    "name", [n for n in MODULES if n not in ("gelu", "gelu_tanh", "silu", "hardswish")]
)
def test_infinities(backend, device, name):
    x = torch.tensor([torch.inf, -torch.inf] * 8, device=device)
    with use_backend(backend):
        y = fused(x, MODULES[name], 0.5)
    assert_close(y, torch.where(mask_like(x, 0.5), MODULES[name](x) * 2, 0.0))


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("name", "save"), VARIANTS)
def test_gradcheck_and_double_backward(device, name, save, inplace):
    x = (torch.randn(3, 5, dtype=torch.float64, device=device) * 2).requires_grad_()

    def function(x):
        return fused(x.clone(), MODULES[name], 0.3, inplace=inplace, save=save)

    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, x)


@pytest.mark.huge
def test_more_than_2_to_the_31_elements(device):
    count = 2**31 + 2**20 + 3
    leaf = torch.ones((), dtype=torch.bfloat16, device=device, requires_grad=True)
    x = leaf.expand(count).clone()
    gradients = []
    x.register_hook(gradients.append)
    y = fused(x, "relu", 0.5, inplace=True)
    y.backward(torch.ones_like(leaf).expand(count))
    head, tail = y.detach()[: 2**20], y.detach()[2**31 : 2**31 + 2**20]
    assert tail.unique().tolist() == [0.0, 2.0]
    assert (head == tail).float().mean().item() == pytest.approx(0.5, abs=0.01)
    assert torch.equal(gradients[0][-(2**21) :], y.detach()[-(2**21) :])
