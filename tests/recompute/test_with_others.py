"""`lean` beside the rest of PyTorch, and beside our other tools."""

import copy
import gc
import itertools
import signal
import threading
from contextlib import nullcontext

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fusedlab
from fusedlab.observe import internals
from tests.recompute.oracle import assert_exact, assert_same, run

ROWS, WIDTH = 512, 32
LAYER_BYTES = ROWS * WIDTH * 4


def mlp(p=0.0, depth=3):
    def block():
        return nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU(), nn.Dropout(p)

    return nn.Sequential(*(layer for _ in range(depth) for layer in block()), nn.Linear(WIDTH, 1))


@pytest.fixture
def x():
    return torch.randn(ROWS, WIDTH, requires_grad=True)


def test_training_converges_step_for_step_as_in_stock():
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.1, "gelu", batch_first=True)
    start = nn.Sequential(nn.Linear(4, 16), layer, nn.Flatten(), nn.BatchNorm1d(96))
    start.extend([nn.SiLU(inplace=True), nn.Linear(96, 2)])
    inputs = torch.randn(32, 6, 4)
    labels = (inputs[:, :, 0].sum(1) > 0).long()

    def train(block):
        torch.manual_seed(0)
        model, losses = copy.deepcopy(start), []
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        for _ in range(25):
            with block():
                loss = F.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses, model.state_dict()

    losses, state = train(fusedlab.lean)
    assert_same((losses, state), train(nullcontext))
    assert losses[-1] < losses[0] / 5


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("where", ["around it", "around backward too", "inside it"])
def test_a_checkpoint_draws_the_same_mask_twice(use_reentrant, where, x):
    model = mlp(p=0.5)

    def gradients(block):
        def region(x):
            with block() if where == "inside it" else nullcontext():
                return model(x)

        def backward():
            model.zero_grad()
            loss.backward()

        torch.manual_seed(0)
        with nullcontext() if where == "inside it" else block():
            loss = checkpoint(region, F.gelu(x * 2), use_reentrant=use_reentrant).sum()
            if where == "around backward too":
                backward()
        if where != "around backward too":
            backward()
        return loss, [each.grad for each in model.parameters()]

    assert_same(gradients(fusedlab.lean), gradients(nullcontext))


def test_hooks_of_the_users_own_get_every_save(x):
    def count(block):
        saves = []
        hooks = torch.autograd.graph.saved_tensors_hooks(saves.append, lambda _: None)
        with hooks, block():
            mlp(p=0.5)(x)
        return len(saves)

    assert count(fusedlab.lean) == count(nullcontext)


def test_double_backward_and_a_retained_graph(x):
    def forward(model):
        y = model(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        y.sum().backward(retain_graph=True)
        return y + slope.square().sum(1, keepdim=True)

    assert_exact(mlp(p=0.2), forward)


@pytest.mark.parametrize("batching", ["vmap", "is_grads_batched"])
def test_many_gradients_at_once(batching, x):
    model, directions = nn.Sequential(mlp(p=0.2)[:5], nn.RMSNorm(WIDTH)), torch.randn(2, *x.shape)

    def gradients(block):
        torch.manual_seed(0)
        with block():
            y = model(x)
        if batching == "vmap":
            return torch.vmap(lambda each: torch.autograd.grad(y, x, each))(directions)
        return torch.autograd.grad(y, x, directions, is_grads_batched=True)

    assert_same(gradients(fusedlab.lean), gradients(nullcontext))


def test_a_retained_graph_holds_no_more_after_backward_than_before(x):
    model = mlp()

    def step():
        with fusedlab.lean():
            loss = model(x).sum()
        torch.autograd.grad(loss, x, retain_graph=True)
        return loss, torch.empty(100 * LAYER_BYTES, dtype=torch.uint8)

    assert fusedlab.measure(step).peak_bytes - 100 * LAYER_BYTES < 3.5 * LAYER_BYTES


def test_distributed_data_parallel(x, tmp_path):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), mlp(p=0.2))
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        results = []
        for block in (nullcontext, fusedlab.lean):
            torch.manual_seed(0)
            parallel = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
            for _ in range(3):  # it rebuilds its buckets after the first
                with block() as report:
                    loss = parallel(x).sum()
                loss.backward()
            gradients = [each.grad for each in parallel.parameters()]
            results.append([*gradients, *parallel.buffers(), torch.get_rng_state()])
    finally:
        distributed.destroy_process_group()
    assert_same(*results)
    assert report.freed_bytes > 6 * LAYER_BYTES


