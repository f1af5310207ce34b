import copy
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedlab
from fusedlab.bench import models
from fusedlab.bench.training import train_on_digits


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

    twin = pickle.loads(pickle.dumps(copy.deepcopy(net)))
    for each in (net, twin):
        assert all(map(torch.equal, outputs(each, x), outputs(stock, x)))
    trained = []
    for each in (copy.deepcopy(net), twin):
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


@pytest.mark.parametrize(
    "act", [nn.ReLU(), nn.GELU(), nn.Tanh(), nn.LeakyReLU(0.2), nn.ReLU6()], ids=repr
)
@pytest.mark.parametrize("p", [0.0, 0.3])
def test_gradients_and_bytes_saved_agree_with_stock(act, p):
    stock, x = Net(plain, act, nn.Dropout(p)), torch.randn(512, 8)
    net = copy.deepcopy(stock)
    report = fusedlab.fuse(net, x)
    assert type(net.drop) is not nn.Dropout
    before, after = (fusedlab.measure(each, x).saved_bytes for each in (stock, net))
    assert report.bytes_saved == pytest.approx(before - after, abs=8)  # the seed

    hidden = []
    net.fc2.register_forward_pre_hook(lambda _, args: hidden.append(args[0].detach()))
    net(x).square().sum().backward()
    stock.fc2(act(stock.fc1(x)) * (hidden[0] != 0) / (1 - p)).square().sum().backward()
    torch.testing.assert_close(net.fc1.weight.grad, stock.fc1.weight.grad, rtol=1e-4, atol=1e-4)


def keep(m, tensor):
    m.kept = tensor.detach()
    return tensor


def residual_of(m, hidden):
    return m.drop(m.act(hidden)) + hidden


def squared_first(m, hidden):
    return hidden.square() + m.drop(m.act(hidden))


@pytest.mark.parametrize(
    ("wiring", "inplace"),
    [
        (plain, True),
        (lambda m, x: plain(m, plain(m, x)), True),
        (lambda m, x: checkpoint(plain, m, x, use_reentrant=False), True),
        (lambda m, x: m.fc2(m.drop(m.act(x))), False),
        (lambda m, x: m.drop(m.act(m.fc1.weight)), False),
        (lambda m, x: m.drop(m.act(m.fc1(x).sigmoid())), False),
        (lambda m, x: m.drop(m.act(m.fc1(x).chunk(2)[0])), False),
        (lambda m, x: m.drop(m.act(keep(m, m.fc1(x)))), False),
        (lambda m, x: residual_of(m, m.fc1(x)), False),
        (lambda m, x: squared_first(m, m.fc1(x)), False),
        (lambda m, x: residual_of(m, m.fc1(x)) if not m.training else plain(m, x), False),
        (lambda m, x: checkpoint(lambda h: m.drop(m.act(h)), m.fc1(x), use_reentrant=False), False),
        (
            lambda m, x: checkpoint(
                lambda h: m.drop(m.act(m.fc1(h).exp())), x, use_reentrant=False
            ),
            False,
        ),
    ],
)
@pytest.mark.parametrize("frozen", [False, True])
def test_writes_in_place_only_where_nothing_else_needs_the_input(wiring, inplace, frozen):
    net, x = Net(wiring).requires_grad_(not frozen), torch.randn(4, 8)
    with torch.set_grad_enabled(not frozen):
        assert [pair.inplace for pair in fusedlab.fuse(net, x).fused] == [inplace]
    assert net.act.inplace == inplace
    report = fusedlab.explain(lambda: net.requires_grad_()(x).sum().backward())
    assert (report.error, report.findings) == (None, [])


class Shifted(nn.ReLU):
    def forward(self, x):
        return super().forward(x) - 1


def hooked(module):
    module.register_forward_hook(lambda *_: None)
    return module


def also(m, hidden, reader):
    return m.drop(hidden), reader(hidden)


