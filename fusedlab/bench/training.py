"""What `fuse` does for whole models: peak memory, step time and accuracy."""

import copy
import statistics
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from fusedlab.bench import models
from fusedlab.bench.compiler import compile_obstacle, compiled
from fusedlab.bench.result import SuiteResult
from fusedlab.bench.timing import interleaved
from fusedlab.draw.tables import Cell
from fusedlab.memory.measure import measure
from fusedlab.nn import ReLUDropout
from fusedlab.rewrite.fuse import fuse

SEEDS = 5


def whole_models(device: str, seconds: float) -> SuiteResult:
    cases = (
        ("MLP", models.mlp, (4096, 256)),
        ("MLP", models.mlp, (32, 128, 256)),
        ("Transformer", models.transformer, (16, 64, 256)),
    )
    rows: list[tuple[Cell, ...]] = []
    for name, build, shape in cases:
        stock, batch = build().to(device), torch.randn(shape, device=device)
        nets: dict[str, nn.Module] = {"stock": stock, "fuse": copy.deepcopy(stock)}
        fuse(nets["fuse"], batch)
        if name == "MLP":
            pairs = ((copy.deepcopy(linear), ReLUDropout(0.1, True)) for linear in list(stock)[::3])
            nets["ReLUDropout"] = nn.Sequential(*(layer for pair in pairs for layer in pair))
            if compile_obstacle(device) is None:
                nets["torch.compile"] = compiled(copy.deepcopy(stock))
        steps = {variant: partial(models.step, net, batch) for variant, net in nets.items()}
        times = interleaved(steps, seconds=seconds, device=device)
        peaks = {variant: measure(step).peak_bytes for variant, step in steps.items()}
        rows += [
            (f"{name}, {'×'.join(map(str, shape))}", variant, peaks[variant] / 2**20,
             peaks["stock"] / peaks[variant], times[variant] * 1e3, times["stock"] / times[variant])
            for variant in nets
        ]  # fmt: skip
    columns = ("model, input", "variant", "peak MiB", "stock ÷ peak", "step ms", "stock ÷ step")
    return SuiteResult("A training step of a whole model", columns, tuple(rows))


def accuracy(device: str, seconds: float) -> SuiteResult:
    rows: list[tuple[Cell, ...]] = []
    for variant in ("stock", "fused") if find_spec("sklearn") else ():
        scores = []
        for seed in range(SEEDS):
            with torch.random.fork_rng([]):
                torch.manual_seed(seed)
                net = models.digit_classifier().to(device)
                if variant == "fused":
                    fuse(net)
                *_, (_, score) = train_on_digits(net, epochs=20)
            scores.append(100 * score)
        rows.append((variant, statistics.mean(scores), min(scores), max(scores)))
    title = f"Test accuracy on scikit-learn's digits, {SEEDS} seeds"
    title += "" if rows else " (not run: pip install scikit-learn)"
    return SuiteResult(title, ("variant", "mean %", "lowest %", "highest %"), tuple(rows))


def train_on_digits(net: nn.Module, epochs: int) -> Iterator[tuple[float, float]]:
    """After each epoch, yield the mean training loss and the accuracy on every fifth image."""
    from sklearn.datasets import load_digits

    device = next(net.parameters()).device
    pixels, classes = load_digits(return_X_y=True)
    images: Tensor = torch.tensor(pixels / 16, dtype=torch.float32, device=device)
    labels = torch.tensor(classes, device=device)
    is_test = torch.arange(len(images), device=device) % 5 == 0
    train_images, train_labels = images[~is_test], labels[~is_test]
    optimizer = torch.optim.Adam(net.parameters(), lr=2e-3)
    for _ in range(epochs):
        net.train()
        losses = []
        for batch in torch.randperm(len(train_images)).split(64):
            loss = nn.functional.cross_entropy(net(train_images[batch]), train_labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        with torch.no_grad():
            is_right = net.eval()(images[is_test]).argmax(1) == labels[is_test]
        yield statistics.mean(losses), is_right.float().mean().item()
