import pytest
import torch
from torch import nn

import fusedlab
from fusedlab.bench import models

MIB = 2**20


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, saves):
        doubled = 2 * x
        y = doubled.sin()
        ctx.save_for_backward({"2x": doubled, "sin": y, "x": x}[saves])
        return y


class Layer(nn.Module):
    def __init__(self, saves=None, multiplies=True):
        super().__init__()
        self.saves = saves
        self.weight = nn.Parameter(torch.ones(1, 1, 64, 64)) if multiplies else None

    def forward(self, x):
        x = Sine.apply(x, self.saves) if self.saves else x
        return x if self.weight is None else x * self.weight


def peaks(layer, relu):
    def forward(inplace):
        nets = {
            flag: nn.Sequential(*(m for _ in range(50) for m in (layer(), relu(flag))))
            for flag in (True, False)
        }
        x = torch.randn(32, 32, 64, 64)
        nets[inplace](x)

    return [fusedlab.estimate(forward, inplace).peak_bytes / MIB for inplace in (True, False)]


def conv():
    return nn.Conv2d(32, 32, 3, padding=1)


def old_relu(inplace):
    return nn.ReLU(True) if inplace else nn.Threshold(0, 0)


@pytest.mark.parametrize(
    ("layer", "relu", "forum"),
    [
        (conv, nn.ReLU, [819.6, 835.6]),
        (conv, old_relu, [819.6, 1619.6]),
        (lambda: Layer("2x"), nn.ReLU, [2401.6, 2417.6]),
        (Layer, nn.ReLU, [817.6, 833.6]),
        (Layer, old_relu, [817.6, 1617.6]),
        (lambda: Layer("sin"), nn.ReLU, [1617.6, 1633.6]),
        (lambda: Layer("x"), nn.ReLU, [1617.6, 1633.6]),
        (lambda: Layer("2x", multiplies=False), nn.ReLU, [64.0, 64.0]),
    ],
    ids=["E1", "E1 then", "E2", "E3", "E3 then", "E5", "E6", "E7"],
)
def test_the_forums_figures(layer, relu, forum):
    assert peaks(layer, relu) == pytest.approx(forum, abs=0.1)


@pytest.mark.parametrize("fused", [False, True])
def test_is_close_to_a_real_run(fused):
    net, x = models.mlp(4), torch.randn(2048, 256)
    if fused:
        fusedlab.fuse(net)
    real, fake = (run(models.step, net, x) for run in (fusedlab.measure, fusedlab.estimate))
    assert fake.saved_bytes == real.saved_bytes
    assert fake.peak_bytes == pytest.approx(real.peak_bytes, rel=0.05)


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_real_model_and_optimizer_stay_as_they_were(has_stepped):
    net = nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Dropout())
    optimizer, x = torch.optim.Adam(net.parameters()), torch.randn(8, 4)

    def step():
        optimizer.zero_grad()
        net(x).sum().backward()
        optimizer.step()

    def state():
        gradients = [p.grad for p in net.parameters()]
        everything = (net.state_dict(), optimizer.state_dict(), gradients, net[0].weight)
        return repr(everything), torch.get_rng_state().tolist()

    if has_stepped:
        step()
    before = state()
    assert fusedlab.estimate(step).saved_bytes > 0
    assert state() == before
    step()


def test_cuda_accounting_has_a_bool_mask():
    def held(run, inplace):
        return run(
            lambda: nn.Dropout(inplace=inplace)(torch.ones(MIB, requires_grad=True) + 1)
        ).saved_bytes

    assert held(fusedlab.estimate, False) == 4 * MIB
    assert held(fusedlab.estimate_for_cuda, False) == MIB
    assert held(fusedlab.estimate_for_cuda, True) == 4 * MIB


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: bool(x[0]),
        torch.Tensor.numpy,
        torch.Tensor.tolist,
    ],
)
def test_code_that_needs_values_gets_a_clear_message(use):
    with pytest.raises(RuntimeError, match="needs real values"):
        fusedlab.estimate(lambda: use(torch.randn(3)))


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines with no GPU")
def test_cuda_without_a_gpu_is_refused_and_does_not_abort():
    with pytest.raises(RuntimeError, match="estimate_for_cuda"):
        fusedlab.estimate(
            lambda: nn.Linear(2, 2).to("cuda")(torch.ones(2, device="cuda")).sum().backward()
        )
