"""The writes that people make between forward and backward, one by one, and the report."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.dlpack import to_dlpack

import fusedlab
from fusedlab.recompute.settings import Settings
from tests.recompute.oracle import assert_exact, assert_same

LAYER_BYTES = 64 * 16 * 4


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 16))


def gradients_after(write, model, block):
    model = copy.deepcopy(model)
    with block() as report:
        loss = model(torch.linspace(-1, 1, 64 * 16).view(64, 16)).sum()
    with torch.no_grad():
        write(model)
    return torch.autograd.grad(loss, list(model.parameters())), report


def fused_step(model):
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(model.parameters(), lr=0.1, fused=True).step()


ALLOWED = {
    "a bias that stock does not save": lambda model: model[0].bias.add_(1),
    "through .data": lambda model: model[1].weight.data.mul_(2),
    "through NumPy": lambda model: model[1].bias.detach().numpy().fill(3),
    "a new .data": lambda model: setattr(model[1].weight, "data", torch.randn(16)),
    "a fused optimizer": fused_step,
}


@pytest.mark.parametrize("name", ALLOWED)
def test_a_write_that_stock_allows_gives_stocks_gradients(name, model):
    torch.manual_seed(0)
    expected, _ = gradients_after(ALLOWED[name], model, nullcontext)
    torch.manual_seed(0)
    got, report = gradients_after(ALLOWED[name], model, fusedlab.lean)
    assert_same(got, expected)
    assert list(report.freed) == ["gelu", "layer_norm"]


def test_a_batch_norms_bias_may_be_written_as_in_stock(model):
    model[1] = nn.BatchNorm1d(16)
    results = [
        gradients_after(lambda model: model[1].bias.add_(1), model, block)
        for block in (nullcontext, fusedlab.lean)
    ]
    assert_same(results[1][0], results[0][0])
    assert "batch_norm" in results[1][1].freed


def batch_norm(x, mean, var):
    return torch.batch_norm(x, None, None, mean, var, True, 0.5, 1e-5, False)


def sgd(x, mean, var):
    options = dict.fromkeys(["dampening", "nesterov", "maximize", "is_first_step"], False)
    torch._fused_sgd_([mean], [var], [], weight_decay=0, momentum=0, lr=0.5, **options)


UNCOUNTED = {
    "F.batch_norm": lambda x, mean, var: F.batch_norm(x, mean, var, training=True),
    "torch.batch_norm": batch_norm,
    "an optimizer's kernel": sgd,
}


@pytest.mark.parametrize("name", UNCOUNTED)
def test_a_kernel_that_counts_no_write_changes_no_gradient(name):
    def gradient(block):
        weight, x = torch.ones(16, requires_grad=True), torch.arange(64.0).view(4, 16)
        with block():
            mean = torch.linspace(0, 1, 16)
            loss = (weight * mean).sum() + (weight * mean.exp()).sum()
            UNCOUNTED[name](x, mean, torch.ones(16))
            del mean
        return torch.autograd.grad(loss, weight)

    assert_same(gradient(fusedlab.lean), gradient(nullcontext))


def test_adding_one_to_one_element_is_not_mistaken_for_a_counter():
    def gradient(block):
        weight = torch.linspace(-1, 1, 64).requires_grad_()
        with block():
            source = weight.exp()
            doubled = source * 2
            doubled.detach()[3].add_(1)
            loss = doubled.sin().sum()
            del source, doubled
        return torch.autograd.grad(loss, weight)

    assert_same(gradient(fusedlab.lean), gradient(nullcontext))


def test_a_version_error_has_pytorchs_words(model):
    def message(block):
        with pytest.raises(RuntimeError) as caught:
            gradients_after(lambda model: model[1].weight.mul_(2), model, block)
        return str(caught.value).partition("Hint")[0]

    assert message(fusedlab.lean) == message(nullcontext)


def test_what_the_program_keeps_is_not_built_on(model):
    with fusedlab.lean() as report:
        hidden = model[0](torch.ones(64, 16))
        loss = model[3](F.gelu(hidden)).sum()
    expected = F.gelu(hidden).sum(0).expand(16, 16)
    hidden.detach().zero_()  # this backward never reaches the GELU, so stock allows it
    torch.testing.assert_close(torch.autograd.grad(loss, model[3].weight)[0], expected)
    assert report.freed_bytes == 0
    assert "your code still has it" in repr(report)


def test_an_older_weight_in_autocasts_cache_is_not_mistaken_for_the_present_one(model):
    model[2] = nn.PReLU()

    def gradient(block):
        replica, x = copy.deepcopy(model), torch.linspace(-1, 1, 64 * 16).view(64, 16)
        with torch.autocast("cpu"), block():
            replica(x)
            replica[2].weight.data.add_(1)
            loss = replica(x).sum()
        return torch.autograd.grad(loss, replica[3].weight)

    assert_same(gradient(fusedlab.lean), gradient(nullcontext))


def test_the_report_says_what_was_freed_and_what_is_held(model):
    x = torch.ones(64, 16)
    with fusedlab.lean() as report:
        assert "filled when the block ends" in repr(report)
        model(x[:8]).sum().backward()
        loss = model(x).sum()
    weight_and_bias, statistics = 2 * 16 * 4, 2 * 64 * 4
    assert report.freed == {"gelu": LAYER_BYTES, "layer_norm": LAYER_BYTES - weight_and_bias}
    assert report.held == {
        "linear": LAYER_BYTES,
        "an input": LAYER_BYTES,
        "layer_norm (inside)": statistics,
        "lean": weight_and_bias,
    }
    summary = "lean freed 7.9 KiB of the 16.5 KiB saved for backward (48%), and 8.6 KiB is still"
    assert summary in repr(report)
    assert summary in report._repr_html_()
    loss.backward()
    assert report.freed_bytes == 2 * LAYER_BYTES - weight_and_bias


def quantise_through_dlpack(hidden):
    array = torch.from_dlpack(to_dlpack(hidden.detach())).numpy()
    array.round(0, out=array)


def binarise(hidden):
    hidden.data = hidden.data.sign()


@pytest.mark.parametrize("when", ["before the save", "after the save", "after the block"])
@pytest.mark.parametrize("write", [quantise_through_dlpack, binarise])
def test_a_write_that_no_counter_sees_gives_stocks_gradients(write, when, model):
    def gradients(block):
        with block():
            hidden = model[:3](torch.linspace(-1, 1, 64 * 16).view(64, 16))
            if when == "before the save":
                write(hidden)
            loss = model[3](hidden).square().sum()
            if when == "after the save":
                write(hidden)
            if when != "after the block":
                hidden = None
        if hidden is not None:
            write(hidden)
        del hidden
        return torch.autograd.grad(loss, list(model.parameters()))

    assert_same(gradients(fusedlab.lean), gradients(nullcontext))


def test_no_tensor_stays_copy_on_write_after_the_block(model):
    with fusedlab.lean():
        output = model(torch.ones(64, 16))
    assert not torch._C._is_cow_tensor(output)


def test_a_custom_function_gets_no_copy_on_write_tensor(model):
    """It may hand the tensor to C++ code, which could not take the mark off in a parallel loop."""

    class IsMarked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.tensor(torch._C._is_cow_tensor(x))

    with fusedlab.lean():
        output = model(torch.ones(64, 16))
        assert torch._C._is_cow_tensor(output)
        assert not IsMarked.apply(output)


def test_a_tensor_that_moves_to_shared_memory_stays_shared(model):
    def forward(model):
        hidden = model[:3](torch.linspace(-1, 1, 64 * 16).view(64, 16)).share_memory_()
        output = model[3](hidden)
        assert hidden.is_shared()
        return output

    assert "gelu" not in assert_exact(model, forward).freed


@pytest.mark.parametrize("device_type", ["cpu", "cuda", "mps", "xpu"])
def test_autocast_is_recorded_on_every_kind_of_device(device_type):
    assert Settings.now(device_type).autocast is None
    torch.set_autocast_enabled(device_type, True)
    try:
        assert Settings.now(device_type).autocast == torch.get_autocast_dtype(device_type)
    finally:
        torch.set_autocast_enabled(device_type, False)
