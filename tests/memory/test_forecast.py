"""The estimate of what `lean` would free, against really running it."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusedlab
from fusedlab.bench import models


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.gate = nn.RMSNorm(64), nn.Linear(64, 256), nn.Linear(64, 256)
        self.down = nn.Linear(256, 64)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.BatchNorm2d(n), nn.ReLU(True), nn.Conv2d(n, 8, 1))
            for n in range(8, 64, 8)
        )

    def forward(self, x):
        features = [x + 1]
        for layer in self.layers:
            features.append(layer(torch.cat(features, 1)))
        return features[-1]


class Recurrent(nn.GRU):
    def __init__(self):
        super().__init__(64, 64, 2, dropout=0.5)

    def forward(self, x):
        return super().forward(F.dropout(x.cumsum(0).requires_grad_()))[0]


def fused_mlp():
    fusedlab.fuse(net := nn.Sequential(*models.mlp(4), nn.Linear(256, 1)))
    return net


NETS = {
    "mlp": (lambda: nn.Sequential(*models.mlp(4), nn.Linear(256, 1)), (256, 256)),
    "gated": (lambda: nn.Sequential(nn.Linear(64, 64), Gated(), Gated()), (256, 64)),
    "transformer": (lambda: models.transformer()[:2], (2, 128, 256)),
    "resnet": (lambda: models.resnet((8, 16), 2), (8, 3, 16, 16)),
    "dense": (Dense, (8, 8, 16, 16)),
    "pooled": (
        lambda: nn.Sequential(
            *(nn.Conv2d(3, 8, 1), nn.SiLU(True), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1)),
            *(nn.Upsample(scale_factor=2), nn.Conv2d(8, 1, 1)),
        ),
        (8, 3, 16, 16),
    ),
    "recurrent": (Recurrent, (8, 16, 64)),
    "fused": (fused_mlp, (256, 256)),
    "linear": (lambda: nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), (256, 64)),
}


@pytest.mark.parametrize("run", [fusedlab.measure, fusedlab.estimate])
@pytest.mark.parametrize("name", NETS)
def test_is_within_a_twentieth_of_what_is_held(name, run):
    build, shape = NETS[name]
    net, x, reports = build(), torch.randn(shape), []

    def forward(block):
        with block() as report:
            reports.append(report)
            loss = net(x).sum()
        del loss  # the graph goes before the run ends

    stock, lean = run(forward, nullcontext), run(forward, fusedlab.lean)
    assert len(reports) == 2  # the estimate took no run of its own
    assert stock.lean_would_free == pytest.approx(
        reports[1].freed_bytes, abs=stock.saved_bytes / 20
    )
    assert lean.saved_bytes == pytest.approx(reports[1].held_bytes, rel=0.02)
    assert lean.lean_would_free == 0
    ending = "would free nothing" if name in ("linear", "fused") else "would free an estimated"
    assert ending in str(stock).splitlines()[-1]
