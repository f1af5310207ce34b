import copy
import io
import pickle
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedlab
from fusedlab.bench import models
from fusedlab.bench.training import train_on_digits
from fusedlab.ops import backends


class Net(nn.Module):
    """Sibling modules, wired by the given function."""

    def __init__(self, wiring, act=None, drop=None):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(8, 8), nn.Linear(8, 8)
        self.act, self.drop = act or nn.ReLU(), drop or nn.Dropout(0.3)
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(self, x)


def plain(m, x):
    return m.fc2(m.drop(m.act(m.fc1(x))))


def branches_on_values(m, x):
    hidden = m.drop(m.act(m.fc1(x)))
    return m.fc2(hidden.to(m.fc2.weight.dtype) if hidden.abs().max() >= 0 else -hidden)


def vgg():
    def block(before, after):
        return nn.Sequential(
            nn.Conv2d(before, after, 3, padding=1),
            nn.BatchNorm2d(after),
            nn.ReLU(inplace=True),
            nn.Dropout2d(0.2, inplace=True),
            nn.MaxPool2d(2),
        )

    head = (nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(9, 10))
    return nn.Sequential(block(3, 3), block(3, 6), block(6, 9), *head)


class Seq2Seq(nn.Transformer):
    def __init__(self, activation):
        super().__init__(8, 2, 1, 1, 16, activation=activation, batch_first=True)

    def forward(self, x):
        padding = torch.arange(x.size(1)).expand(len(x), -1) >= 3
        return super().forward(x, x, src_key_padding_mask=padding)


MODELS = {
    "thread A": (
        lambda: nn.Sequential(nn.Conv2d(3, 1, 1), nn.ReLU(True), nn.Dropout(inplace=True)),
        (1, 3, 16, 16),
        1,
    ),
    "thread B": (vgg, (2, 3, 32, 32), 3),
    "like AlexNet": (
        lambda: nn.Sequential(
            nn.Dropout(),
            nn.Linear(8, 8),
            nn.ReLU(True),
            nn.Dropout(),
            nn.Linear(8, 8),
            nn.ReLU(True),
        ),
        (4, 8),
        1,
    ),
    "like MobileNetV3": (
        lambda: nn.Sequential(
            nn.Linear(8, 8), nn.Hardswish(True), nn.Dropout(0.2, True), nn.Linear(8, 2)
        ),
        (4, 8),
        1,
    ),
    "like ViT": (
        lambda: nn.Sequential(
            nn.Linear(8, 8), nn.GELU(), nn.Dropout(0.1), nn.Linear(8, 8), nn.Dropout(0.1)
        ),
        (2, 4, 8),
        1,
    ),
    "across containers": (
        lambda: nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.ELU()), nn.Dropout()),
        (4, 8),
        1,
    ),
    "unbatched channels": (
        lambda: nn.Sequential(nn.Conv1d(4, 4, 1), nn.ReLU(), nn.Dropout1d()),
        (4, 8),
        1,
    ),
    "encoder layers": (
        lambda: nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
        (2, 4, 8),
        1,
    ),
    "like timm's Mlp": (lambda: Net(plain, nn.GELU("tanh")), (2, 4, 8), 1),
    "like T5": (lambda: Net(branches_on_values), (2, 4, 8), 1),
    "transformer, relu": (lambda: Seq2Seq("relu"), (2, 4, 8), 2),
    "transformer, gelu": (lambda: Seq2Seq("gelu"), (2, 4, 8), 2),
}
CASES = [(name, True) for name in MODELS] + [(name, False) for name in list(MODELS)[:8]]


def fuse_all(net, *example):
    """Fuse, and fail unless the model then holds less."""
    x = example[0] if example else torch.randn(64, net[0].in_features)
    before = fusedlab.measure(net, x).saved_bytes
    report = fusedlab.fuse(net, *example)
    assert report.fused
    assert not report.skipped
    assert fusedlab.measure(net, x).saved_bytes < before
    return report


def outputs(net, x):
    net.eval()
    with torch.no_grad():
        fast = net(x)
    return fast, net(x).detach()


def snapshot(net):
    modules = [(name, id(m), m.training, sorted(vars(m))) for name, m in net.named_modules()]
    return modules, repr(net.state_dict()), [(p.requires_grad, p.grad) for p in net.parameters()]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(("name", "with_example"), CASES)
