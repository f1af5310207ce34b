"""Each program marks the lines that are to be named, with `# saves` and `# writes`."""

import ctypes
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusedlab
from fusedlab.observe import internals

PROGRAMS = []


def finds(kind, *, gpu=True):
    def register(program):
        PROGRAMS.append(pytest.param(program, kind, gpu, id=program.__name__))
        return program

    return register


def hidden(device, *shape):
    return torch.randn(*(shape or (4, 4)), device=device, requires_grad=True) * 1


@finds("overwritten")
def op_on_a_view_saves_behind_copy_slices(device):
    x = hidden(device)
    x[:2].sigmoid_()  # saves
    x[3].zero_()  # writes
    x.sum().backward()


@finds("overwritten")
def checkpoint_input_that_the_loss_saves_later(device):
    x = hidden(device)
    update = checkpoint(torch.tanh, x, use_reentrant=False)  # saves
    x += update  # writes
    x.square().sum().backward()


@finds("overwritten")
def operand_of_a_write_through_a_view(device):
    x, scale = hidden(device), torch.randn(4, device=device)
    x[0].mul_(scale)  # saves
    scale.add_(1)  # writes
    x.sum().backward()


@finds("overwritten")
def index_of_a_write_through_a_view(device):
    x, index = hidden(device), torch.tensor([0, 1], device=device)
    x[1:, index] = hidden(device, 3, 2)  # saves
    index += 1  # writes
    x.sum().backward()


@finds("overwritten")
def squares_itself(device):
    x = hidden(device)
    x.mul_(x)  # saves # writes
    x.sum().backward()


@finds("overwritten")
def row_times_another_row(device):
    x = hidden(device)
    x[0].mul_(x[1])  # saves # writes
    x.sum().backward()


@finds("overwritten")
def first_of_several_writes(device):
    y = hidden(device).exp()  # saves
    y.add_(1)  # writes
    y.mul_(2)
    y.sum().backward()


@finds("overwritten")
def two_overwritten_and_one_used(device):
    unused, used = hidden(device).exp(), hidden(device)
    y = used.exp()  # saves
    y.add_(1)  # writes
    unused.add_(1)
    y.sum().backward()


@finds("overwritten")
def out_argument(device):
    buffer = torch.randn(4, 4, device=device)
    loss = (hidden(device) * buffer).sum()  # saves
    torch.add(buffer, 1, out=buffer)  # writes
    loss.backward()


@finds("overwritten")
def embedding_renormalises(device):
    table = nn.Embedding(4, 4, max_norm=0.1, device=device)
    scores = hidden(device) @ table.weight  # saves
    rows = table(torch.tensor([1], device=device))  # writes
    (scores.sum() + rows.sum()).backward()


@finds("overwritten")
def state_dict_loaded_before_backward(device):
    layer = nn.Linear(4, 4, device=device)
    loss = layer(hidden(device)).sum()  # saves
    layer.load_state_dict(layer.state_dict())  # writes
    loss.backward()


@finds("overwritten")
def write_in_a_tensor_hook(device):
    y = hidden(device).tanh()  # saves
    z = y + 1

    def hook(gradient):
        y.detach().zero_()  # writes

    z.register_hook(hook)
    z.sum().backward()


@finds("overwritten")
def through_autograd_grad(device):
    x = hidden(device)
    y = x.sigmoid()  # saves
    y *= 2  # writes
    torch.autograd.grad(y.sum(), x)


@finds("overwritten")
def inside_a_reentrant_checkpoint(device):
    def block(x):
        y = x.sigmoid()  # saves
        y += 1  # writes
        return y

    checkpoint(block, hidden(device), use_reentrant=True).sum().backward()


@finds("overwritten")
def input_of_a_non_reentrant_checkpoint(device):
    x = hidden(device)
    y = checkpoint(lambda t: (t + 1).sin(), x, use_reentrant=False)  # saves
    x += y  # writes
    x.sum().backward()


@finds("overwritten")
def under_autocast(device):
    net = nn.Linear(4, 4, device=device)
    with torch.autocast(device, dtype=torch.bfloat16):
        y = F.relu(net(hidden(device)))  # saves
        y = F.dropout(y, inplace=True)  # writes
    y.sum().backward()


@finds("overwritten")
def in_a_thread_pool(device):
    y = hidden(device).exp()  # saves

    def write():
        y.detach().mul_(2)  # writes

    with ThreadPoolExecutor(1) as pool:
        pool.submit(write).result()
    y.sum().backward()


