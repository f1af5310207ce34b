"""Cross-entropy under `lean`: the same bits, and no second tensor the size of the logits."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fusedlab
from fusedlab.recompute import loss as chunked
from tests.recompute.oracle import assert_exact, assert_same

ROWS, CLASSES = 257, 1501  # a last chunk of one row, and rows that are not aligned


@pytest.fixture(autouse=True)
def _small_logits_count(monkeypatch):
    monkeypatch.setattr(chunked, "MIN_BYTES", 0)


def problem(rows=ROWS, classes=CLASSES, ignored=-100, device="cpu"):
    labels = torch.randint(classes, (rows,), device=device)
    labels[::7] = ignored
    return nn.Linear(4, classes, device=device), torch.randn(rows, 4, device=device), labels


def is_chunked(loss):
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each]
    return any("Chunked" in node.name() for node in nodes)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "upcast", "autocast"])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("weights", ["none", "more than rows", "fewer than rows"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_option_gives_the_same_bits(reduction, weights, smoothing, precision):
    classes, ignored = (101, 3) if weights == "fewer than rows" else (301, -100)
    head, hidden, labels = problem(classes=classes, ignored=ignored)
    dtype = torch.bfloat16 if precision in ("bfloat16", "upcast") else torch.float32
    weight = None if weights == "none" else torch.rand(classes)
    weight = weight.bfloat16() if weight is not None and precision == "bfloat16" else weight
    criterion = nn.CrossEntropyLoss(weight, None, ignored, None, reduction, smoothing)
    losses = []

    def forward(head):
        with torch.autocast("cpu", enabled=precision == "autocast"):
            logits = head(hidden.to(dtype))
            losses.append(criterion(logits.float() if precision == "upcast" else logits, labels))
        return losses[-1]

    assert_exact(head.to(dtype), forward)
    assert list(map(is_chunked, losses)) == [False, True]


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "reduction": "none"}])
@pytest.mark.parametrize(("keeps_logits", "limit"), [(True, 2.3), (False, 1.3)])
@pytest.mark.parametrize("tool", [fusedlab.measure, fusedlab.estimate])
@pytest.mark.parametrize("budget", [None, 0])
def test_the_peak_in_logits(budget, tool, keeps_logits, limit, options):
    head, hidden, labels = problem(512, 4096)
    weight = torch.rand(4096) if options else None

    def step():
        with fusedlab.lean(budget):
            logits = head(hidden)
            loss = F.cross_entropy(logits, labels, weight, **options).sum()
            if not keeps_logits:
                del logits
        loss.backward()
        head.zero_grad()

    assert limit - 0.3 < tool(step).peak_bytes / (512 * 4096 * 4) <= limit


def twice(loss, logits, leaves):
    first = torch.autograd.grad(loss, leaves, retain_graph=True)
    return first, torch.autograd.grad(loss, leaves)


def penalty(loss, logits, leaves):
    slopes = torch.autograd.grad(loss, leaves, create_graph=True)
    return torch.autograd.grad(loss + sum(each.square().sum() for each in slopes), leaves)


def third_derivative(loss, logits, leaves):
    for _ in range(3):
        slopes = torch.autograd.grad(loss, leaves, create_graph=True)
        loss = sum(each.square().sum() for each in slopes)
    return slopes


def batched(loss, logits, leaves):
    return torch.autograd.grad(loss, leaves, torch.arange(3.0), is_grads_batched=True)


def kept(loss, logits, leaves):
    return torch.autograd.grad(loss, leaves), logits[0]


def written(loss, logits, leaves):
    logits[0].mul_(2).detach().numpy()[0] = 5
    return kept(loss, logits, leaves)


def dropped(loss, logits, leaves):
    logits.clear()
    return twice(loss, logits, leaves)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("use", [twice, penalty, third_derivative, batched, kept, written, dropped])
def test_whatever_follows_the_loss_is_as_in_stock(use, smoothing):
    head, hidden, labels = problem(64, 50)

    def results(block):
        with block():
            logits = [head(hidden)]
            loss = F.cross_entropy(logits[0], labels, label_smoothing=smoothing)
        assert is_chunked(loss) == (block is fusedlab.lean)
        return use(loss, logits, list(head.parameters()))

    assert_same(results(fusedlab.lean), results(nullcontext))


LOSSES = {
    "two losses": lambda z, y: F.cross_entropy(z, y) + F.cross_entropy(z, y.flip(0)),
    "saved by another node": lambda z, y: F.cross_entropy(z := z.tanh(), y) + z.logsumexp(1).sum(),
    "some rows": lambda z, y: F.cross_entropy(z[3:], y[3:]) + F.cross_entropy(z[:-3], y[3:]),
    "all ignored": lambda z, y: F.cross_entropy(z, torch.full_like(y, -100)),
    "masked classes": lambda z, y: F.cross_entropy(z.masked_fill(z > 1, -torch.inf), y, None),
    "probabilities": lambda z, y: F.cross_entropy(z, z.detach().flip(0).softmax(1)),
    "classes in the middle": lambda z, y: F.cross_entropy(z.t()[None], y[None]),
    "strided": lambda z, y: F.cross_entropy(z[::2], y[::2]),
    "by keyword": lambda z, y: F.cross_entropy(input=z, target=y),
}


@pytest.mark.parametrize("name", LOSSES)
def test_other_shapes_of_the_loss(name, device):
    head, hidden, labels = problem(device=device)
    assert_exact(head, lambda head: LOSSES[name](head(hidden), labels))


def test_errors_are_pytorchs_own():
    head, hidden, labels = problem()
    with fusedlab.lean():
        with pytest.raises(IndexError, match=f"Target {CLASSES} is out of bounds"):
            F.cross_entropy(head(hidden), torch.full_like(labels, CLASSES))
        with pytest.raises(ValueError, match="batch_size"):
            F.cross_entropy(head(hidden), labels[1:])
        loss = F.cross_entropy(head(hidden), labels)
    labels[0] = 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