def test_the_model_is_the_same_but_for_its_masks(name, with_example):
    build, shape, pairs = MODELS[name]
    net, x = build(), torch.randn(shape)
    stock, before = copy.deepcopy(net), snapshot(net)
    example = (x,) * with_example
    report = fusedlab.fuse(net, *example)
    assert (len(report.fused), report.skipped) == (pairs, [])
    assert snapshot(net)[0] != before[0]
    assert repr(net.state_dict()) == before[1]
    assert all(module.training for module in net.modules())
    assert fusedlab.fuse(net, *example).fused == []

    copied = pickle.loads(pickle.dumps(copy.deepcopy(net)))
    for each in (net, copied):
        assert all(map(torch.equal, outputs(each, x), outputs(stock, x)))
    trained = []
    for each in (copy.deepcopy(net), copied):
        torch.manual_seed(1)
        assert (
            fusedlab.explain(
                lambda each=each: trained.append(each.train()(x)) or trained[-1].sum().backward()
            ).verdict
            == "No in-place fault found."
        )
    assert torch.equal(*trained)
    stock.load_state_dict(net.state_dict())
    net.load_state_dict(stock.state_dict())

    net.train()
    report.undo()
    report.undo()
    assert snapshot(net) == before


def held(net, x):
    return fusedlab.measure(net, x).saved_bytes


ACTIVATIONS = [nn.ReLU(), nn.GELU(), nn.Tanh(), nn.LeakyReLU(0.2), nn.ReLU6(), nn.ELU()]
ACTIVATIONS += [nn.ReLU(True), nn.LeakyReLU(0.2, True), nn.ELU(inplace=True), nn.SiLU(True)]


def assert_gradient_is_stocks(net, x):
    stock, hidden, p = copy.deepcopy(net), [], net.drop.p
    vars(stock.act).pop("forward", None)
    net.fc2.register_forward_pre_hook(lambda _, args: hidden.append(args[0].detach()))
    net(x).square().sum().backward()
    activated = stock.act(stock.fc1(x))
    assert (hidden[0] != 0).sum() / (activated != 0).sum() == pytest.approx(1 - p, abs=0.05)
    stock.fc2(activated * (hidden[0] != 0) / (1 - p)).square().sum().backward()
    torch.testing.assert_close(net.fc1.weight.grad, stock.fc1.weight.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("act", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize("inplace", [False, True])
def test_gradients_and_bytes_saved_agree_with_stock(act, inplace):
    net, x = Net(plain, copy.deepcopy(act), nn.Dropout(0.3, inplace)), torch.randn(2, 256, 8)
    before = held(net, x)
    (pair,) = fusedlab.fuse(net, x).fused
    assert pair.inplace == (inplace or getattr(act, "inplace", False))
    assert pair.bytes_saved == pytest.approx(before - held(net, x), abs=16)
    assert_gradient_is_stocks(net, x)


def also(m, hidden, reader):
    return m.drop(hidden), reader(hidden)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: also(m, m.act(m.fc1(x)), m.fc2),
        lambda m, x: m.fc2(m.act(plain(m, x))),
        lambda m, x: m.drop(plain(m, x)),
        lambda m, x: plain(m, plain(m, x)),
    ],
    ids=["another reader", "shared activation", "shared dropout", "called twice"],
)
def test_bytes_saved_leaves_out_what_others_hold(wiring):
    net, x = Net(wiring), torch.randn(512, 8)
    before = held(net, x)
    assert fusedlab.fuse(net, x).bytes_saved == before - held(net, x) > 0


@pytest.mark.parametrize("act", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize("drop", [nn.Dropout, nn.Dropout1d])
@pytest.mark.parametrize("inplace", [False, True])
def test_each_module_alone_computes_and_writes_what_it_did(act, drop, inplace):
    net = nn.Sequential(copy.deepcopy(act), drop(0.5, inplace))
    stock = copy.deepcopy(net)
    fusedlab.fuse(net)
    for fused, original in zip(net, stock, strict=True):
        for training in (True, False):
            leaf = torch.randn(32, 32, 2, requires_grad=True)
            x, copied = leaf.clone(), leaf.clone()
            got, want = fused.train(training)(x), original.train(training)(copied)
            assert (got is x, torch.equal(x, leaf)) == (want is copied, torch.equal(copied, leaf))
            if training and isinstance(original, drop):
                assert (got == 0).float().mean() == pytest.approx(0.5, abs=0.06)
                want = leaf * (got != 0) * 2
            assert torch.equal(got, want)
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), leaf) for y in (got, want)))