@pytest.mark.parametrize("where", ["around it", "inside it"])
def test_it_steps_aside_for_the_compiler(where, x):
    model = mlp(p=0.5, depth=1)

    def inside(x):
        with fusedlab.lean():
            return model(x)

    def gradient(function, block):
        torch.manual_seed(0)
        with block():
            loss = function(x).sum()
        return torch.autograd.grad(loss, x)

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    expected = gradient(compiled, nullcontext)
    if where == "inside it":
        compiled = torch.compile(inside, backend="aot_eager", fullgraph=True)
    block = fusedlab.lean if where == "around it" else nullcontext
    assert_same(gradient(compiled, block), expected)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(gradient(compiled, block), expected)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("where", ["around it", "inside it"])
def test_a_graph_break_changes_nothing(backend, where, x):
    def broken(model, block):
        with block():
            hidden = model[:4](x)
            torch._dynamo.graph_break()
            return model[4:](hidden)

    torch.compiler.reset()
    compiled, model = torch.compile(broken, backend=backend), mlp(depth=2)
    expected, _ = run(model, lambda model: compiled(model, nullcontext), nullcontext)
    outer, inner = (fusedlab.lean, nullcontext)[:: 1 if where == "around it" else -1]
    assert_same(run(model, lambda model: compiled(model, inner), outer)[0], expected)


def test_torch_func_forward_mode_and_odd_tensors_pass_through(x):
    model = mlp(depth=1)

    def results():
        sparse = torch.eye(ROWS).to_sparse()
        with torch.inference_mode():
            frozen = model(x)
        spectrum = torch.fft.rfft(x).tanh()
        loss = torch.sparse.mm(sparse, x.tanh()).sum() + (spectrum.conj() * spectrum).abs().sum()
        del spectrum
        return (
            torch.func.grad(lambda x: model(x).sum())(x),
            torch.func.vmap(model)(x),
            torch.func.jvp(model, (x,), (x,)),
            torch.autograd.grad(loss + (x[:0] * 2).tanh().sum(), x),
            frozen,
        )

    with fusedlab.lean():
        got = results()
    assert_same(got, results())


def test_a_frozen_encoder_keeps_its_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    tokens, padding = torch.randn(2, 5, 8), torch.arange(10).view(2, 5) > 7

    def forward(head):
        with torch.no_grad():
            features = encoder.eval()(tokens, src_key_padding_mask=padding)
        return head(features)

    assert_exact(nn.Linear(8, 1), forward)


def test_blocks_nest(x):
    def forward(model):
        hidden = model[:4](x)
        with fusedlab.lean() as inner:
            hidden = model[4:8](hidden)
        assert inner.freed_bytes > 0
        return model[8:](hidden)

    expected, _ = run(mlp_ := mlp(p=0.2), lambda model: model(x), nullcontext)
    got, outer = run(mlp_, forward, fusedlab.lean)
    assert_same(got, expected)
    assert outer.freed_bytes > 0


def test_each_thread_has_its_own_block_and_any_may_run_backward(x):
    model, found = mlp(), {}

    def forward(name, block):
        with block() as report:
            found[name] = model(x).sum(), report

    with fusedlab.lean() as outer:
        blocks = {"stock": nullcontext, "one": fusedlab.lean, "two": fusedlab.lean}
        threads = [threading.Thread(target=forward, args=each) for each in blocks.items()]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    stock, one, two = (torch.autograd.grad(found[name][0], x) for name in blocks)
    assert_same([one, two], [stock, stock])
    assert found["one"][1].freed_bytes == found["two"][1].freed_bytes > outer.freed_bytes == 0


