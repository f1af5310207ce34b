"""Stock PyTorch as the judge of `lean`, down to the last bit."""

import copy
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fusedlab
from fusedlab.functional import act_dropout


class OurMasks(TorchDispatchMode):
    """Stock dropout draws the mask that `lean` would draw. All else about it stays stock."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not torch.ops.aten.bernoulli_.float:
            return func(*args, **(kwargs or {}))
        noise, keep, *_ = (*args, 0.5)
        with torch._C.DisableTorchFunction():
            return noise.copy_(act_dropout(torch.ones_like(noise), "identity", 1 - keep) != 0)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, check_stride=True)


def run(model, forward, block, masks=nullcontext):
    """All that one step of a copy of the model leaves behind, and what the block yielded."""
    model = copy.deepcopy(model)
    torch.manual_seed(1)
    with masks(), block() as report:
        output = forward(model)
    (output.float() * torch.randn(output.shape, device=output.device)).sum().backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    return (output, gradients, dict(model.named_buffers())), report


def assert_exact(model, forward, with_dropout=False):
    """Returns the report."""
    masks = OurMasks if with_dropout else nullcontext
    expected, _ = run(model, forward, nullcontext, masks)
    got, report = run(model, forward, fusedlab.lean, masks)
    assert_same(got, expected)
    return report
