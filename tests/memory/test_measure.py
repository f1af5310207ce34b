import copy
import json
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedlab
from fusedlab.bench import models
from fusedlab.nn import ReLUDropout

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
    assert not fusedlab.observe.internals.has_saved_tensor_hooks()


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
    assert fusedlab.measure(torch.func.grad(lambda t: t.sin().sum()), x).peak_bytes >= MIB
    net = torch.compile(nn.Sequential(nn.Linear(512, 512), nn.Tanh()), backend="aot_eager")
    assert fusedlab.measure(models.step, net, x).by_node == {"CompiledFunctionBackward": 2 * MIB}


def test_freeing_what_an_earlier_run_allocated_does_not_lower_the_peak():
    kept = []
    fusedlab.measure(lambda: kept.append(torch.empty(MIB)))
    assert fusedlab.measure(lambda: (kept.clear(), torch.empty(MIB // 4))).peak_bytes == MIB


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
    assert {"<b>$x_$: peak", "other: peak (est.)", "4.00 MiB"} <= texts
    with pytest.raises(TypeError, match="dict from names"):
        fusedlab.compare([report])
