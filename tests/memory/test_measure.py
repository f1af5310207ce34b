import copy
import json
import pickle
import runpy
import threading
from contextlib import nullcontext
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import fusedlab
from fusedlab.bench import models
from fusedlab.nn import ReLUDropout
from fusedlab.observe import internals

MIB = 2**20
BOTH = pytest.mark.parametrize("run", [fusedlab.measure, fusedlab.estimate])


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: models.mlp(3), (512, 256)),
        (lambda: models.resnet((8, 16), 1), (8, 3, 16, 16)),
        (lambda: models.transformer()[:1], (4, 32, 256)),
    ],
)
def test_peak_is_the_profilers_own(build, shape, tmp_path):
    net, x = build(), torch.randn(shape)
    with torch.profiler.profile(profile_memory=True) as profiler:
        models.step(net, x)
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    memory = sorted((e for e in events if e.get("name") == "[memory]"), key=lambda e: e["ts"])
    start = memory[0]["args"]["Total Allocated"] - memory[0]["args"]["Bytes"]
    peak = max(event["args"]["Total Allocated"] for event in memory) - start
    assert fusedlab.measure(models.step, net, x).peak_bytes == pytest.approx(peak, rel=0.02)


@pytest.mark.gpu
def test_peak_on_cuda_is_the_allocators_own():
    net, x = models.mlp(3).cuda(), torch.randn(4096, 256, device="cuda")
    models.step(net, x)
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    report = fusedlab.measure(models.step, net, x)
    assert report.device.startswith("cuda")
    assert report.peak_bytes == pytest.approx(torch.cuda.max_memory_allocated() - start, rel=0.02)


@BOTH
def test_each_storage_counts_once_and_parameters_not_at_all(run):
    net, x = (
        nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.Dropout()),
        torch.randn(1024, 256),
    )

    def three_steps():
        for _ in range(3):
            net(x).sum().backward()

    report = run(three_steps)
    assert report.by_node == {"AddmmBackward0": MIB, "ReluBackward0": MIB, "MulBackward0": MIB}
    assert report.by_module["Sequential.3 (Dropout)"] == MIB
    assert list(report.by_line.values()) == [report.saved_bytes] == [3 * MIB]
    phases = [sample.in_backward for sample in report.over_time]
    assert sum(now and not before for before, now in pairwise(phases)) == 3
    assert ("Estimated" in str(report)) == report.estimated == (run is fusedlab.estimate)


@BOTH
def test_saves_that_a_graph_walk_would_miss(run):
    class Keeps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.copy = x * 2
            return x + 1

    def held(layer):
        return run(lambda: layer(torch.ones(512, 512, requires_grad=True) + 1)).saved_bytes

    assert held(lambda x: F.dropout(x[:256], inplace=True)) == MIB // 2
    assert held(lambda x: checkpoint(lambda t: t.sin().sin(), x, use_reentrant=False)) == MIB
    assert held(lambda x: Keeps.apply(x)) == MIB


