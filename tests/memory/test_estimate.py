from contextlib import nullcontext
from types import SimpleNamespace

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


LAST = {}


@pytest.mark.parametrize("fails", [False, True])
def test_no_fake_tensor_stays_in_the_programs_own_objects(fails):
    net, state = nn.Linear(4, 4), torch.zeros(8, 4)
    first, batch = state, {"x": state}
    trainer = SimpleNamespace(state=state, losses=[1.0], steps=0)

    def step(batch):
        nonlocal state
        batch["x"] = batch["x"] / 255
        state = trainer.state = LAST["output"] = net(batch["x"] + state).detach()
        trainer.losses.append({"loss": state.sum()})
        trainer.steps += 1
        if fails:
            state.sum().item()

    with pytest.raises(RuntimeError, match="real values") if fails else nullcontext():
        fusedlab.estimate(step, batch)
    assert state is trainer.state is batch["x"] is first
    assert (trainer.losses, trainer.steps, LAST) == ([1.0], 1, {})


def test_nor_in_slots_classes_defaults_or_the_attributes_of_tensors():
    class Meter:
        __slots__ = ("last", "total")
        best = None

    net, meter, x, seen = nn.Linear(4, 4), Meter(), torch.ones(4), []
    meter.total = 0

    def step(x):
        meter.total = meter.last = Meter.best = net.weight.average = x.result = net(x).detach()

    fusedlab.estimate(step, x)
    fusedlab.estimate(lambda into=seen: into.append(x + 1))
    assert (meter.total, Meter.best, vars(net.weight), vars(x), seen) == (0, None, {}, {}, [])
    assert not hasattr(meter, "last")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_model_may_be_built_and_converted_in_the_function(dtype):
    def step(built_in):
        net = nn.Sequential(nn.Linear(64, 64, dtype=built_in), nn.GELU()).to(dtype).to("cpu")
        net(torch.ones(512, 64, dtype=dtype)).sum().backward()

    converted = fusedlab.estimate(step, torch.float32)
    assert converted.saved_bytes == fusedlab.measure(step, torch.float32).saved_bytes
    assert converted.budget == fusedlab.estimate(step, dtype).budget


def test_a_real_tensor_is_never_swapped():
    x = torch.ones(3)
    with pytest.raises(RuntimeError, match="would change a real tensor"):
        fusedlab.estimate(lambda: torch.utils.swap_tensors(x, torch.zeros(3)))
    assert x.tolist() == [1, 1, 1]


class Trainer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.scripted = torch.jit._script.script(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        self.register_buffer("average", torch.zeros(4))
        self.losses, self.meter = [], SimpleNamespace(total=0)
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1, momentum=0.9)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)

    def training_step(self, x):
        self.losses.append(x.sum())
        y = self.scripted(self.net(x))
        self.average = 0.9 * self.average + 0.1 * y.detach().mean(0)
        self.meter.total = self.meter.total + y.sum().detach()
        y.sum().backward()
        self.optimizer.step()
        self.schedule.step()

    def state(self, x):
        tensors = [*self.parameters(), *self.buffers(), x]
        return repr(
            [
                [(id(t), type(t), t.tolist(), t.dtype, t.requires_grad, t.grad) for t in tensors],
                [module.training for module in self.modules()],
                (self.losses, self.meter, self.optimizer.state_dict(), self.schedule.state_dict()),
                torch.get_rng_state().tolist(),
            ]
        )


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: m.training_step(x),
        lambda m, x: m.net.to("cpu")(x).sum().backward(),
        lambda m, x: m.net.double()(x.double()).sum().backward(),
        lambda m, x: m.net.eval().requires_grad_(False)(x.requires_grad_()).sum().backward(),
        lambda m, x: m.net.load_state_dict({"0.bias": torch.ones(4)}, False, assign=True),
        lambda m, x: (m.net[0].reset_parameters(), m.net.append(nn.Linear(4, 4)), m.zero_grad()),
        lambda m, x: (torch.manual_seed(5), x.mul_(2), setattr(x, "data", x + 1)),
    ],
    ids=["method", "to", "double", "flags", "load", "surgery", "writes"],
)
def test_nothing_that_the_function_does_reaches_the_real_thing(run, has_stepped):
    trainer, x = Trainer(), torch.randn(8, 4)
    if has_stepped:
        trainer.training_step(x)
    before = trainer.state(x)
    fusedlab.estimate(run, trainer, x)
    assert trainer.state(x) == before
    trainer.training_step(x)


@pytest.mark.parametrize("tool", [fusedlab.estimate, fusedlab.fuse])
def test_lazy_layers_are_refused_and_stay_lazy(tool):
    net, x = nn.Sequential(nn.LazyLinear(3), nn.ReLU(), nn.Dropout()), torch.ones(2, 5)
    with pytest.raises(ValueError, match="lazy layers"):
        tool(net, x)
    assert net(x).shape == (2, 3)


def test_backward_stops_at_a_real_history():
    weight = torch.ones(MIB // 4, requires_grad=True)
    hidden = weight * 2
    assert fusedlab.estimate(lambda: hidden.add_(1).exp().sum().backward()).saved_bytes == MIB
    assert (weight.grad, hidden.unique().tolist()) == (None, [2])


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(64, 128, 2),
        lambda: nn.LSTM(64, 50, 2, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(64, 256, bias=False),
        lambda: nn.GRU(64, 128),
    ],
)
def test_recurrent_layers(build):
    net, x = build(), torch.randn(10, 32, 64)

    def step():
        net(x)[0].sum().backward()

    assert fusedlab.estimate(step).saved_bytes == fusedlab.measure(step).saved_bytes
    assert "Not counted: what cuDNN keeps" in str(fusedlab.estimate_for_cuda(step))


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


def test_what_an_estimate_cannot_know_is_said():
    x = torch.ones(1, 2, 8, 4, requires_grad=True)
    assert "LSTM" in fusedlab.estimate(torch.nn.LSTM(4, 4), x[0]).unseen[0]
    library = {"__name__": "transformers.integrations", "F": torch.nn.functional}
    attend = eval("lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask)", library)
    assert "may be too high" in fusedlab.estimate(attend, x, torch.ones(8, 8).bool()).unseen[0]
    assert fusedlab.estimate(attend, x, None).unseen == ()


def test_an_error_says_that_fake_tensors_may_be_its_cause():
    def refuses_fakes():
        raise RuntimeError("no kernel")

    with pytest.raises(RuntimeError) as raised:
        fusedlab.estimate(refuses_fakes)
    assert "use fusedlab.measure" in raised.value.__notes__[0]
