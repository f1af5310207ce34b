"""A budget is met where it can be, and changes no bit."""

import copy
import gc
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusedlab
from fusedlab.observe import internals
from tests.recompute.oracle import assert_exact, assert_same, run

ROWS, WIDTH = 512, 32
LAYER_BYTES = ROWS * WIDTH * 4
least = partial(fusedlab.lean, budget=0)


def mlp(depth=12, width=WIDTH):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


def transformer(depth=4, p=0.1):
    def layer():
        return nn.TransformerEncoderLayer(WIDTH, 2, 128, p, "gelu", batch_first=True)

    return nn.Sequential(*(layer() for _ in range(depth)))


@pytest.fixture
def x():
    return torch.randn(ROWS, WIDTH)


def attention(x, **options):
    heads = x.reshape(2, 2, -1, WIDTH)
    return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), **options)


def math_attention(x, w):
    with sdpa_kernel(SDPBackend.MATH):
        return attention(x)


def image(x):
    return x.view(2, WIDTH, 16, 16)


# Each takes an activation and a square weight. The key begins with the name in the report.
CALLS = {
    "linear": lambda x, w: F.linear(x.view(4, -1, WIDTH), w, w[0]),
    "linear strided": lambda x, w: F.linear(x.view(4, -1, WIDTH).transpose(0, 1), w, w[0]),
    "linear frozen": lambda x, w: F.linear(x, w.detach()),
    "matmul": lambda x, w: x.view(4, -1, WIDTH).transpose(0, 1) @ w,
    "mm": lambda x, w: x.mm(w),
    "bmm": lambda x, w: x.view(4, -1, WIDTH).bmm(w.expand(4, -1, -1)),
    "addmm": lambda x, w: torch.addmm(w[0], x, w, alpha=0.5),
    "baddbmm": lambda x, w: torch.baddbmm(x[None], x[None], w[None], beta=0.5),
    "einsum": lambda x, w: torch.einsum("ij,kj->ik", x, w.t()),
    "conv1d": lambda x, w: F.conv1d(x.t(), w[..., None]),
    "conv2d": lambda x, w: F.conv2d(image(x), w.view(WIDTH, 8, 2, 2), w[0], 1, "valid", 1, 4),
    "conv3d": lambda x, w: F.conv3d(image(x)[:, :, None], w[..., None, None, None]),
    "conv_transpose2d": lambda x, w: F.conv_transpose2d(image(x), w.view(WIDTH, 8, 2, 2), None, 2),
    "scaled_dot_product_attention": lambda x, w: attention(x, is_causal=True),
    "scaled_dot_product_attention dropout": lambda x, w: attention(x, dropout_p=0.3),
    "scaled_dot_product_attention math": math_attention,
    "scaled_dot_product_attention mask": lambda x, w: attention(
        x, attn_mask=~torch.ones(128, 128, dtype=torch.bool, device=x.device).triu(3)
    ),
    "embedding": lambda x, w: F.embedding(torch.arange(ROWS, device=x.device) % WIDTH, w),
    "mean": lambda x, w: x.view(2, -1, WIDTH).mean(0),
    "unfold": lambda x, w: F.unfold(image(x), 2, stride=2),
    "adaptive_avg_pool2d": lambda x, w: F.adaptive_avg_pool2d(image(x), 12),
}


@pytest.mark.parametrize("precision", ["float32", "autocast", "bfloat16"])
@pytest.mark.parametrize("name", CALLS)
def test_a_costly_call_is_recomputed_exactly(name, precision, x, device):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    model, x = nn.Linear(WIDTH, WIDTH).to(device, dtype), x.to(device, dtype)

    def forward(model):
        with torch.autocast(device, torch.bfloat16, enabled=precision == "autocast"):
            hidden = model(x).cumsum(-1).to(dtype).tanh()  # which no step leads to
            result = CALLS[name](hidden, model.weight).sin().sum()
            return result + (hidden.repeat(8, 1) @ model.weight).sin().sum()

    report = assert_exact(model, forward, budget=0)
    if device == "cpu":  # elsewhere a fused kernel may draw the mask
        assert {name.split()[0], f"{name.split()[0]} (inside)"} & set(report.freed)


def test_with_room_to_spare_it_frees_what_plain_lean_does(x):
    model = transformer()
    plain, roomy = (
        assert_exact(model, lambda model: model(x.view(8, -1, WIDTH)), budget)
        for budget in (None, "1GiB")
    )
    assert (roomy.freed_bytes, roomy.held_bytes) == (plain.freed_bytes, plain.held_bytes)
    assert "within the budget of 1" in repr(roomy)


def step(model, x, block):
    with block() as report:
        loss = model(x).square().mean()
    loss.backward()
    model.zero_grad()
    return report