@pytest.mark.parametrize(
    ("net", "reason"),
    [
        (Net(lambda m, x: also(m, m.act(m.fc1(x)), torch.mean)), "another reader (mean)"),
        (Net(lambda m, x: also(m, m.act(m.fc1(x)), lambda h: {"features": h})), "returned or kept"),
        (Net(lambda m, x: also(m, m.act(m.fc1(x)), m.drop)), "another reader"),
        (Net(lambda m, x: m.drop(keep(m, m.act(m.fc1(x))))), "another reader"),
        (Net(lambda m, x: residual_of(m, m.fc1(x)), nn.ReLU(True)), "another reader (add)"),
        (Net(lambda m, x: m.act(plain(m, x))), "act is shared"),
        (Net(lambda m, x: m.drop(plain(m, x))), "drop is shared"),
        (Net(plain, hooked(nn.ReLU())), "hooks"),
        (Net(plain, drop=hooked(nn.Dropout())), "hooks"),
        (Net(plain, Shifted()), "subclass"),
        (Net(plain, nn.PReLU()), "no fused form"),
        (Net(lambda m, x: F.dropout(m.act(m.fc1(x)))), "dropout is a functional call"),
        (Net(lambda m, x: m.drop(F.relu(m.fc1(x)))), "activation is a functional call"),
        (Net(lambda m, x: m.drop(m.act(m.fc1(x))).add_(1), nn.Tanh()), "overwritten"),
    ],
)
def test_says_why_it_leaves_a_pair_alone(net, reason):
    before = snapshot(net)
    report = fusedlab.fuse(net, torch.randn(4, 8))
    assert report.fused == []
    assert reason in report.skipped[0].reason
    assert reason in str(report)
    assert snapshot(net) == before


def test_without_an_example():
    relu = nn.ReLU()
    net = nn.Sequential(
        *(nn.ReLU(), nn.Dropout()),
        *(nn.Linear(8, 8), relu, nn.Dropout(), nn.Linear(8, 8), relu),
        hooked(nn.Sequential(nn.Linear(8, 8), nn.ReLU())),
        nn.Dropout(),
        Net(plain),
        *(nn.Tanh(), nn.Dropout(), nn.ReLU(True)),
    )
    report = fusedlab.fuse(net)
    assert [(p.activation, p.inplace, p.bytes_saved) for p in report.fused] == [("0", False, None)]
    for skip, word in zip(
        report.skipped, ["shared", "hook", "overwritten", "example"], strict=True
    ):
        assert word in skip.reason
    with pytest.raises(ValueError, match="needs an example"):
        fusedlab.fuse(Net(plain))


@pytest.mark.parametrize("fails", [False, True])
def test_the_example_run_leaves_no_trace(fails):
    def wiring(m, x):
        m.calls += 1
        m.history.append(random.random())
        m.total += m.norm(x.mul_(2)).detach().sum()
        return plain(m, x[:, :3] if fails else x)

    net, x = Net(wiring), torch.ones(4, 8)
    net.calls, net.history, net.norm = 0, [], nn.BatchNorm1d(8)
    net.register_buffer("total", torch.zeros(()))
    net.fc1.requires_grad_(False).eval()
    before, streams = snapshot(net), (torch.get_rng_state().tolist(), random.getstate())
    if fails:
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            fusedlab.fuse(net, x)
    else:
        report = fusedlab.fuse(net, x)
        assert report.fused
        report.undo()
    assert snapshot(net) == before
    assert (net.calls, net.history, x.unique().tolist()) == (0, [], [1])
    assert (torch.get_rng_state().tolist(), random.getstate()) == streams


def test_monte_carlo_dropout_and_a_schedule_for_p_still_work():
    net, x = models.mlp(1, 64), torch.randn(64, 64)
    fuse_all(net)
    (dropout,) = (module for module in net.eval().modules() if isinstance(module, nn.Dropout))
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
