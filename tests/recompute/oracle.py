"""Stock PyTorch as the oracle for `lean`, down to the last bit."""

import copy
from contextlib import nullcontext

import torch

import fusedlab


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


def run(model, forward, block):
    """All that one step of a copy of the model leaves behind, and what the block yielded."""
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    with block() as report:
        output = forward(model)
    (output.float() * torch.randn(output.shape, device=output.device)).sum().backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    next_draws = [torch.rand(4, device=each) for each in ("cpu", output.device)]
    return (output, gradients, dict(model.named_buffers()), next_draws), report


def assert_exact(model, forward, budget=None):
    """Returns the report."""
    expected, _ = run(model, forward, nullcontext)
    got, report = run(model, forward, lambda: fusedlab.lean(budget))
    assert_same(got, expected)
    return report