def test_modules_keep_their_identity_class_and_hooks():
    net, x, seen = models.mlp(1, 64), torch.randn(64, 64), []
    modules = [(module, type(module)) for module in net]
    net[1].register_forward_hook(lambda _, args, output: seen.append((args[0], output)))
    fuse_all(net)
    assert [(module, type(module)) for module in net] == modules
    net(x)
    assert torch.equal(seen[-1][0], net[0](x))
    assert torch.equal(seen[-1][1], net[0](x).relu())


def test_either_half_may_be_replaced_or_sliced_off():
    net, x = models.mlp(1, 64), torch.randn(64, 64)
    report = fuse_all(net)
    assert torch.equal(net[:2](x), net[0](x).relu())
    net[1] = nn.Sigmoid()
    assert (net(x) == 0).float().mean() == pytest.approx(0.1, abs=0.02)
    net[2] = nn.Identity()
    report.undo()
    assert torch.equal(net(x), net[0](x).sigmoid())


def test_a_branch_that_the_example_did_not_take_is_right():
    net = Net(lambda m, x: plain(m, x) if len(x) > 4 else m.act(m.fc1(x)))
    x = torch.randn(64, 8)
    fuse_all(net, x)
    assert torch.equal(net(x[:4]), net.fc1(x[:4]).relu())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_begin_at_either_half(reentrant):
    net, x = models.mlp(1, 64), torch.randn(64, 64, requires_grad=True)
    fuse_all(net)
    gradients = []
    for run in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        run(net[2], run(net[1], net[0](x))).sum().backward()
        gradients.append(x.grad)
        x.grad = None
    assert torch.equal(*gradients)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_device_with_no_kernel_gets_pytorchs_own_ops(inplace, monkeypatch):
    net, x = Net(plain, nn.ReLU(inplace), nn.Dropout(0.3, inplace)), torch.randn(512, 8)
    stock = copy.deepcopy(net)
    assert fusedlab.fuse(net, x).fused
    monkeypatch.setattr(backends, "backend_for", lambda _: "reference")

    def seeded(each):
        torch.manual_seed(1)
        return each(x)

    assert torch.equal(seeded(net), seeded(stock))
    with fusedlab.use_backend("reference"):
        assert not torch.equal(seeded(net), seeded(stock))
    assert_gradient_is_stocks(net, x)


class Shifted(nn.ReLU):
    def forward(self, x):
        return super().forward(x) - 1


def patched(module):
    module.forward = torch.tanh
    return module


@pytest.mark.parametrize(
    ("net", "reason"),
    [
        (Net(plain, Shifted()), "subclass"),
        (Net(plain, patched(nn.ReLU())), "forward of its own"),
        (Net(plain, nn.PReLU()), "no fused form"),
        (Net(lambda m, x: F.dropout(m.act(m.fc1(x)))), "dropout is a functional call"),
        (Net(lambda m, x: m.drop(F.relu(m.fc1(x)))), "activation is a functional call"),
        (Net(plain, drop=nn.Dropout(0.0)), "p=0 holds no mask"),
        (Net(plain, nn.GELU(), nn.Dropout1d()), "small already"),
        (Net(plain).requires_grad_(False), "no gradient"),
        (Net(lambda m, x: m.drop(m.fc2(m.act(m.fc1(x))))), "No activation module feeds a dropout"),
    ],
)
def test_says_why_it_changes_nothing_and_points_to_lean(net, reason):
    before = snapshot(net)
    report = fusedlab.fuse(net, torch.randn(4, 8))
    assert report.fused == []
    assert reason in str(report)
    assert "fusedlab.lean()" in str(report)
    assert snapshot(net) == before


