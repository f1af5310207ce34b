"""What the tools do differently on an accelerator. Tests that take `device` run here too."""

import copy
import threading
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fusedlab
from fusedlab.bench import models
from tests.faults.test_cases import LABELS
from tests.faults.test_cases_on_cuda import CPU_ONLY, check_label
from tests.recompute.oracle import assert_exact, assert_same
from tests.stand_in import device as stand_in

pytestmark = pytest.mark.stand_in
DEVICE = stand_in.NAME


def mlp(depth=6):
    def block():
        return nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU(), nn.Dropout(0.1)

    return nn.Sequential(*(layer for _ in range(depth) for layer in block())).to(DEVICE)


def step(net, x, block=nullcontext):
    with block():
        loss = net(x).sum()
    loss.backward()
    net.zero_grad()


def test_pytorch_treats_it_as_an_accelerator():
    x, threads = torch.ones(8, device=DEVICE, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    state = torch.get_rng_state()
    y = F.dropout(x)
    assert y.grad_fn.name() == "NativeDropoutBackward0"
    y.sum().backward()
    assert threads != [threading.get_ident()]
    assert torch.accelerator.current_accelerator().type == DEVICE
    assert_same(torch.get_rng_state(), state)


@pytest.mark.parametrize("block", [nullcontext, fusedlab.lean])
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (mlp, (500, 128)),
        (lambda: models.resnet((8, 16), 1), (8, 3, 16, 16)),
        (lambda: models.transformer()[:1], (4, 32, 256)),
    ],
    ids=["mlp", "resnet", "transformer"],
)
def test_the_peak_is_the_allocators_own(build, shape, block):
    net, x = build().to(DEVICE), torch.randn(shape, device=DEVICE)
    stand_in.library.reset_peak()
    start = stand_in.library.allocated_bytes()
    report = fusedlab.measure(step, net, x, block)
    assert report.device == f"{DEVICE}:0"
    assert report.peak_bytes == stand_in.library.peak_bytes() - start
    assert any(sample.in_backward for sample in report.over_time)


def test_a_free_between_two_ops_is_seen():
    def temporaries():
        for _ in range(20):
            torch.empty(2**20, dtype=torch.uint8, device=DEVICE)

    assert fusedlab.measure(temporaries).peak_bytes == 2**20


def test_lean_frees_what_measure_forecasts():
    net, x = mlp(), torch.randn(512, 128, device=DEVICE)
    stock, lean = (fusedlab.measure(step, net, x, block) for block in (nullcontext, fusedlab.lean))
    assert lean.peak_bytes < 0.7 * stock.peak_bytes
    assert lean.saved_bytes < 0.5 * stock.saved_bytes
    assert stock.lean_would_free == pytest.approx(stock.saved_bytes - lean.saved_bytes, rel=0.02)


@pytest.mark.parametrize("precision", [None, torch.float16, torch.bfloat16], ids=str)
def test_lean_changes_no_bit_of_a_transformer(precision):
    layer = nn.TransformerEncoderLayer(16, 2, 64, 0.1, "gelu", batch_first=True).to(DEVICE)
    x = torch.randn(4, 24, 16, device=DEVICE)

    def forward(model):
        with torch.autocast(DEVICE, precision, enabled=precision is not None):
            return checkpoint(model, model(x), use_reentrant=False)

    assert assert_exact(layer, forward).freed.keys() >= {"dropout_noise", "mul"}


@pytest.mark.parametrize("tool", [fusedlab.estimate, fusedlab.fuse])
def test_a_trial_run_leaves_the_devices_generator_alone(tool):
    net, x, module = mlp(1), torch.randn(64, 128, device=DEVICE), torch.get_device_module(DEVICE)
    net.register_forward_pre_hook(lambda *_: torch.manual_seed(5) and None)
    state = module.get_rng_state()
    tool(net, x)
    assert_same(module.get_rng_state(), state)


def test_an_estimate_has_the_saved_bytes_of_a_real_run():
    net, x = mlp(2), torch.randn(512, 128, device=DEVICE)
    real = fusedlab.measure(step, net, x)
    stand_in.library.reset_peak()
    assert fusedlab.estimate(step, net, x).saved_bytes == real.saved_bytes
    assert stand_in.library.peak_bytes() - stand_in.library.allocated_bytes() < x.nbytes


def test_fuse_promises_no_saving_where_it_has_no_kernel():
    net = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout()).to(DEVICE)
    report = fusedlab.fuse(net, torch.randn(64, 8, device=DEVICE))
    assert (report.fused, report.bytes_saved) == ([], 0)
    assert "no kernel" in report.skipped[0].reason


def test_fuse_still_lets_an_in_place_pair_run_backward():
    net = nn.Sequential(nn.Linear(8, 8), nn.ReLU(True), nn.Dropout(0.3, True)).to(DEVICE)
    stock, x = copy.deepcopy(net), torch.randn(64, 8, device=DEVICE)
    stock[1] = nn.Threshold(0, 0)  # which saves its input
    assert fusedlab.fuse(net, x).fused
    for each in (net, stock):
        torch.manual_seed(1)
        each(x).sum().backward()
    assert_same(net[0].weight.grad, stock[0].weight.grad)


@pytest.mark.parametrize("name", sorted(LABELS.keys() - CPU_ONLY.keys()))
def test_explain_names_the_labelled_lines(name):
    check_label(DEVICE, name)


class DoubleInCpp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        assert stand_in.library.double_in_parallel(x._cdata)
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def test_under_lean_a_function_may_take_a_pointer_in_a_parallel_loop():
    """It is about the CPU, and stands here because it needs C++."""
    net, x = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 2)), torch.randn(32, 8)
    assert_exact(net, lambda net: net[1](DoubleInCpp.apply(F.gelu(net[0](x)))))
