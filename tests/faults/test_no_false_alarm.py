"""Correct programs, many of which write to something that was saved."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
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


def without_rrelu(run):
    """PyTorch gets its gradient wrong under a hook that copies."""
    return lambda net, x: run(net[:5] + net[6:], x)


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


def layers(kind):
    return {
        "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        "LSTM": lambda: Recurrent(nn.LSTM(8, 8, 2, dropout=0.1)),
        "GRU": lambda: Recurrent(nn.GRU(8, 8)),
        "norms": lambda: nn.Sequential(
            *(nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular"), nn.GroupNorm(2, 4)),
            *(nn.BatchNorm1d(4, momentum=None), nn.RReLU(), nn.RMSNorm(8), nn.Dropout1d()),
            *(nn.InstanceNorm1d(4, track_running_stats=True), nn.MaxPool1d(2), nn.PReLU()),
        ),
        "fused": lambda: nn.Sequential(
            nn.Linear(8, 8), fusedlab.nn.ActDropout("gelu", inplace=True), nn.Linear(8, 8)
        ),
    }[kind]()


class Recurrent(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0]


def autocast_checkpoint(net, x):
    with torch.autocast("cpu", enabled=not isinstance(net, Recurrent)):
        return checkpoint(net, x, use_reentrant=True)


def selective(net, x):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return checkpoint(net, x, use_reentrant=False, context_fn=contexts)


WAYS = {
    "plainly": lambda net, x: net(x),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "nested": lambda net, x: checkpoint(WAYS["non-reentrant"], net, x, use_reentrant=False),
    "autocast": autocast_checkpoint,
    "selective": selective,
    "lean": lambda net, x: under(fusedlab.lean)(net, x),
}


def accumulate_and_step(net, run, optimizer=torch.optim.SGD):
    optimizer, scaler = optimizer(net.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
    for _ in range(2):
        optimizer.zero_grad()
        outputs = [run(net, torch.randn(3, 4, 8, requires_grad=True)) for _ in range(2)]
        scaler.scale((outputs[0] + outputs[1]).float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()


def every_optimizer():
    for name in filter(lambda name: name[0].isupper() and name != "Optimizer", torch.optim.__all__):
        table = nn.Embedding(4, 4, sparse=name in ("SparseAdam", "SGD", "Adagrad"))
        optimizer = getattr(torch.optim, name)(table.parameters(), lr=0.1)

        def closure(table=table):
            table.zero_grad()
            loss = table(torch.tensor([1, 2])).square().sum()
            loss.backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)


def distributed():
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        for options in ({}, {"find_unused_parameters": True, "gradient_as_bucket_view": True}):
            net = nn.parallel.DistributedDataParallel(small_net()[:3], **options)
            for _ in range(3):
                net(torch.randn(4, 2, 4, 4)).sum().backward()
    finally:
        torch.distributed.destroy_process_group()


def compiled_in_a_checkpoint():
    net = torch.compile(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()), backend="aot_eager")
    for way in ("reentrant", "non-reentrant"):
        accumulate_and_step(net, WAYS[way])


def second_order():
    net, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.randn(3, 2)
    net[0].weight.register_hook(lambda gradient: gradient * 2)
    net(x).square().sum().backward(create_graph=True)
    torch.autograd.grad(sum(p.grad.square().sum() for p in net.parameters()), net[0].weight)
    net.zero_grad()
    torch.vmap(torch.func.jacrev(net))(x).square().sum().backward()
    torch.vmap(lambda row: torch.zeros_like(row).index_fill(0, torch.tensor(0), 1) * net(row))(
        x
    ).sum().backward()


def scripted_attention():
    scripted, x = torch.jit._script.script(nn.MultiheadAttention(4, 2)), torch.randn(2, 1, 4)
    scripted(x, x, x)[0].sum().backward()


def own_gradient_is_overwritten():
    """Kernels do this to save memory, and it is right while no other branch has the tensor."""
    for finish in (lambda y: y.sin().sum().backward(), lambda y: y.backward(torch.ones(4))):
        finish(Scribbles.apply(torch.randn(4, requires_grad=True)))
        finish(Scribbles.apply(torch.randn(2, 2, requires_grad=True)).view(4) + 1)
        y = torch.randn(4, requires_grad=True) * 1
        y.register_hook(lambda gradient: gradient.mul_(2))
        finish(y)


class Scribbles(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient.mul_(2)


def same_values_in_new_memory():
    weight = torch.randn(3, 3, requires_grad=True)
    loss = (weight * weight).sum()
    weight.data = weight.data.t().contiguous().t()
    loss.backward()


def hooks_that_keep_a_key():
    shelf = []

    def pack(tensor):
        shelf.append(tensor.detach().contiguous().clone())
        return len(shelf) - 1

    train(without_rrelu(under(lambda: saved_tensors_hooks(pack, shelf.__getitem__))))


PROGRAMS = {
    "for-loop": lambda: train(foreach=False),
    "foreach": lambda: train(foreach=True),
    "fused": lambda: train(fused=True),
    "autocast": lambda: train(under(lambda: torch.autocast("cpu"))),
    "save_on_cpu": lambda: train(under(save_on_cpu)),
    "lossy hooks": lambda: train(without_rrelu(under(lossy))),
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
        every_optimizer,
        distributed,
        compiled_in_a_checkpoint,
        second_order,
        scripted_attention,
        own_gradient_is_overwritten,
        same_values_in_new_memory,
        hooks_that_keep_a_key,
    )
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_correct_code_is_clean(name):
    report = fusedlab.explain(PROGRAMS[name])
    assert (report.error, report.findings, report.blind_spots) == (None, [], []), report


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", ["attention", "LSTM", "GRU", "norms", "fused"])
def test_ordinary_layers_are_clean_however_they_run(kind, way):
    report = fusedlab.explain(accumulate_and_step, layers(kind), WAYS[way])
    assert (report.error, report.findings, report.blind_spots) == (None, [], []), report


def test_a_gradient_penalty_through_batch_norm_never_reads_its_statistics():
    def gradient(momentum):
        torch.manual_seed(0)
        critic = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, momentum=momentum), nn.Tanh())
        x = torch.randn(4, 3, requires_grad=True)
        (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
        (slope.square().sum() + critic(x + 1).sum()).backward()
        return critic[0].weight.grad

    assert torch.equal(gradient(0.5), gradient(0.0))
    report = fusedlab.explain(gradient, 0.5)
    assert (report.error, report.findings, report.blind_spots) == (None, [], [])