def test_an_error_in_the_block_leaves_nothing_on(x):
    forward = nn.MultiheadAttention.forward
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"), fusedlab.lean():
        x @ x
    assert (internals.mode_stack(), internals.has_saved_tensor_hooks()) == ([], False)
    assert nn.MultiheadAttention.forward is forward


def test_a_whole_loop_in_one_block_leaks_nothing_without_the_garbage_collector(x):
    model = mlp(p=0.2)

    def loop(steps, backward):
        with fusedlab.lean():
            average = torch.zeros(ROWS, 1)
            for _ in range(steps):
                y = model(x)
                average = 0.9 * average + y.detach()
                if backward:
                    torch.autograd.grad(y.sum(), x)

    gc.disable()
    try:
        for backward in (True, False):
            few, many = (fusedlab.measure(loop, steps, backward).peak_bytes for steps in (3, 12))
            assert many < few + LAYER_BYTES
    finally:
        gc.enable()


@pytest.mark.parametrize("tool", [fusedlab.measure, fusedlab.estimate])
@pytest.mark.parametrize("lean_is", ["inside", "outside"])
def test_measure_and_estimate_see_what_it_holds(tool, lean_is, x):
    model = mlp(p=0.2, depth=6)

    def step(block):
        with block() as report:
            loss = model(x.detach()).sum()
        torch.autograd.grad(loss, list(model.parameters()))
        return report

    stock, report = tool(step, nullcontext), step(fusedlab.lean)
    with fusedlab.lean() if lean_is == "outside" else nullcontext():
        lean = tool(step, fusedlab.lean if lean_is == "inside" else nullcontext)
    assert lean.peak_bytes < 0.6 * stock.peak_bytes
    assert report.held_bytes + report.freed_bytes == stock.saved_bytes
    assert lean.saved_bytes == pytest.approx(report.held_bytes, rel=0.05)


def test_explain_finds_a_clean_step_clean(x):
    model = mlp(p=0.2).extend([nn.BatchNorm1d(1), nn.SiLU(inplace=True)])

    def step():
        with fusedlab.lean():
            loss = model(x).sum()
        loss.backward()

    explanation = fusedlab.explain(step)
    assert (explanation.error, list(explanation.findings)) == (None, [])
    assert not explanation.blind_spots


@pytest.mark.parametrize("fault", ["output", "weight", "silent"])
def test_explain_gives_the_same_finding_as_without_it(fault, x):
    model = mlp(depth=1)

    def step(block):
        with block():
            y = model(x).sigmoid()
            if fault == "output":
                y += 1
        if fault != "output":
            weight = model[-1].weight
            (weight.data if fault == "silent" else weight.detach()).mul_(2)
        y.sum().backward()

    def finding(block):
        explanation = fusedlab.explain(step, block)
        (found,) = explanation.findings
        assert not explanation.blind_spots
        return found.kind, found.node, found.saved_at.span, found.written_at.span

    assert finding(fusedlab.lean) == finding(nullcontext)


class DoublesGelu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is nn.functional.gelu else result


@pytest.mark.parametrize("mode", [DoublesGelu, lambda: torch.device("cpu")])
@pytest.mark.parametrize("lean_is_inside", [False, True])
def test_another_function_mode_may_change_results(mode, lean_is_inside):
    weight = torch.randn(16, 16, requires_grad=True)

    def step(block):
        outer, inner = (mode, block) if lean_is_inside else (block, mode)
        with outer() as first, inner() as second:
            loss = (nn.functional.gelu(weight @ weight) @ weight).sum()
        return torch.autograd.grad(loss, weight), second if lean_is_inside else first

    (got, report), (expected, _) = step(fusedlab.lean), step(nullcontext)
    assert_same(got, expected)
    assert bool(report.freed) != (mode is DoublesGelu and lean_is_inside)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_ctrl_c_gets_its_handler_back_in_whatever_order_blocks_end(order):
    def stage():
        with fusedlab.lean():
            yield

    stages = [stage() for _ in order]
    for each in stages:
        next(each)
    for at in order:
        stages[at].close()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