@finds("overwritten")
def fused_op_that_saves_its_output(device):
    y = fusedlab.functional.act_dropout(hidden(device)[:2], "tanh", inplace=True)  # saves
    y += 1  # writes
    y.sum().backward()


@finds("overwritten")
def function_that_writes_a_view(device):
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.exp_())
            ctx.save_for_backward(x)
            return x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    x = hidden(device)
    Exp.apply(x[0])  # saves
    x[1] = 0  # writes
    x.sum().backward()


@finds("overwritten")
def a_scalar_tensor(device):
    scale = torch.tensor(2.0, device=device)
    loss = (hidden(device) * scale).sum()  # saves
    scale += 1  # writes
    loss.backward()


@finds("overwritten", gpu=False)
def torchscript(device):
    unit = torch.jit.CompilationUnit("def f(x):\n    return x.sigmoid()\n")
    y = unit.f(hidden(device))  # saves
    y += 1  # writes
    y.sum().backward()


@finds("overwritten")
def inside_torch_func(device):
    def loss(x):
        y = x.exp()  # saves
        y += 1  # writes
        return y.sum()

    torch.func.grad(loss)(torch.randn(3, device=device))


@finds("overwritten", gpu=False)
def sparse_operand(device):
    adjacency = torch.eye(4).to_sparse()
    loss = torch.sparse.mm(adjacency, hidden(device)).sum()  # saves
    adjacency.mul_(2)  # writes
    loss.backward()


@finds("silent")
def through_data(device):
    y = hidden(device).sigmoid()  # saves
    y.data.mul_(2)  # writes
    y.sum().backward()


@finds("silent")
def one_element_of_a_large_strided_tensor(device):
    x = hidden(device, 600, 600)
    loss = x[::2, 1::3].sin().sum()  # saves
    x.data[1, 1] = 5
    x.data[2, 4] = 5  # writes
    loss.backward()


@finds("silent")
def signs_of_a_large_double_tensor(device):
    x = hidden(device, 1021, 64).double()
    loss = x.pow(2).sum()  # saves
    x.data.neg_()  # writes
    loss.backward()


@finds("silent")
def version_is_wound_back(device):
    y = hidden(device).sigmoid()  # saves
    with torch.autograd._unsafe_preserve_version_counter(y):
        y.mul_(2)  # writes
    y.sum().backward()


@finds("silent")
def data_is_assigned(device):
    weight = torch.randn(4, device=device, requires_grad=True)
    loss = (hidden(device) * weight).sum()  # saves
    weight.data = weight.data - 1  # writes
    loss.backward()


@finds("silent")
def changed_again_after_a_restore(device):
    y = hidden(device).sigmoid()  # saves
    y.data.neg_()
    y.data.neg_()
    y.data.zero_()  # writes
    y.sum().backward()


@finds("silent", gpu=False)
def numpy_buffer_is_refilled(device):
    buffer = np.ones((4, 4), dtype=np.float32)
    loss = nn.Linear(4, 1)(torch.from_numpy(buffer)).sum()  # saves
    count = len(buffer)
    buffer[:] = count  # writes
    loss.backward()


@finds("silent", gpu=False)
def raw_pointer(device):
    y = hidden(device).exp()  # saves
    address = y.data_ptr()
    ctypes.memset(address, 0, 8)  # writes
    y.sum().backward()


@finds("silent")
def under_save_on_cpu(device):
    with save_on_cpu() if device == "cpu" else saved_tensors_hooks(torch.detach, lambda t: t):
        y = hidden(device).sigmoid()  # saves
    y.mul_(2)  # writes
    y.sum().backward()


@finds("silent")
def step_before_a_checkpoint_is_recomputed(device):
    net = nn.Linear(4, 4, device=device)
    y = checkpoint(net, hidden(device), use_reentrant=False)  # saves
    with torch.no_grad():
        net.weight.add_(1)  # writes
    y.sum().backward()


@finds("silent")
def fused_sgd(device):
    net = nn.Linear(4, 4, device=device)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, fused=True)
    loss = net(hidden(device)).sum()  # saves
    loss.backward(retain_graph=True)
    optimizer.step()  # writes
    loss.backward()


@finds("silent", gpu=False)
def running_statistics_move_after_an_eval_forward(device):
    norm = nn.BatchNorm1d(4).eval()
    loss = norm(hidden(device)).square().sum()  # saves
    norm.train()(hidden(device))  # writes
    loss.backward()


@finds("silent", gpu=False)
def function_writes_through_numpy(device):
    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            np.multiply(x.detach().numpy(), 3, out=x.detach().numpy())
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 3

    x = hidden(device)
    y = Triple.apply(x)  # writes
    (x + y).sum().backward()


