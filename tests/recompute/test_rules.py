"""Each rule frees a tensor, and changes no bit of any output, gradient or buffer."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fusedlab
from fusedlab.bench.models import resnet
from fusedlab.recompute.rules import CHEAP
from tests.recompute.oracle import assert_exact, assert_same

SHAPE = (4, 6, 9, 7)  # odd sizes leave a tail for the scalar loop, which rounds differently
ACTIVATIONS = [
    *(nn.ReLU, nn.ReLU6, nn.Hardtanh, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.SiLU, nn.Mish),
    *(nn.Hardswish, nn.Hardsigmoid),
]
LAYERS = {
    **{kind.__name__: kind for kind in ACTIVATIONS},
    **{f"{kind.__name__} in place": lambda kind=kind: kind(inplace=True) for kind in ACTIVATIONS},
    **{kind.__name__: kind for kind in (nn.GELU, nn.PReLU, nn.Sigmoid, nn.Tanh, nn.Softplus)},
    **{kind.__name__: kind for kind in (nn.LogSigmoid, nn.Softsign)},
    "LayerNorm": lambda: nn.LayerNorm(7),
    "RMSNorm": lambda: nn.RMSNorm(7),
    "GroupNorm": lambda: nn.GroupNorm(2, 6),
    "BatchNorm": lambda: nn.BatchNorm2d(6),
    "bare BatchNorm": lambda: nn.BatchNorm2d(6, affine=False, track_running_stats=False),
    "frozen BatchNorm": lambda: nn.BatchNorm2d(6).eval(),
    "InstanceNorm": lambda: nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
    "Upsample": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "AvgPool": lambda: nn.AvgPool2d(2),
    "MaxPool": lambda: nn.MaxPool2d(3, 2, 1),
    "MaxPool1d": lambda: lambda x: F.max_pool1d(x.flatten(2), 3)[..., None],
    "MaxPool3d": lambda: lambda x: F.max_pool3d(x.view(*SHAPE[:2], 3, 3, 7), 2).flatten(2, 3),
    "Softmax": lambda: nn.Softmax(1),
    "sine": lambda: lambda x: (x.sin() ** 2).log1p(),
    "rows": lambda: lambda x: x[torch.arange(8) % 4].index_select(2, torch.arange(12) % 9),
    "points": lambda: lambda x: x[[0, 1, 2, 3], [5, 0, 0, 1]][:, None].expand(SHAPE) + x,
    "normalize": lambda: F.normalize,
    "GLU": lambda: lambda x: F.glu(torch.cat([x, x], 1), 1),
    "pad": lambda: lambda x: F.pad(x, [1, 1, 2, 0], "reflect"),
    "roll": lambda: lambda x: x.roll(2, -1).flip(0),
    "GELU by hand": lambda: lambda x: 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3))),
    "gate": lambda: lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "mask": lambda: lambda x: (1 - x).masked_fill(torch.arange(7) > 4, 0.0),
}


class Sandwich(nn.Module):
    """A layer between a norm, which saves its own input, and a convolution, which saves its."""

    def __init__(self, layer):
        super().__init__()
        self.first, self.norm = nn.Conv2d(6, 6, 1), nn.BatchNorm2d(6)
        self.layer, self.last = layer, nn.Conv2d(6, 6, 1)
        for parameter in self.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        return self.last(self.layer(self.norm(self.first(x))))


def assert_holds_one_tensor(report, nbytes):
    inside = report.held_bytes - report.held.get("an input", 0)
    assert report.freed_bytes > 0
    assert inside < 1.5 * nbytes, report


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_a_cheap_layer_is_exact_and_holds_nothing_of_its_own(name, layout, device):
    model = Sandwich(LAYERS[name]()).to(device)
    x = torch.randn(SHAPE).to(device, memory_format=layout)
    with torch.device(device):
        assert_holds_one_tensor(assert_exact(model, lambda model: model(x)), x.nbytes)


@pytest.mark.parametrize("precision", ["autocast", torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_a_cheap_layer_is_exact_in_any_precision(name, precision):
    dtype = torch.float32 if precision == "autocast" else precision
    model, x = Sandwich(LAYERS[name]()).to(dtype), torch.randn(SHAPE, dtype=dtype)

    def forward(model):
        with torch.autocast("cpu", enabled=precision == "autocast"):
            return model(x)

    assert assert_exact(model, forward).freed_bytes > 0


def test_the_copy_that_autocast_saves_is_freed():
    model = nn.Sequential(nn.Embedding(9, 16), nn.LayerNorm(16), nn.Linear(16, 4))
    report = assert_exact(model, torch.autocast("cpu")(lambda model: model(torch.arange(64) % 9)))
    assert report.freed["linear (a copy)"] > 0


@pytest.mark.parametrize("autocast", [False, True])
def test_the_copy_that_a_matmul_folds_is_freed(autocast):
    model = nn.Sequential(nn.Embedding(9, 16), nn.LayerNorm(16), nn.Linear(12, 4))

    @torch.autocast("cpu", enabled=autocast)
    def forward(model):
        tokens = model[:2](torch.arange(96).view(8, 12) % 9).transpose(1, 2)
        return model[2](tokens) @ tokens[:, :4] @ tokens.mT[None]

    report = assert_exact(model, forward)
    assert report.freed["linear (a copy)"] > 0.9 * 8 * 12 * 16 * (2 if autocast else 4)


@pytest.mark.parametrize("side", [16, 182], ids=["int16", "int32"])
def test_max_pooling_holds_narrow_indices_and_does_not_search_again(side):
    x = torch.randn(1, 2, side, side)
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(2, 2, 1))
    report = assert_exact(model, lambda model: model(x))
    assert report.held_bytes == 2 * x.nbytes + x.numel() // 4 * (2 if side == 16 else 4)
    with fusedlab.lean():
        loss = model(x).sum()
    with torch.profiler.profile() as profiler:
        loss.backward()
    assert "aten::max_pool2d_with_indices" not in [event.name for event in profiler.events()]


@pytest.mark.parametrize("pool", [F.max_pool2d, torch.max_pool2d])
def test_a_pooling_window_that_holds_only_padding(pool):
    def gradient(block):
        weight, x = torch.ones(64, 1, requires_grad=True), torch.ones(1, 64, 1, requires_grad=True)
        with block():
            loss = (pool(x.exp(), (1, 2), 1, (0, 1), (1, 2)).sigmoid() * weight).sum()
        return torch.autograd.grad(loss, weight)[0]

    assert torch.equal(gradient(fusedlab.lean), gradient(nullcontext))


def test_a_repeat_holds_what_it_repeats():
    def forward(model):
        heads = model[0](torch.arange(64) % 9)[:, None].expand(64, 4, 16)
        return model[1](heads.reshape(64, 64))

    report = assert_exact(nn.Sequential(nn.Embedding(9, 16), nn.Linear(64, 4)), forward)
    assert report.freed == {"reshape": 3 * 64 * 16 * 4}


def test_a_skip_connection_is_freed_whichever_part_is_let_go_first():
    def forward(model):
        skip = model[0](torch.ones(2, 1, 8, 8).cumsum(2))
        low = model[1](skip)
        output = model[2](torch.cat([skip, F.interpolate(low, scale_factor=2) * 2], 1))
        del skip
        return output * output

    down = [nn.Sequential(nn.Conv2d(n, 4, 1, s), nn.BatchNorm2d(4)) for n, s in ((1, 1), (4, 2))]
    assert "cat" not in assert_exact(nn.Sequential(*down, nn.Conv2d(8, 1, 1)), forward).held


def test_a_residual_block_holds_only_what_its_convolutions_gave():
    x = torch.randn(2, 3, 16, 16)
    report = assert_exact(resnet((8,), 3), lambda model: model(x))
    assert "relu" not in report.held
    assert "relu_" not in report.held


def test_joins_that_share_their_parts_hold_the_parts():
    def forward(layers):
        parts = [layers[0](torch.ones(64, 1).cumsum(0))]
        for layer in layers[1:]:
            parts.append(layer(torch.cat(parts, 1)))
        return parts[-1]

    layers = nn.ModuleList(nn.Linear(max(1, 4 * at), 4) for at in range(9))
    report = assert_exact(layers, forward)
    assert report.held_bytes < (report.held_bytes + report.freed_bytes) / 3


def test_no_matmul_or_convolution_is_repeated():
    model, x = Sandwich(nn.GELU()), torch.randn(SHAPE)

    def ops_in_backward(block):
        with block():
            loss = model(x).sum()
        with torch.profiler.profile() as profiler:
            loss.backward()
        return [event.name for event in profiler.events()]

    stock, lean = ops_in_backward(nullcontext), ops_in_backward(fusedlab.lean)
    assert (stock.count("aten::gelu"), lean.count("aten::gelu")) == (0, 1)
    assert lean.count("aten::native_batch_norm") == 1  # once, though two others need it
    costly = [[n for n in names if "conv" in n or "mm" in n] for names in (stock, lean)]
    assert costly[0] == costly[1]
    assert not {F.linear, F.conv2d, torch.matmul, torch.bmm, torch.einsum} & CHEAP.keys()


def test_a_long_chain_neither_recurses_deeply_nor_comes_back_at_once():
    def gradient(block):
        x = torch.linspace(-1, 1, 4096, requires_grad=True)
        with block() as report:
            y = x.sin()
            for _ in range(700):
                y = (y * 1.01).tanh()
        return torch.autograd.grad(y.sum(), x), report

    got, report = gradient(fusedlab.lean)
    assert_same(got, gradient(nullcontext)[0])
    assert 3 < report.freed_bytes / report.held_bytes < 8


@pytest.mark.parametrize(
    ("change", "read"),
    [
        (torch.set_num_threads, torch.get_num_threads),
        (torch.set_default_dtype, torch.get_default_dtype),
    ],
)
def test_a_setting_that_changes_before_backward_changes_no_bit(change, read):
    usual, other = read(), 3 if change is torch.set_num_threads else torch.float64
    seen = []

    def gradient(block):
        weight = torch.ones(70_001, requires_grad=True)
        with block():
            whole = torch.arange(70_001) % 7
            x = weight.sin() + torch.linspace(-3, 3, 70_001)
            loss = (F.silu(x) * weight + (whole * 0.1) * weight).sum()
            del x, whole
        try:
            change(other)
            loss.backward()
            seen.append(read())
        finally:
            change(usual)
        return weight.grad

    assert_same(gradient(fusedlab.lean), gradient(nullcontext))
    assert seen == [other, other]
