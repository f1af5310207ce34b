import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fusedlab.functional import partial_activation, zonotope_relu
from fusedlab.nn import HalfReLU, PartialActivation, ZonotopeReLU
from tests.ops.oracle import DTYPES, MODULES, ONE_OF_EACH_KIND


@given(st.data(), st.sampled_from(ONE_OF_EACH_KIND), st.booleans(), st.integers(-3, 2))
def test_partial_activation_equals_cat(device, data, name, inplace, dim):
    order = data.draw(st.permutations(range(3)))
    leaf = torch.empty_permuted((3, 6, 17), order, device=device).normal_().requires_grad_()
    start = data.draw(st.integers(0, leaf.size(dim)))
    length = data.draw(st.integers(0, leaf.size(dim) - start))
    before, inside, after = leaf.tensor_split([start, start + length], dim)
    want = torch.cat([before, MODULES[name](inside), after], dim)
    x, grad = leaf.clone(), torch.randn(leaf.shape, device=device)

    y = PartialActivation(MODULES[name], length, start=start, dim=dim, inplace=inplace)(x)

    assert_close(y, want)
    assert_close(x, want if inplace else leaf)
    assert_close(torch.autograd.grad(y, leaf, grad), torch.autograd.grad(want, leaf, grad))


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("create_graph", [False, True])
def test_partial_activation_of_windows_that_overlap(device, name, create_graph):
    x, grad = torch.randn(2, 3, 9, device=device).unfold(2, 4, 1)
    want = torch.cat([MODULES[name](x.requires_grad_()[:, :2]), x[:, 2:]], dim=1)
    assert_close(partial_activation(x.detach(), MODULES[name], 2), want)
    y = partial_activation(x, MODULES[name], 2)
    got = torch.autograd.grad(y, x, grad, create_graph=create_graph)
    assert_close(got, torch.autograd.grad(want, x, grad))


@given(order=st.permutations(range(4)), expanded=st.booleans(), length=st.integers(0, 3))
def test_the_layout_is_the_same_with_and_without_gradients(order, expanded, length):
    """Or a dropout that follows would draw another mask when a checkpoint runs it again."""
    x = torch.empty_permuted((2, 3, 4, 5), order).normal_().requires_grad_()
    x = x[:1].expand_as(x) if expanded else x
    with_gradients, without = (partial_activation(h, "relu", length) for h in (x, x.detach()))
    assert_close(without, with_gradients, check_stride=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_half_relu_saves_one_bit_for_each_activated_element(device, dtype):
    leaf = torch.randn(4, 9, 5, 8, dtype=dtype, device=device, requires_grad=True)
    y = HalfReLU(inplace=True)(leaf.clone())
    assert torch.equal(y, torch.cat([leaf[:, :4].relu(), leaf[:, 4:]], dim=1))
    assert y.grad_fn.saved_tensors[0].nbytes == 4 * 4 * 5


def test_half_relu_twice_differentiated():
    x = torch.randn(2, 4, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: HalfReLU(inplace=True)(x * x - 1), x)


@pytest.mark.parametrize(("start", "length"), [(0, 5), (3, 2), (0, -1), (-5, 1)])
def test_a_window_that_does_not_fit(start, length):
    with pytest.raises(ValueError, match="do not fit"):
        partial_activation(torch.ones(2, 4), "relu", length, start=start)


def row_loop(zonotope, slopes):
    rows = []
    for i, (row, slope) in enumerate(zip(zonotope, slopes, strict=True)):
        lower, upper = row[0] - row[1:].abs().sum(), row[0] + row[1:].abs().sum()
        new = torch.cat([row, row.new_zeros(len(zonotope))])
        if upper <= 0:
            new = new * 0
        elif lower < 0:
            lift = torch.zeros_like(new)
            lift[[0, len(row) + i]] = 1
            new = new * slope + lift * torch.maximum(-slope * lower, (1 - slope) * upper) / 2
        rows.append(new)
    return torch.stack(rows)


def a_zonotope(device="cpu"):
    return torch.randn(30, 4, device=device) * torch.tensor([4.0, 1, 1, 1], device=device)


def test_zonotope_equals_a_row_loop(device):
    inputs = a_zonotope(device).requires_grad_(), torch.rand(30, device=device, requires_grad=True)
    got, want = zonotope_relu(*inputs), row_loop(*inputs)
    grad = torch.randn_like(want)
    assert_close(got, want)
    assert_close(torch.autograd.grad(got, inputs, grad), torch.autograd.grad(want, inputs, grad))


@pytest.mark.parametrize(("low", "high"), [(0, 1), (-1, 2)])
def test_zonotope_is_sound_for_any_slope(low, high):
    zonotope = a_zonotope().double()
    result = zonotope_relu(zonotope, torch.empty(30).uniform_(low, high))
    noise = (torch.rand(3, 5000, dtype=torch.float64) * 3 - 1.5).clamp(-1, 1)
    truth = (zonotope[:, :1] + zonotope[:, 1:] @ noise).relu()
    linear_part = result[:, :1] + result[:, 1:4] @ noise
    assert ((truth - linear_part).abs() <= result[:, 4:].abs().sum(1, keepdim=True) + 1e-12).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_zonotope_slopes_learn(dtype):
    layer = ZonotopeReLU(30)
    result = layer(a_zonotope().to(dtype))
    result.abs().sum().backward()
    assert result.dtype == dtype
    assert layer.slopes.grad.abs().sum() > 0


def test_zonotope_shapes_are_checked():
    with pytest.raises(ValueError, match="one slope for each of 30 rows"):
        zonotope_relu(a_zonotope(), torch.ones(3))