def test_a_smaller_budget_holds_less_and_recomputes_more(x):
    model, x = transformer(6), x.view(8, -1, WIDTH)
    most = step(model, x, fusedlab.lean).held_bytes
    flops = []
    for share in (1.2, 0.8, 0.65, 0.5):
        block = partial(fusedlab.lean, int(share * most))
        with FlopCounterMode(display=False) as counter:
            report = step(model, x, block)
        flops.append(counter.get_total_flops())
        assert report.meets_budget
        assert report.held_bytes > min(share, 1) * most * 0.8
    assert flops == sorted(set(flops))
    for tool in (fusedlab.measure, fusedlab.estimate):
        assert tool(step, model, x, block).saved_bytes == pytest.approx(report.held_bytes, rel=0.1)


def test_measure_counts_an_input_and_its_snapshot_once(x):
    model, reports = mlp(8), []
    measured = fusedlab.measure(lambda: reports.append(step(model, x, least)))
    assert measured.saved_bytes == reports[0].held_bytes


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(n, 8, 3, padding=1), nn.BatchNorm2d(8), nn.LeakyReLU(), nn.Dropout2d(0.2)
            )
            for n in (3, 8, 16)
        )
        self.up = nn.ConvTranspose2d(8, 8, 2, 2)

    def forward(self, x):
        skip = self.blocks[0](x)
        low = self.blocks[1](F.max_pool2d(skip, 2))
        return self.blocks[2](torch.cat([self.up(low), skip], 1))


@pytest.mark.parametrize(
    ("make", "shape"), [(UNet, (2, 3, 16, 16)), (partial(transformer, 2), (4, 12, WIDTH))]
)
def test_what_budget_0_meets_is_met(make, shape):
    model, x = make(), torch.randn(shape)
    low, high = (step(model, x, block).held_bytes for block in (least, fusedlab.lean))
    for share in (0, 0.1, 0.3, 0.6):
        budget = int(low + share * (high - low))
        report = assert_exact(model, lambda model: model(x).square().mean(), budget)
        assert report.meets_budget
        assert report.held == step(model, x, partial(fusedlab.lean, budget)).held


def gathered(model, x):
    """As in a graph net. Each part of the join is computed from a private copy of the nodes."""
    edges = torch.arange(16 * len(x)) % len(x)
    for layer in model:
        x = x + (torch.cat([x[edges], x[edges.flip(0)]]) @ layer[0].weight).mean(0)
    return x


def with_shortcuts(model, x):
    """On one thread, a 1x1 convolution asks for a writable pointer to its input."""
    x = image(x)
    for layer in model:
        weight = layer[0].weight[..., None, None]
        x = x.cumsum(1)
        x = F.conv2d(F.conv2d(x, weight).tanh(), weight).sin() + F.conv2d(x, weight)
    return x


def with_skips(model, x):
    skips = [x := layer(x) for layer in model]
    for layer in model:
        x = torch.cat([x, skips.pop().sin()]).sin().view(2, -1, WIDTH).mean(0) @ layer[0].weight
    return x


@pytest.mark.parametrize("budget", [None, 0, 12 * LAYER_BYTES])
@pytest.mark.parametrize("forward", [gathered, with_shortcuts, with_skips])
def test_the_report_and_measure_count_what_is_alive(forward, budget, x):
    model = mlp(6)

    def run_forward():
        with fusedlab.lean(budget) as report:
            return forward(model, x.clone()).sum(), report

    with torch.profiler.profile(profile_memory=True) as profile:
        _loss, report = run_forward()
    events = profile.profiler.kineto_results.events()
    alive = sum(event.nbytes() for event in events if event.name() == "[memory]")
    assert report.held_bytes == pytest.approx(alive, rel=0.01)
    measured = fusedlab.measure(lambda: run_forward()[0].backward())
    assert measured.saved_bytes == pytest.approx(alive, rel=0.01)
    assert_exact(model, lambda model: forward(model, x), budget)


def test_a_kernel_that_asks_for_a_writable_pointer_leaves_no_second_copy(x):
    assert "lean" not in assert_exact(mlp(6), lambda model: with_shortcuts(model, x), 0).held


def test_a_long_run_of_calls_that_save_their_input_can_all_be_recomputed(x):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU()) for _ in range(30)))
    assert "not cheap to recompute" not in repr(step(model, x, least))


@pytest.mark.parametrize("autocast", [False, True])
def test_grouped_experts_are_recomputed_exactly(autocast, x):
    def forward(model):
        hidden, ends = x, torch.tensor([100, ROWS], dtype=torch.int32)
        with torch.autocast("cpu", enabled=autocast):
            for weight in model:
                hidden = F.grouped_mm(hidden, weight, offs=ends).sin()
        return hidden

    experts = nn.ParameterList(torch.randn(2, WIDTH, WIDTH) for _ in range(6))
    assert "_grouped_mm" in assert_exact(experts, forward, budget=0).freed or autocast