@finds("forbidden")
def view_of_a_leaf(device):
    torch.zeros(3, device=device, requires_grad=True)[0] = 1  # writes


@finds("forbidden")
def rows_of_a_for_loop(device):
    for row in hidden(device):
        row += 1  # writes


@finds("forbidden")
def inference_tensor(device):
    with torch.inference_mode():
        cache = torch.zeros(3, device=device)
    cache.add_(1)  # writes


@finds("forbidden")
def view_from_a_function(device):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.view_as(x)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    Reverse.apply(hidden(device)).relu_()  # writes


@finds("forbidden")
def expanded(device):
    hidden(device, 1).expand(3).add_(1)  # writes


@finds("forbidden")
def fused_op_on_a_leaf(device):
    leaf = torch.randn(3, device=device, requires_grad=True)
    fusedlab.functional.relu_dropout(leaf, inplace=True)  # writes


@finds("forbidden")
def base_written_under_a_no_grad_view(device):
    x = hidden(device)
    with torch.no_grad():
        row = x[0]
    x.mul_(2)  # writes
    row.sum()


@finds("forbidden")
def inference_tensor_is_saved(device):
    with torch.inference_mode():
        table = torch.ones(4, device=device)
    hidden(device) * table  # writes


@finds("forbidden")
def unbatched_buffer_under_vmap(device):
    def accumulate(row):
        return torch.zeros(4, device=device).add_(row)  # writes

    torch.vmap(accumulate)(hidden(device))


@finds("forbidden")
def out_argument_under_vmap(device):
    def square(row):
        return torch.mul(row, row, out=torch.empty_like(row))  # writes

    torch.vmap(square)(torch.ones(2, 2, device=device))


@finds("forbidden")
def counter_captured_by_grad(device):
    calls = torch.zeros((), device=device)

    def loss(x):
        calls.add_(1)  # writes
        return x.sum()

    torch.func.grad(loss)(hidden(device))


@finds("forbidden")
def data_assigned_under_grad(device):
    def loss(x):
        x.data = x.data * 2  # writes
        return x.sum()

    torch.func.grad(loss)(hidden(device))


@finds("forbidden")
def batch_norm_under_vmap(device):
    norm = nn.BatchNorm1d(4, device=device)
    torch.vmap(norm)(hidden(device, 2, 3, 4))  # writes


@finds("overwritten")
def output_that_a_selective_checkpoint_keeps(device):
    def block(x):
        y = x @ x  # saves
        y /= 2  # writes
        return y.sin()

    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    checkpoint(block, hidden(device), use_reentrant=False, context_fn=contexts).sum().backward()


@finds("overwritten")
def an_early_row_of_many(device):
    rows, first = torch.ones(50, 4, device=device), hidden(device)
    loss = (first * rows[0]).sum()  # saves
    unused = [hidden(device) * row for row in rows]
    rows[49] = len(unused)  # writes
    loss.backward()


@finds("overwritten")
def under_lean(device):
    with fusedlab.lean():
        y = hidden(device).exp()  # saves
        y += 1  # writes
    y.sum().backward()


@finds("freed")
def only_a_constant_was_saved(device):
    y = hidden(device) * 2  # saves
    y.sum().backward()  # writes
    y.mean().backward()


@finds("freed")
def gradient_penalty_frees_the_graph(device):
    x = hidden(device)
    y = x.tanh()  # saves
    torch.autograd.grad(y.sum(), x)  # writes
    y.mean().backward()


@finds("freed")
def freed_under_a_checkpoint(device):
    y = checkpoint(torch.sin, hidden(device), use_reentrant=False)  # saves
    y.sum().backward()  # writes
    y.sum().backward()


@finds("freed")
def reentrant_checkpoints_share_a_tensor(device):
    bias, y = hidden(device).exp(), hidden(device)  # saves
    for _ in range(2):
        y = checkpoint(lambda t: t + bias, y, use_reentrant=True)
    y.sum().backward()  # writes


@finds("overwritten")
def probe_of_a_jacobian_penalty(device):
    x, probe = hidden(device), torch.ones(4, 4, device=device)
    (row,) = torch.autograd.grad(x.tanh(), x, probe, create_graph=True)  # saves
    probe.zero_()  # writes
    row.sum().backward()


@finds("overwritten")
def stock_layers_in_a_reentrant_checkpoint(device):
    block = nn.Sequential(nn.Tanh(), nn.ReLU(inplace=True))
    checkpoint(block, hidden(device), use_reentrant=True).sum().backward()  # saves # writes


