"""A cause comes from the syntax tree, whatever else the line's text holds."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.nn import BatchNorm1d, Linear
from torch.nn.parallel import DistributedDataParallel

import fusedlab
from fusedlab.faults.advice import buffer_flag
from fusedlab.faults.causes import Cause

START = "import torch\ni = 1\ny = torch.ones(2, requires_grad=True).exp()\nz = y.sum()\n"


@pytest.mark.parametrize(
    ("write", "cause", "advice"),
    [
        ("y /= i+1", "augmented assignment", "`y = y / (i + 1)`"),
        ("y -= (\n    i - 2\n)", "augmented assignment", "`y = y - (i - 2)`"),
        ("if i: y **= 2  # not y.pow_(2)", "augmented assignment", "`y = y ** 2`"),
        ("y[0] += 1", "item assignment", "torch.stack"),
        ("ys = [y]; ys[0] += 1", "augmented assignment", "`ys[0] = ys[0] + 1`"),
        ("y[0] = 1", "item assignment", "a `.clone()` of that result on line 3"),
        ("for each in [y]: each += 1", "augmented assignment", "then miss the write"),
        (
            "for each in [y]: each -= 2 * i",
            "augmented assignment",
            "each `each - 2 * i` in a new list",
        ),
        ("for each in [y]: each.mul_(2)", "in-place method", "each `each.mul(...)` in a new list"),
        ("for each in [y]:\n each += 1\n i = each", "augmented assignment", "`each = each + 1`"),
        ("row = y[:1]; row.add_(1)", "in-place method", "then miss the write"),
        ("i += y.add_(1).sum()", "in-place method", "Use `add` in place of `add_`"),
        ("(y\n  .mul_(2))", "in-place method", "Use `mul` in place of `mul_`"),
        ("é = 'é'; y *= 2", "augmented assignment", "`y = y * 2`"),
    ],
)
def test_cause_and_advice(tmp_path, write, cause, advice):
    script = tmp_path / "script.py"
    script.write_text(f"{START}{write}\nz.backward()\n", "utf-8")
    finding = fusedlab.explain(runpy.run_path, str(script)).findings[0]
    assert finding.cause == cause
    assert advice in finding.fix


def test_a_weight_is_not_told_to_become_a_new_tensor():
    def step():
        teacher = Linear(2, 2)
        loss = teacher(torch.ones(2, requires_grad=True)).sum()
        with torch.no_grad():
            teacher.weight.mul_(0.9)
        loss.backward()

    assert "must stay in place. Make it after backward" in fusedlab.explain(step).findings[0].fix


@pytest.mark.filterwarnings("error")
def test_the_advice_on_broadcast_buffers_names_a_flag_that_this_pytorch_likes():
    flag = buffer_flag()
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert not DistributedDataParallel(
            BatchNorm1d(2), **{flag: False}
        ).will_sync_module_buffers()
    finally:
        distributed.destroy_process_group()


def test_clearing_gradients_is_no_optimizer_step():
    def train():
        net = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        net(torch.ones(2)).sum().backward()
        optimizer.step()
        penalty = (net.weight * net.weight.grad).sum()
        optimizer.zero_grad(set_to_none=False)
        penalty.backward()

    (finding,) = fusedlab.explain(train).findings
    assert (finding.cause, finding.tensor) == ("write", "a gradient (float32, [2, 2])")


def test_backward_is_blamed_for_adding_to_a_gradient_that_was_assigned():
    def train():
        weight, buffer = torch.ones(2, requires_grad=True), torch.ones(2)
        weight.grad = buffer
        penalty = (weight * buffer).sum()
        weight.sum().backward()
        penalty.backward()

    (finding,) = fusedlab.explain(train).findings
    assert finding.cause == "gradient accumulation"
    assert finding.written_at.source == "weight.sum().backward()"


@pytest.mark.parametrize(
    "detach", ["h.detach_()", "torch.detach_(h)", "h.detach_().requires_grad_()"]
)
def test_a_saved_tensor_that_is_detached_in_place(tmp_path, detach):
    script = tmp_path / "script.py"
    start = "import torch\nx = torch.ones(2, requires_grad=True)\nh = x.exp()\nz = h.sin().sum()\n"
    script.write_text(f"{start}{detach}\nz.backward()\n")
    (finding,) = fusedlab.explain(runpy.run_path, str(script)).findings
    assert (finding.kind, finding.saved_at.line, finding.written_at.line) == ("forbidden", 4, 5)
    assert "Use `detach` in place of `detach_`" in finding.fix
    script.write_text(f"{start}h = h.detach()\nz.backward()\nz.detach_()\n")
    report = fusedlab.explain(runpy.run_path, str(script))
    assert (report.error, report.findings) == (None, [])


def test_a_weight_that_is_made_during_the_recording_has_its_own_name():
    def step():
        net = torch.nn.Sequential(Linear(2, 2), Linear(2, 2))
        head = Linear(2, 2)
        loss = head(net(torch.ones(3, 2))).sum()
        net[1].weight.data.mul_(2)
        head.weight.data.mul_(2)
        loss.backward()

    names = [finding.tensor.split()[0] for finding in fusedlab.explain(step).findings]
    assert names == ["Linear.weight", "Sequential.1.weight"]


def test_a_hook_is_not_told_to_change_the_line_that_calls_the_model():
    def ablate(module, inputs, output):
        output[0] = 0

    net = torch.nn.Sequential(Linear(2, 2), torch.nn.ReLU(), Linear(2, 1))
    net[1].register_forward_hook(ablate)
    (finding,) = fusedlab.explain(lambda: net(torch.ones(2)).backward()).findings
    assert "Write into a `.clone()` and return that" in finding.fix


def test_an_embedding_with_max_norm_is_named_as_the_writer():
    table, x = torch.nn.Embedding(3, 2, max_norm=0.1), torch.ones(2, requires_grad=True)

    def step():
        ((table.weight @ x).sum() + table(torch.tensor([1])).sum()).backward()

    assert "With `max_norm`" in fusedlab.explain(step).findings[0].fix


def test_a_method_named_backward_is_no_custom_functions():
    class Trainer:
        def backward(self, y):
            y += 1
            y.sum().backward()

    report = fusedlab.explain(lambda: Trainer().backward(torch.ones(2, requires_grad=True).exp()))
    assert report.findings[0].cause is Cause.AUGMENTED_ASSIGNMENT


def test_each_cause_names_a_lesson_that_exists():
    lessons = {path.stem for path in (Path(__file__).parents[2] / "notebooks").glob("*.ipynb")}
    assert {cause.row.lesson for cause in Cause} <= lessons