def test_a_budget_far_below_the_least_peak_does_not_raise_it(x):
    model = mlp(100)
    report = step(model, x, partial(fusedlab.lean, 4 * LAYER_BYTES))
    assert not report.meets_budget
    assert report.held_bytes >= 0.9 * step(model, x, least).held_bytes


def test_the_cheapest_for_each_byte_goes_first(x):
    model = nn.Sequential(nn.Linear(WIDTH, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh())
    model.append(nn.Linear(256, 1))
    block = partial(fusedlab.lean, 10 * LAYER_BYTES)  # one of the two tanh has to go
    with FlopCounterMode(display=False) as stock:
        step(model, x, nullcontext)
    with FlopCounterMode(display=False) as lean:
        assert step(model, x, block).meets_budget
    assert lean.get_total_flops() - stock.get_total_flops() == 2 * ROWS * WIDTH * 256


def test_the_least_peak_is_no_higher_than_with_checkpoints(x):
    model, x = transformer(), x.view(8, -1, WIDTH)

    def checkpointed(x):
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    checkpointed.zero_grad = model.zero_grad
    rival = fusedlab.measure(step, checkpointed, x, nullcontext).peak_bytes
    assert fusedlab.measure(step, model, x, least).peak_bytes <= rival


def test_a_chain_peaks_near_the_square_root_of_its_length(x):
    model = mlp(100)
    assert fusedlab.measure(step, model, x, least).peak_bytes < 32 * LAYER_BYTES
    first, second = (step(model, x, partial(fusedlab.lean, 1000)) for _ in range(2))
    assert first.held_bytes == step(model, x, least).held_bytes
    assert (first.held, first.meets_budget) == (second.held, False)
    assert "was not met. budget=0 may hold less" in repr(first)


def test_planning_grows_in_proportion_to_the_calls_and_needs_no_deep_stack():
    def calls(depth, share):
        model, x, count = mlp(depth, 8), torch.randn(64, 8), 0

        def profile(*_):
            nonlocal count
            count += 1

        sys.setprofile(profile)
        try:
            step(model, x, partial(fusedlab.lean, int(share * depth * x.nbytes)))
        finally:
            sys.setprofile(None)
        return count

    for share in (0, 0.5):
        assert calls(200, share) < 12 * calls(20, share)


def optimizer_step(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step()  # it bumps no version
    model.zero_grad()


WRITES = {
    "data": lambda model: [each.data.mul_(0.5) for each in model.parameters()],
    "numpy": lambda model: [each.detach().numpy().fill(0.1) for each in model.parameters()],
    "assignment": lambda model: [
        setattr(each, "data", each.data * 2) for each in model.parameters()
    ],
    "bias": lambda model: [layer[0].bias.detach().add_(1) for layer in model],
    "first weight": lambda model: model[0][0].weight.detach().add_(1),  # no node has saved it
    "optimizer": optimizer_step,
}


@pytest.mark.parametrize("where", ["in the block", "after it"])
@pytest.mark.parametrize("write", WRITES)
def test_weights_may_change_before_backward_as_in_stock(write, where, x):
    start = mlp()

    def gradients(block):
        model = copy.deepcopy(start)
        with block():
            hidden = model(x)
            if where == "in the block":
                WRITES[write](model)
            loss = model[1:](hidden).sum()
        if where == "after it":
            WRITES[write](model)
        try:
            return torch.autograd.grad(loss, list(model.parameters())), model.state_dict()
        except RuntimeError as error:
            return torch.tensor("modified by an inplace" in str(error))

    assert_same(gradients(least), gradients(nullcontext))


def test_weights_are_never_copied_or_moved_in_a_usual_loop(x):
    model = mlp()
    optimizer, context = torch.optim.AdamW(model.parameters()), least()
    addresses = [internals.address_of(each) for each in model.parameters()]
    for _ in range(2):
        losses = []
        for _ in range(2):  # the second pass finds the first one's snapshots
            with context:
                losses.append(model(x).sum())
        sum(losses).backward()
        optimizer.step()
    assert [internals.address_of(each) for each in model.parameters()] == addresses


def test_a_stale_cast_in_autocasts_cache_is_read_again(x):
    def forward(model):
        with torch.autocast("cpu"):
            model(x)
            for each in model.parameters():
                each.data.mul_(2)
            return model(x)

    assert "tanh" in assert_exact(mlp(), forward, budget=0).freed


def test_under_autocast_it_frees_what_is_smaller_than_the_cast_weights():
    def forward(model):
        with torch.autocast("cpu"):
            return model(torch.randn(16, WIDTH))

    assert assert_exact(mlp(), forward, budget=0).freed["tanh"] >= 6 * 16 * WIDTH * 2


def test_double_backward_and_a_retained_graph(x):
    x = x.view(8, -1, WIDTH).requires_grad_()

    def forward(model):
        y = model(x)
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        y.sum().backward(retain_graph=True)
        return y + slope.square()

    assert_exact(transformer(3), forward, budget=0)


def test_tensors_that_the_program_keeps_are_sources_and_may_be_written(x):
    def forward(model):
        hidden, kept = x, []
        for layer in model:
            hidden = layer(hidden)
            kept.append(hidden := hidden + layer(hidden))
        return hidden, kept

    def gradients(block):
        with block() as report:
            result, kept = forward(model)
        for each in kept:
            each.data.mul_(0.5)
        return torch.autograd.grad(result.sum(), list(model.parameters())), report

    model = mlp(6)
    (got, report), (expected, _) = gradients(least), gradients(nullcontext)
    assert_same(got, expected)
    assert report.freed["tanh"] >= 6 * LAYER_BYTES


def test_a_whole_loop_in_one_block_leaks_nothing_without_the_garbage_collector(x):
    model = mlp(6)

    def loop(steps, budget, backward):
        with fusedlab.lean(budget):
            for _ in range(steps):
                loss = model(x).sum()
                if backward:
                    torch.autograd.grad(loss, model[0][0].weight)

    gc.disable()
    try:
        for options in ((0, True), (0, False), ("1GiB", False)):
            few, many = (fusedlab.measure(loop, steps, *options).peak_bytes for steps in (3, 12))
            assert many < few + LAYER_BYTES
    finally:
        gc.enable()


def on_a_rank(rank, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    def train(wrap, block):
        torch.manual_seed(0)
        model = wrap(transformer(3))
        optimizer, held = torch.optim.SGD(model.parameters(), 0.1), []
        torch.manual_seed(rank)
        for _ in range(3):
            with block() as report:
                loss = model(torch.randn(4, 32, WIDTH)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            held.append(report and report.held)
        return [getattr(each, "to_local", each.detach)() for each in model.parameters()], held

    distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for wrap in (nn.parallel.DistributedDataParallel, sharded):
        (got, held), (expected, _) = train(wrap, least), train(wrap, nullcontext)
        assert_same(got, expected)
        plans = [None, None]
        distributed.all_gather_object(plans, held)
        assert plans == [[held[0]] * 3] * 2
        _, plain = train(wrap, fusedlab.lean)
        assert sum(held[0].values()) < sum(plain[0].values())
        if wrap is sharded:  # no snapshot has kept a weight that FSDP freed
            assert held[0]["linear"] == plain[0]["linear"]
    distributed.destroy_process_group()


def test_ddp_and_fsdp2_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(on_a_rank, (f"file://{tmp_path}/store",), nprocs=2)


@pytest.mark.parametrize(
    ("budget", "nbytes"),
    [("2GiB", 2**31), ("1.5 MB", 1_500_000), ("3kib", 3072), ("0", 0), (2e9, 2 * 10**9), (7, 7)],
)
def test_ways_to_write_a_budget(budget, nbytes):
    with fusedlab.lean(budget) as report:
        assert report.budget == nbytes


@pytest.mark.parametrize(
    "budget", [-1, "-1GiB", "lots", "2GiBs", "", 0.5, float("nan"), float("inf"), True, [1], b"1"]
)
def test_a_bad_budget_is_refused_by_name(budget):
    with pytest.raises((TypeError, ValueError), match="budget must be a number of bytes"):
        fusedlab.lean(budget)


def test_one_object_serves_every_step_nested_and_as_a_decorator(x):
    model, context = mlp(), least()
    expected, _ = run(model, lambda model: model(x), nullcontext)
    reports = []
    for _ in range(2):
        got, report = run(model, lambda model: model(x), lambda: context)
        assert_same(got, expected)
        reports.append(report)
    assert reports[0] is not reports[1]
    assert reports[0].freed == reports[1].freed != {}

    @context
    def forward(model):
        """Its own."""
        with context:
            hidden = model[:2](x)
        return model[2:](hidden)

    assert_same(run(model, forward, nullcontext)[0], expected)
    assert fusedlab.measure(forward, model).saved_bytes < 9 * LAYER_BYTES
    assert (forward.__doc__, internals.mode_stack()) == ("Its own.", [])


def test_a_decorator_that_would_do_nothing_is_refused():
    with pytest.raises(TypeError, match="needs its brackets"):
        fusedlab.lean(mlp)
    with pytest.raises(TypeError, match="use `with` inside"):
        fusedlab.lean()(lambda: (yield))
