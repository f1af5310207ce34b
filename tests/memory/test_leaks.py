import gc
import json
import sys
import textwrap
import tracemalloc
from collections import defaultdict
from functools import partial
from types import ModuleType

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import fusedlab
from fusedlab.observe import internals
from tests.memory.loops import HEALTHY, LEAKING, PRELUDE

KIB = 2**10
pytestmark = pytest.mark.usefixtures("small_heap")


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    return partial(leaks_of, tmp_path / "train.py", vars(main))


def leaks_of(path, names, source):
    path.write_text(PRELUDE + textwrap.dedent(source))
    report = fusedlab.find_leaks(exec, compile(path.read_text(), str(path), "exec"), names)
    assert (report.error, report.blind_spots) == (None, [])
    return report


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("name", LEAKING)
def test_names_the_holder(name, run_script):
    holder, kind, source = LEAKING[name]
    assert [(each.holder, each.kind) for each in run_script(source).leaks] == [(holder, kind)]


@pytest.mark.filterwarnings("ignore:.*Profiler")
@pytest.mark.parametrize("name", HEALTHY)
def test_growth_that_ends_or_is_needed_is_no_leak(name, run_script):
    assert run_script(HEALTHY[name]).leaks == []


@pytest.mark.parametrize(
    ("leaking", "advice", "fixed"),
    [
        ("kept.append(y.detach().numpy()[0])", "`array.copy()`", "kept[-1] = kept[-1].copy()"),
        ("kept.append(y); fit(y.sum(), opt)", "clear `kept`", "kept.clear()"),
        ("kept.append(error_with(y.exp()))", "`repr(error)`", "kept[-1] = repr(kept[-1])"),
    ],
)
def test_the_fix_ends_the_leak(leaking, advice, fixed, run_script):
    source = f"""
        def error_with(hidden):
            try:
                raise ValueError
            except ValueError as error:
                return error
        kept = []
        for i in range(8):
            y = net(batch())
            {leaking}"""
    (leak,) = run_script(source).leaks
    assert advice in leak.fix
    assert run_script(f"{source}; {fixed}").leaks == []


def test_a_model_that_only_a_library_names(run_script, tmp_path, monkeypatch):
    (library := tmp_path / "site-packages").mkdir()
    (library / "a_trainer.py").write_text(
        "def run(model):\n    for _ in range(12): model.step().backward(); model.opt.step()"
    )
    monkeypatch.syspath_prepend(library)
    (leak,) = run_script("""
        import a_trainer
        class Model:
            def __init__(self):
                self.losses, self.opt = [], opt
            def step(self):
                self.losses.append(net(batch()).sum())
                return self.losses[-1]
        a_trainer.run(Model())
        """).leaks
    assert (leak.holder, leak.kind) == ("model.losses", "graph")


def train(net, history, steps=10, device="cpu"):
    optimizer = torch.optim.Adam(net.parameters())

    def record(name, value):
        history[name].append(value)

    for _ in range(steps):
        y = net(torch.randn(64, 16, device=device))
        optimizer.zero_grad()
        y.square().mean().backward()
        optimizer.step()
        record("mae", (y - 1).abs().mean())


def test_the_bytes_the_lines_and_the_settled_step(device):
    net, history = nn.Linear(16, 256).to(device), defaultdict(list)
    report = fusedlab.find_leaks(train, net, history, device=device)
    (leak,) = report.leaks
    each = history["mae"][0]
    one = each.nbytes + each.grad_fn.next_functions[0][0]._saved_self.nbytes
    assert (leak.holder, leak.bytes_per_step, leak.bytes) == ("history['mae']", one, 10 * one)
    assert leak.made_at.source.startswith('record("mae"')
    assert leak.kept_at.source == "history[name].append(value)"
    totals = [sample.bytes.total() for sample in report.over_steps]
    assert (report.steps, totals[-1] - totals[-2]) == (10, one)
    assert report.step.budget["optimizer state"] >= 2 * net.weight.nbytes
    assert json.loads(report.to_json())["leaks"][0]["kept_at"]["line"] == leak.kept_at.line
    assert "history[&#x27;mae&#x27;]" in report.to_html()


def test_looking_changes_no_value_and_no_tensors_life():
    def loop(seen):
        torch.manual_seed(0)
        net, storages, total = nn.Linear(8, 8), [], 0
        for _ in range(12):
            y, z = net(torch.randn(4, 8)), net(torch.randn(4, 8)).exp()
            storages += [StorageWeakRef(each.untyped_storage()) for each in (y, z)]
            y /= y.norm()
            total += net(torch.randn(4, 8)).exp().sum()
            z.sum().backward()
            del y, z
            seen.append(([each.expired() for each in storages], net.weight.grad.tolist()))

    plain, watched, tracer = [], [], sys.gettrace()
    loop(plain)
    assert len(fusedlab.find_leaks(loop, watched).leaks) == 2
    assert watched == plain
    assert (internals.mode_stack(), internals.saved_tensor_hooks(), sys.gettrace()) == (
        [],
        None,
        tracer,
    )


def test_its_own_memory_does_not_grow_with_the_steps():
    net, x, used = nn.Linear(2, 2), torch.ones(2), []

    def loop():
        for step in range(800):
            net(x).sum().backward()
            if step in (500, 799):
                used.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()

    tracemalloc.start()  # before its tables are made, or to rebuild one would look like growth
    assert len(fusedlab.find_leaks(loop).over_steps) <= 257
    assert used[1] - used[0] < 32 * KIB  # its curve has up to 256 points


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_after_an_error_it_says_who_held_what(error):
    def run():
        net, cache = nn.Linear(64, 64, bias=False), {"large": torch.ones(2**18)}
        hidden = net(torch.ones(1024, 64)).exp().sum()
        raise error(len(cache), hidden.shape)

    gc.collect()
    report = fusedlab.find_leaks(run)
    alive = {each.holder: each.bytes for each in report.alive}
    assert type(report.error) is error
    assert (alive["cache['large']"], alive["hidden"], alive["net"]) == (
        2**20,
        512 * KIB + 4,
        16 * KIB,
    )
    assert "cache['large']" in str(report)


def test_a_short_run_earns_no_tick():
    assert fusedlab.find_leaks(train, nn.Linear(16, 4), defaultdict(list), 2).verdict.startswith(
        "Too few"
    )
    with pytest.raises(TypeError, match="needs a function"):
        fusedlab.find_leaks(3)


def test_the_cell_magic():
    shell = InteractiveShell.instance()
    shell.reset(new_session=False)
    shell.run_cell("%reload_ext fusedlab\nimport torch\nrows = []")
    cell = "%%measure\nfor _ in range(8):\n    x = torch.ones(64, 64)\n    rows.append(x[0])\n"
    (leak,) = shell.run_cell(cell, store_history=True).result.leaks
    assert (leak.holder, leak.made_at.line, leak.kept_at.line) == ("rows", 3, 4)
    assert type(shell.run_cell("%%measure\n1 / 0").error_in_exec) is ZeroDivisionError


def test_a_step_that_ends_inside_a_closure_gives_no_warning(recwarn):
    net, x = nn.Linear(8, 8), torch.randn(4, 8)
    optimizer = torch.optim.Adam(net.parameters())

    def closure():
        optimizer.zero_grad()
        net(x).sum().backward()

    def train():
        for _ in range(4):
            optimizer.step(closure)

    torch.set_warn_always(True)  # or only the first in a process is given
    try:
        report = fusedlab.find_leaks(train)
    finally:
        torch.set_warn_always(False)
    assert report.step.peak_bytes > 0
    assert [str(each.message) for each in recwarn] == []
