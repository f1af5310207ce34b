"""Correct programs, many of which write to something that was saved."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import fusedlab


def small_net():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.utils.spectral_norm(nn.Conv2d(4, 4, 1)),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.RReLU(),
        fusedlab.nn.ReLUDropout(0.1, inplace=True),
        nn.Flatten(),
        nn.Linear(64, 3),
    )


def train(run=lambda net, x: net(x), **options):
    net = small_net()
    optimizer = torch.optim.AdamW(net.parameters(), **options)
    average = torch.optim.swa_utils.AveragedModel(nn.Linear(2, 2))
    for _ in range(3):
        optimizer.zero_grad()
        logits = [run(net, torch.randn(4, 2, 4, 4, requires_grad=True)) for _ in range(2)]
        sum(F.cross_entropy(each, torch.randint(3, (4,))) for each in logits).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        average.update_parameters(nn.Linear(2, 2))


def under(hooks):
    def run(net, x):
        with hooks():
            return net(x)

    return run


def checkpointed_batch_norm(reentrant):
    net = small_net()[:3]
    for _ in range(2):
        x = torch.randn(4, 2, 4, 4, requires_grad=True)
        (checkpoint(net, x, use_reentrant=reentrant).sum() + net(x).sum()).backward()


def first_layer_weight_is_not_needed():
    conv = nn.Conv2d(1, 1, 1)
    loss = conv(torch.randn(1, 1, 2, 2)).sum()
    conv.weight.data.add_(1)
    loss.backward()


def only_another_gradient_is_asked_for():
    layer = nn.Linear(2, 2)
    loss = layer(torch.randn(2, 2, requires_grad=True)).sum()
    layer.weight.data.add_(1)
    torch.autograd.grad(loss, layer.weight)


def write_changes_no_value():
    y = torch.randn(3, requires_grad=True).sigmoid()
    y.data.clamp_(0, 1)
    y.sum().backward()


def weights_are_clipped_after_the_step():
    layer, buffer = nn.Linear(2, 2), np.zeros((2, 2), dtype=np.float32)
    for step in range(3):
        buffer[:] = step
        layer(layer(torch.from_numpy(buffer))).sum().backward()
        layer.weight.data.clamp_(-0.01, 0.01)


class ShapeOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.scratch = x, WORKSPACE
        return x.sum()

    @staticmethod
    def backward(ctx, gradient):
        ctx.scratch.fill_(1)
        return torch.ones_like(ctx.x).view(ctx.x.shape) * gradient * ctx.scratch


WORKSPACE = torch.zeros(3)


def ctx_attributes_whose_values_are_not_read():
    x = torch.randn(3, requires_grad=True) * 1
    first, second = ShapeOnly.apply(x), ShapeOnly.apply(x)
    x += 1
    (first + second).backward()


class Undeclared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.mul_(3)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 3


def only_the_output_of_an_undeclared_write_is_used():
    x = torch.randn(3, requires_grad=True) * 1
    y = Undeclared.apply(x)
    print(x.mean())
    y.sum().backward()


def gradient_penalty():
    net, x = small_net()[:3], torch.randn(4, 2, 4, 4, requires_grad=True)
    (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
    slope.norm().backward()


def transforms():
    x = torch.randn(3)
    torch.func.vmap(torch.func.grad(lambda t: t.sin().mul_(2)))(x)
    torch.func.hessian(lambda t: t.exp().sum())(x)
    torch.autograd.functional.jacobian(torch.sin, x, vectorize=True)


def unusual_tensors():
    nn.Embedding(4, 2, sparse=True)(torch.tensor([1])).sum().backward()
    torch.fft.fft(torch.randn(4, requires_grad=True)).conj().pow(2).abs().sum().backward()
    nn.Linear(2, 2, device="meta")(torch.empty(2, 2, device="meta")).relu_().sum().backward()
    torch.randn(0, requires_grad=True).exp().sum().backward()
    rows = [torch.randn(2, 2), torch.randn(3, 2)]
    nested = torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=True)
    nested.sin().values().sum().backward()
    packed = nn.utils.rnn.pack_sequence(rows[::-1])
    nn.LSTM(2, 2)(packed)[0].data.sum().backward()
    lazy = nn.LazyLinear(2)
    copy.deepcopy(lazy(torch.randn(1, 3)).detach())
    with torch.inference_mode():
        lazy(torch.randn(1, 3)).relu_()


def loader_with_workers():
    layer = nn.Linear(2, 1)
    for (batch,) in DataLoader(TensorDataset(torch.randn(8, 2)), batch_size=4, num_workers=1):
        layer(batch).sum().backward()


def compiled_training():
    net = torch.compile(small_net()[:3], backend="aot_eager", fullgraph=True)
    for _ in range(2):
        sum(net(torch.randn(4, 2, 4, 4)).sum() for _ in range(2)).backward()


def lossy():
    return saved_tensors_hooks(lambda t: (t.dtype, t.detach().half()), lambda p: p[1].to(p[0]))


PROGRAMS = {
    "for-loop": lambda: train(foreach=False),
    "foreach": lambda: train(foreach=True),
    "fused": lambda: train(fused=True),
    "autocast": lambda: train(under(lambda: torch.autocast("cpu"))),
    "save_on_cpu": lambda: train(under(save_on_cpu)),
    "lossy hooks": lambda: train(under(lossy)),
    "reentrant": lambda: checkpointed_batch_norm(True),
    "non-reentrant": lambda: checkpointed_batch_norm(False),
} | {
    program.__name__: program
    for program in (
        first_layer_weight_is_not_needed,
        only_another_gradient_is_asked_for,
        write_changes_no_value,
        weights_are_clipped_after_the_step,
        ctx_attributes_whose_values_are_not_read,
        only_the_output_of_an_undeclared_write_is_used,
        gradient_penalty,
        transforms,
        unusual_tensors,
        loader_with_workers,
        compiled_training,
    )
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_correct_code_is_clean(name):
    report = fusedlab.explain(PROGRAMS[name])
    assert (report.error, report.findings, report.blind_spots) == (None, [], []), report