def test_without_an_example():
    net = nn.Sequential(
        *(nn.ReLU(), nn.Dropout()),
        nn.Sequential(nn.Linear(8, 8), nn.ReLU(True)),
        nn.Dropout(),
        *(nn.ReLU(), nn.Dropout(0.0)),
        *(nn.TransformerEncoderLayer(8, 2, 16), nn.Dropout()),
        Net(plain),
    )
    report = fusedlab.fuse(net)
    assert [(p.activation, p.dropout, p.inplace, p.bytes_saved) for p in report.fused] == [
        ("0", "1", False, None),
        ("2.1", "3", True, None),
        ("6.activation", "6.dropout", False, None),
    ]
    for skip, word in zip(report.skipped, ["nothing", "example"], strict=True):
        assert word in skip.reason
    with pytest.raises(ValueError, match="needs an example"):
        fusedlab.fuse(Net(plain))


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_the_example_run_leaves_no_trace(fails, training):
    outside = torch.zeros(())

    def wiring(m, x):
        m.calls += 1
        m.history.append(random.random())
        m.meter.total = m.meter.total + 1
        m.total += m.norm(x.mul_(2)).detach().sum()
        with torch.no_grad():
            m.norm.weight.lerp_(m.fc2.bias, 0.5)  # as a momentum encoder does
        m.fc1.weight.data.clamp_(-0.01, 0.01)
        m.fc2.bias.data = m.fc2.bias + 1
        m.fc2.weight.requires_grad_(False)
        m.fc1(x).sum().backward()
        outside.add_(1)
        return plain(m, x[:, :3] if fails else x)

    net, x = Net(wiring), torch.ones(4, 8)
    net.calls, net.history, net.norm = 0, [], nn.BatchNorm1d(8)
    net.meter = SimpleNamespace(total=0)
    net.register_buffer("total", torch.zeros(()))
    net.train(training).fc1.eval()
    before, streams = snapshot(net), (torch.get_rng_state().tolist(), random.getstate())
    if fails:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            fusedlab.fuse(net, x)
    else:
        report = fusedlab.fuse(net, x)
        assert report.fused
        report.undo()
    assert snapshot(net) == before
    assert (net.calls, net.history, net.meter.total) == (0, [], 0)
    assert (outside, x.unique().tolist()) == (0, [1])
    assert (torch.get_rng_state().tolist(), random.getstate()) == streams


def test_the_example_run_may_use_torch_func():
    def wiring(m, x):
        return plain(m, torch.func.vmap(torch.func.grad(lambda row: m.fc2(row).tanh().sum()))(x))

    net, x = Net(wiring), torch.randn(64, 8)
    fuse_all(net, x)
    assert fusedlab.estimate(net, x).saved_bytes == held(net, x)


def test_monte_carlo_dropout_and_a_schedule_for_p_still_work():
    net, x = models.mlp(1, 64), torch.randn(64, 64)
    fuse_all(net)
    (dropout,) = (module for module in net.eval().modules() if type(module) is nn.Dropout)
    assert torch.equal(net(x), net(x))
    dropout.train()
    assert not torch.equal(net(x), net(x))
    dropout.p = 1.0
    assert not net(x).any()


def test_a_backward_hook_added_later_does_no_harm():
    net, seen = models.mlp(1, 8), []
    fuse_all(net)
    net[0].register_full_backward_hook(lambda *_: seen.append(1))
    net(torch.randn(2, 8, requires_grad=True)).sum().backward()
    assert seen == [1]


def test_a_fused_model_compiles_traces_and_exports():
    net, x = models.mlp(2, 8), torch.randn(4, 8)
    fuse_all(net)
    torch.compile(net, backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert net[0].weight.grad.any()
    for other in (torch.fx.symbolic_trace(net.eval()), torch.export.export(net, (x,)).module()):
        assert torch.equal(other(x), net(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("inplace", [False, True])
def test_a_fused_model_can_be_traced_and_saved_for_torchscript(inplace):
    net = nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace), nn.Dropout(inplace=inplace))
    x = torch.randn(4, 8)
    assert fusedlab.fuse(net).fused
    stored = io.BytesIO(torch.jit._trace.trace(net.eval(), x).save_to_buffer())
    assert torch.equal(torch.jit._serialization.load(stored)(x), net[0](x).relu())


def test_the_transformer_peaks_a_quarter_lower():
    net, x = models.transformer(), torch.randn(16, 64, 256)
    before = fusedlab.measure(models.step, net, x).peak_bytes
    fusedlab.fuse(net, x)
    assert fusedlab.measure(models.step, net, x).peak_bytes <= 0.75 * before


def test_a_fused_model_learns_the_digits():
    net = models.digit_classifier()
    fuse_all(net)
    *_, (_, accuracy) = train_on_digits(net, epochs=10)
    assert accuracy > 0.94