@pytest.fixture
def engine_on_its_own_thread(monkeypatch):
    """As on a GPU: nodes run on a thread that has the caller's modes, and none of its frames."""
    run_backward, worker = torch.autograd._engine_run_backward, ThreadPoolExecutor(1)
    thread = worker.submit(threading.current_thread).result()

    def with_modes(modes, *args, **kwargs):
        internals.swap_mode_stack(lambda _: modes)
        try:
            return run_backward(*args, **kwargs)
        finally:
            internals.swap_mode_stack(lambda _: [])

    def hand_over(*args, **kwargs):
        if threading.current_thread() is thread:
            return run_backward(*args, **kwargs)
        task = partial(with_modes, internals.mode_stack(), *args, **kwargs)
        return worker.submit(task).result()

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", hand_over)
    for function in (with_modes, hand_over):
        function.__code__ = function.__code__.replace(co_filename="<frozen engine>")
    with worker:
        yield


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("program", "kind", "runs_on_gpu"), PROGRAMS)
def test_names_the_same_lines_if_backward_has_its_own_thread(
    program, kind, runs_on_gpu, engine_on_its_own_thread
):
    test_names_the_marked_lines(program, kind, runs_on_gpu, "cpu")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("program", "kind", "runs_on_gpu"), PROGRAMS)
def test_names_the_marked_lines(program, kind, runs_on_gpu, device):
    if device != "cpu" and not runs_on_gpu:
        pytest.skip("a program for the CPU")
    report = fusedlab.explain(program, device)
    assert report.blind_spots == []
    assert report.findings, report
    finding = report.findings[0]
    assert finding.kind == kind
    assert (report.error is None) == (kind == "silent")
    assert "# writes" in finding.written_at.source, report
    if kind != "forbidden" and finding.cause != "missing mark_dirty":
        assert "# saves" in finding.saved_at.source, report


@pytest.mark.parametrize(
    "hide", [lambda t: t.detach(), lambda t: t.data], ids=["counted", "silent"]
)
def test_an_older_thread_gets_an_interval_and_no_guess(hide):
    y, go = [], threading.Event()
    thread = threading.Thread(target=lambda: go.wait() and hide(y[0]).mul_(2))
    thread.start()

    def program():
        y.append(hidden("cpu").exp())  # saves
        go.set()
        thread.join()
        y[0].sum().backward()  # needs

    finding = fusedlab.explain(program).findings[0]
    assert finding.written_at is None
    start, end = finding.written_between
    assert "# saves" in start.source
    assert "# needs" in end.source


def test_a_graph_from_before_the_recording_has_a_writer_and_no_saver():
    y = hidden("cpu").exp()

    def program():
        y.add_(1)  # writes
        y.sum().backward()

    finding = fusedlab.explain(program).findings[0]
    assert (finding.node, finding.saved_at) == ("ExpBackward0", None)
    assert "# writes" in finding.written_at.source


def test_activation_then_dropout_is_offered_the_fused_op():
    net = nn.Sequential(nn.Conv2d(3, 1, 1), nn.ReLU(True), nn.Dropout(inplace=True))
    finding = fusedlab.explain(lambda: net(torch.randn(1, 3, 4, 4)).sum().backward()).findings[0]
    assert (finding.saved_version, finding.version) == (1, 2)
    assert "fusedlab.nn.ActDropout" in finding.fix


def test_the_finding_that_raised_comes_first_and_repeats_are_counted():
    def program():
        for _ in range(3):
            through_data("cpu")
        first_of_several_writes("cpu")

    found = [(finding.kind, finding.count) for finding in fusedlab.explain(program).findings]
    assert found == [("overwritten", 1), ("silent", 3)]


def test_a_function_that_runs_through_an_older_name_is_never_called_clean():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.mul_(2)

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    def step(double):
        x = torch.ones(2, requires_grad=True) + 0
        (double(x) * x).sum().backward()

    report = fusedlab.explain(step, Double.apply)
    assert report.findings or "Double.apply" in report.blind_spots[0]
    report = fusedlab.explain(step, lambda x: Double.apply(x))
    assert (report.findings[0].cause, report.blind_spots) == ("missing mark_dirty", [])


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, any other thread gives an interval")
def test_an_idle_pool_does_not_blur_a_numpy_write():
    def step():
        y = torch.ones(2, requires_grad=True).exp()
        array = y.detach().numpy()
        array *= 2
        y.sum().backward()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        time.sleep(0.2)  # until its worker waits again
        assert fusedlab.explain(step).findings[0].written_at.source == "array *= 2"