@BOTH
def test_a_function_that_runs_through_an_older_name(run):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    square, x = Square.apply, torch.ones(MIB // 4, requires_grad=True)

    def two_steps():
        for _ in range(2):
            loss = square(x + 1).sum()
            loss.backward()

    assert run(two_steps).by_node == {"SquareBackward": MIB}


@BOTH
def test_the_version_error_is_not_hidden(run):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        run(lambda: torch.ones(3, requires_grad=True).exp().add_(1).sum().backward())
    assert not internals.has_saved_tensor_hooks()


def test_gradients_and_the_random_stream_are_as_without_it():
    net, x = models.mlp(2, 8), torch.randn(4, 8)
    results = []
    for run in (lambda step: step(), fusedlab.measure):
        torch.manual_seed(1)
        net.zero_grad()
        run(lambda: net(x).sum().backward())
        results.append((net[0].weight.grad.tolist(), torch.rand(1).item()))
    assert results[0] == results[1]


def test_works_with_torch_func_and_the_compiler():
    x = torch.randn(512, 512)
    report = fusedlab.measure(torch.func.grad(lambda t: t.sin().sin().sum()), x)
    assert report.by_node["SinBackward0"] == 2 * MIB
    net = torch.compile(nn.Sequential(nn.Linear(512, 512), nn.Tanh()), backend="aot_eager")
    assert fusedlab.measure(models.step, net, x).by_node == {"CompiledFunctionBackward": 2 * MIB}


def test_freeing_what_an_earlier_run_allocated_does_not_lower_the_peak():
    kept = []
    fusedlab.measure(lambda: kept.append(torch.empty(MIB)))
    assert fusedlab.measure(lambda: (kept.clear(), torch.empty(MIB // 4))).peak_bytes == MIB


def test_the_allocator_does_not_warn_of_older_blocks(capfd):
    older = [torch.empty(1) for _ in range(2000)]  # it warns of every thousandth
    fusedlab.measure(lambda: (older.clear(), torch.empty(1)))
    assert "unknown size" not in capfd.readouterr().err


def two_sines():
    return (torch.ones(MIB // 4, requires_grad=True) + 1).sin().sin().sum()


def in_a_closure(tensor):
    half = tensor.half()
    return lambda: half.float()


@BOTH
@pytest.mark.parametrize("is_outside", [False, True])
@pytest.mark.parametrize(
    ("hooks", "held"),
    [
        (save_on_cpu, 2 * MIB),
        (lambda: saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float), MIB),
        (lambda: saved_tensors_hooks(in_a_closure, lambda get: get()), MIB),
        (
            lambda: saved_tensors_hooks(
                lambda t: SimpleNamespace(parts=[t.char()]), lambda box: box.parts[0].float()
            ),
            MIB // 2,
        ),
    ],
    ids=["save_on_cpu", "half", "closure", "object"],
)
def test_counts_what_a_hook_packs(run, is_outside, hooks, held):
    def step():
        with nullcontext() if is_outside else hooks():
            two_sines().backward()

    with hooks() if is_outside else nullcontext():
        report = run(step)
    assert (report.by_node, report.unseen) == ({"SinBackward0": held}, ())


@pytest.mark.parametrize("copies", [False, True])
def test_a_hook_that_keeps_tensors_elsewhere_is_counted_or_named(copies):
    store = []

    def pack(tensor):
        store.append(tensor.detach().clone() if copies else tensor.detach())
        return len(store) - 1

    def step():
        with saved_tensors_hooks(pack, store.__getitem__):
            two_sines().backward()

    report = fusedlab.measure(step)
    assert report.saved_bytes == (0 if copies else 2 * MIB)
    assert ("Not counted: whatever saved-tensor hooks keep" in str(report)) == copies


@BOTH
@pytest.mark.parametrize("reentrant", [False, True])
def test_counts_what_a_checkpoint_computes_again(run, reentrant):
    blocks, x = [models.mlp(1) for _ in range(3)], torch.randn(1024, 256, requires_grad=True)

    def step():
        y = x
        for block in blocks:
            y = checkpoint(block, y, use_reentrant=reentrant)
        y.sum().backward()

    report = run(step)  # each block's input, and the last block's ReLU and mask
    assert report.saved_bytes == pytest.approx(5 * MIB, rel=0.01)
    assert report.by_node["ReluBackward0"] == MIB
    assert report.unseen == ()


def test_counts_a_graph_that_was_built_before():
    assert fusedlab.measure(two_sines().backward).by_node == {"SinBackward0": 2 * MIB}


def test_says_that_other_threads_are_left_out():
    def step():
        thread = threading.Thread(target=torch.ones, args=(MIB,))
        thread.start()
        thread.join()
        torch.ones(1)

    assert "Not counted: what other threads allocated" in str(fusedlab.measure(step))


@BOTH
def test_names_each_tensor_and_a_librarys_own_line(run, tmp_path):
    (library := tmp_path / "site-packages" / "zoo.py").parent.mkdir()
    library.write_text("def forward(x):\n    y = x.exp()\n    return y.double().sin()\n")
    forward = runpy.run_path(str(library))["forward"]
    report = run(lambda: forward(torch.ones(512, 512, requires_grad=True)))
    assert report.by_line == {f"{library}:3": 2 * MIB, f"{library}:2": MIB}
    assert [(held.tensor, held.shape, held.dtype) for held in report.held] == [
        ("result", (512, 512), torch.float32),
        ("self", (512, 512), torch.float64),
    ]
    assert "zoo.py:2  y = x.exp()" in str(report)
    assert "1 × result of ExpBackward0: float32 [512, 512]" in str(report)
    assert pickle.loads(pickle.dumps(report)).by_line == report.by_line


@BOTH
def test_the_budget_is_all_that_has_to_fit(run):
    net, x = nn.Sequential(*models.mlp(3), nn.BatchNorm1d(256)), torch.randn(4096, 256)
    net[0].unused = nn.Parameter(torch.ones(1000), requires_grad=False)
    optimizer = torch.optim.Adam(net.parameters())

    def step():
        optimizer.zero_grad()
        net(x).sum().backward()
        optimizer.step()

    first = run(step)
    step()
    report = run(step)
    trained = sum(each.nbytes for each in net.parameters() if each.requires_grad)
    weights = sum(each.nbytes for each in net.state_dict().values())
    budget = report.budget
    assert sum(budget.values()) == report.total_bytes
    assert budget["weights"] == weights
    assert budget["optimizer state"] == pytest.approx(2 * trained, rel=0.001)
    assert budget["gradients"] < 0.01 * trained  # zero_grad let go of the old ones
    assert budget["held activations"] == pytest.approx(report.saved_bytes, rel=0.001)
    there_before = weights + budget["optimizer state"] + x.nbytes
    assert report.total_bytes == there_before + report.peak_bytes
    assert report.stacks[-1][2] == trained
    assert first.total_bytes == pytest.approx(report.total_bytes, rel=0.001)
    assert "Adam's would add 1.51 MiB" in str(run(models.step, net, x))


def test_the_picture_stacks_the_parts_and_marks_layers_and_backward():
    report = fusedlab.measure(models.step, models.mlp(2), torch.randn(1024, 256))
    shapes = report.drawing().shapes
    texts = {shape.text: shape for shape in shapes if hasattr(shape, "text")}
    assert texts["0"].x < texts["2"].x < texts["backward"].x > texts["forward"].x
    assert texts["temporaries"].y < texts["held activations"].y < texts["weights"].y
    outline = max((s for s in shapes if getattr(s, "fill", 0) is None), key=lambda s: len(s.points))
    zero, four = (s.y for s in shapes if getattr(s, "text", 0) in ("0", "4") and s.anchor == "end")
    top = min(y for _, y in outline.points)
    assert 4 * (zero - top) / (zero - four) == pytest.approx(report.total_bytes / MIB)


def test_refuses_where_it_would_report_zero():
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="another profiler"):
        fusedlab.measure(torch.ones, 10)
    with pytest.raises(RuntimeError, match="no allocation"):
        fusedlab.measure(torch.ones, 10, device="meta")


@pytest.mark.parametrize("shape", [(4096, 256), (32, 128, 256)])
def test_the_fused_mlp_peaks_far_lower(shape):
    stock, x = models.mlp(), torch.randn(shape)
    fused = copy.deepcopy(stock)
    fusedlab.fuse(fused)
    before, after = (fusedlab.measure(models.step, net, x) for net in (stock, fused))
    assert before.peak_bytes / after.peak_bytes >= 2.5


def test_relu_dropout_allocates_one_bit_an_element_and_a_seed():
    x = torch.randn(MIB, requires_grad=True) + 1
    assert fusedlab.measure(ReLUDropout(0.1, inplace=True), x).peak_bytes == MIB // 8 + 8


def test_comparison_shows_names_as_text():
    report = fusedlab.measure(torch.ones, MIB)
    comparison = fusedlab.compare({"<b>$x_$": report, "other": fusedlab.estimate(torch.ones, MIB)})
    assert "4.00" in str(comparison)
    assert "estimated" in str(comparison)
    assert "&lt;b&gt;" in comparison._repr_html_()
    texts = {text.get_text() for text in comparison.plot().axes[0].texts}
    assert {
        "<b>$x_$: peak 4.0 MiB; 0 bytes held for backward",
        "other (estimated): peak 4.0 MiB; 0 bytes held for backward",
    } <= texts
    with pytest.raises(TypeError, match="dict from names"):
        fusedlab.compare([report])


def test_a_function_may_write_through_the_views_of_its_input():
    class Halves(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            a, b = x.chunk(2)
            b += a.add_(1).sin()
            ctx.mark_dirty(x)
            ctx.save_for_backward(x)
            return x

    x = torch.ones(8, requires_grad=True)
    assert fusedlab.measure(lambda: Halves.apply(x.clone())).saved_bytes == x.nbytes


def test_the_report_adds_up_the_like_parts_of_numbered_layers():
    net = nn.Sequential(*(m for _ in range(8) for m in (nn.Linear(64, 64), nn.Tanh())))
    report = fusedlab.measure(net, torch.randn(4096, 64))
    rows = [[cell.strip() for cell in row.split("|")[1:3]] for row in str(report).splitlines()]
    assert ["8 × Sequential.* (Tanh)", "8.00"] in rows
    assert ["Sequential.0 (Linear)", "1.00"] in rows
    assert report.by_module["Sequential.3 (Tanh)"] == 2**20
