"""Random programs that compute, let go of tensors, and write to the rest in every way there is."""

import random
import threading
from contextlib import nullcontext

import torch
from torch.nn import functional as F
from torch.utils.dlpack import from_dlpack, to_dlpack

ROWS, WIDTH = 24, 8


def on_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def quietly(work):
    with torch.no_grad():
        work()


def behind_every_mode(work):
    with torch._C.DisableTorchFunction():
        work()


class WritesUndeclared(torch.autograd.Function):
    """Like a compiled extension, it writes through a pointer and tells no one."""

    @staticmethod
    def forward(ctx, x):
        y = x.clone()
        behind_every_mode(lambda: x.data.mul_(0.5))
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad


def attention(x, y, **options):
    x, y = x[None, None], y[None, None].to(x)
    return F.scaled_dot_product_attention(x, y, y, **options)[0, 0]


# Each takes the weights and two tensors.
COSTLY = [
    lambda w, x, y: F.linear(x.to(w["matrix"].dtype), w["matrix"], w["shift"]),
    lambda w, x, y: (x.to(w["matrix"].dtype).reshape(4, -1, WIDTH) @ w["matrix"]).flatten(0, 1),
    lambda w, x, y: x.cumsum(-1),
    lambda w, x, y: F.linear(x.float().reshape(4, -1, WIDTH).transpose(0, 1), w["matrix"]).flatten(
        0, 1
    ),
    lambda w, x, y: (w["input"].reshape(4, -1, WIDTH).transpose(0, 1) @ w["matrix"]).flatten(0, 1),
    lambda w, x, y: F.linear(x.to(w["matrix"].dtype), w["matrix"]).tanh() @ w["matrix"].t(),
    lambda w, x, y: F.conv1d(x.float().t(), w["matrix"][..., None], w["shift"]).t(),
    lambda w, x, y: torch.einsum("ij,kj,kl->il", x, y.to(x), x).sigmoid(),
    lambda w, x, y: attention(x, y, is_causal=True),
    lambda w, x, y: attention(x, y, dropout_p=0.25),
    lambda w, x, y: attention(x, y, attn_mask=torch.ones(ROWS, ROWS).tril(2) > 0),
    lambda w, x, y: x / (x.square().mean(-1, keepdim=True) + 1),
]
CHEAP = [
    lambda w, x, y: x.softmax(-1),
    lambda w, x, y: F.max_pool1d(x, 3, 1, 1),
    lambda w, x, y: x[torch.arange(2 * ROWS) % ROWS].sin()[ROWS:],
    lambda w, x, y: (x[::2] + 1).repeat(2, 1),
    lambda w, x, y: (x.reshape(2, 3, 4, -1).transpose(1, 2) @ w["matrix"].to(x)).flatten(0, 2),
    lambda w, x, y: F.gelu(x),
    lambda w, x, y: F.silu(x),
    lambda w, x, y: x.relu(),
    lambda w, x, y: x.tanh(),
    lambda w, x, y: x * y,
    lambda w, x, y: x + y,
    lambda w, x, y: 1 - x * w["scale"],
    lambda w, x, y: x * y[:1].sigmoid(),
    lambda w, x, y: x.t().contiguous().t(),
    lambda w, x, y: x.bfloat16().float(),
    lambda w, x, y: torch.where(y > 0, x, 0.5),
    lambda w, x, y: torch.cat([x[:, :4], y[:, 4:]], 1),
    lambda w, x, y: torch.cat([x, y])[ROWS // 2 : -ROWS // 2].sin(),
    lambda w, x, y: F.layer_norm(x, [WIDTH], w["scale"], w["shift"]),
    lambda w, x, y: F.rms_norm(x, [WIDTH]),
    lambda w, x, y: F.batch_norm(x, w["mean"], w["variance"], w["scale"], w["shift"], True),
    lambda w, x, y: F.batch_norm(x, w["mean"], w["variance"], w["scale"], w["shift"], False),
    lambda w, x, y: F.dropout(x, 0.25),
    lambda w, x, y: F.silu(x * 2, inplace=True),
    lambda w, x, y: (x * 2).add_(y).relu_(),
    lambda w, x, y: x[:],
    lambda w, x, y: x.detach(),
    lambda w, x, y: x.data,
    lambda w, x, y: WritesUndeclared.apply(x),
]
RECORDED_WRITES = [
    lambda x, y: x.relu_(),
    lambda x, y: x.add_(y),
    lambda x, y: x.mul_(y),
    lambda x, y: x[:, :3].tanh_(),
    lambda x, y: x[1:].add_(x[:1]),
    lambda x, y: F.hardtanh(x, inplace=True),
    lambda x, y: F.dropout(x, 0.25, inplace=True),
    lambda x, y: x.__setitem__(0, 1.0),
]
HIDDEN_WRITES = [
    lambda x: quietly(lambda: x.mul_(0.5)),
    lambda x: x.detach()[0].add_(1),
    lambda x: x.detach()[(0,) * x.dim()].add_(1),
    lambda x: x.data.mul_(0.5),
    lambda x: x.detach().view(torch.int16).numpy().fill(0) if x.stride(-1) == 1 else None,
    lambda x: torch.from_dlpack(x.detach()).mul_(0.5),
    lambda x: from_dlpack(to_dlpack(x.detach())).mul_(0.5),
    lambda x: setattr(x, "data", x.data.sign()),
    lambda x: on_a_thread(lambda: setattr(x, "data", x.detach() * 0.5)),
    lambda x: on_a_thread(lambda: x.data.mul_(0.5)),
    lambda x: behind_every_mode(lambda: x.data.mul_(0.5)),
    lambda x: x.detach().unsafe_chunk(2)[0].mul_(0.5),
    lambda x: on_a_thread(lambda: x.detach().mul_(0.5)),
    lambda x: behind_every_mode(lambda: x.detach().mul_(0.5)),
    lambda x: quietly(lambda: torch.mul(x, 0.5, out=x)),
]


def outcome(seed, block, costly):
    """The kind of error that a program ends in or all that it computed, and the block's report."""
    choices = random.Random(seed)
    torch.manual_seed(seed)
    weights = {"matrix": torch.randn(WIDTH, WIDTH) / 3, "input": torch.randn(ROWS, WIDTH)}
    weights |= {name: torch.randn(WIDTH) for name in ("scale", "shift")}
    leaves = [leaf.requires_grad_() for leaf in weights.values()]
    weights |= {"mean": torch.zeros(WIDTH), "variance": torch.ones(WIDTH)}
    precision = torch.autocast("cpu") if choices.random() < 0.2 else nullcontext()
    report = None
    try:
        with block() as report, precision:
            loss, kept = _forward(choices, weights, costly)
        while choices.random() < 0.4:
            choices.choice(HIDDEN_WRITES)(choices.choice([*kept, *weights.values()]))
        results = _backward(choices, loss, leaves)
    except RuntimeError as error:
        return str(error).partition(":")[0][:80], report
    return [loss, results, kept, weights], report


def _forward(choices, weights, costly):
    live = [COSTLY[0](weights, weights["input"], None)]
    loss = 0

    def pick():
        return live[-1] if choices.random() < 0.6 else choices.choice(live)

    for _ in range(choices.randint(4, 20)):
        roll = choices.random()
        if roll < 0.88:
            live.append(choices.choice(COSTLY if roll < costly else CHEAP)(weights, pick(), pick()))
        elif roll < 0.94:
            choices.choice(RECORDED_WRITES)(pick(), pick())
        else:
            choices.choice(HIDDEN_WRITES)(choices.choice([*live, *weights.values()]))
        if choices.random() < 0.3:
            loss = loss + (pick() * weights["scale"]).sum()
        while len(live) > 1 and choices.random() < 0.35:
            del live[choices.randrange(len(live) - 1)]
    loss = loss + (live[-1] * weights["scale"]).sum()
    return loss, [each for each in live if choices.random() < 0.3]


def _backward(choices, loss, leaves):
    wanted = choices.sample(leaves, choices.randint(1, len(leaves)))
    twice, higher = choices.random() < 0.3, choices.random() < 0.2
    options = {"allow_unused": True, "materialize_grads": True}
    first = torch.autograd.grad(loss, wanted, None, twice or higher, higher, **options)
    if higher:
        loss = loss + sum(each.square().sum() for each in first)
    return first, torch.autograd.grad(loss, leaves, **options) if twice or higher else None
