"""Where nothing may be proved, and what the reruns must leave alone."""

import socket
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from fusedlab.autofix import isolate, search
from tests.autofix.patching import START, added_lines, patch_for, printed_by
from tests.forks import a_fork_can_run_backward

FAULT = "w = torch.randn(3, requires_grad=True)\ny = w.exp()\ny += 1\ny.sum().backward()\n"
LOOP = """w = torch.randn(3, requires_grad=True)
optimizer = torch.optim.SGD([w], 0.01)
while True:
    y = w.tanh()
    y += 1
    y.sum().backward()
    optimizer.step()
"""
MANUAL_STEP = """w = torch.randn(3, requires_grad=True)
first, second = w.sin().sum(), w.square().sum()
first.backward()
with torch.no_grad():
    w -= 0.1 * w.grad
second.backward()
"""


def patch_of(folder, text, steps=None):
    (folder / "s.py").write_text(START + text)
    return patch_for(folder / "s.py", steps)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("torch.seed()\n" + FAULT, "the program is not repeatable"),
        (FAULT + "{}['key']", "the reference run ended with KeyError"),
        (FAULT + "input()", "the reference run ended with EOFError"),
        (FAULT + "import os; os.abort()", "the reference run was killed"),
        (
            FAULT + "import socket; socket.create_connection(('localhost', 9))",
            "asked for the network",
        ),
        ("torch.ones(1, requires_grad=True).add_(1)", "PyTorch refuses this"),
        (MANUAL_STEP, "only you can say"),
        (MANUAL_STEP.replace("w -=", "w.data -="), "only you can say"),
    ],
)
def test_no_patch_and_the_reason(tmp_path, text, reason):
    patch = patch_of(tmp_path, text)
    assert patch.changes == []
    assert reason in patch.verdict


def test_generators_that_the_script_does_not_seed_are_seeded(tmp_path):
    noise = "random.random() + numpy.random.rand() + numpy.random.default_rng().random()"
    text = "import random, numpy\n" + FAULT.replace("1", noise)
    assert added_lines(patch_of(tmp_path, text)) == [f"y = y + ({noise})"]


def test_a_write_that_only_a_module_shows_is_kept(tmp_path):
    text = """
class Net(nn.Linear):
    def forward(self, x):
        self.last = y = super().forward(x).exp()
        y.clamp_(max=99)
        return y
Net(2, 2)(torch.ones(2)).sum().backward()
"""
    assert added_lines(patch_of(tmp_path, text)) == [
        "self.last = y = super().forward(x).exp().clone()"
    ]


def test_an_installed_package_is_never_edited(tmp_path, monkeypatch):
    (site := tmp_path / "site-packages").mkdir()
    (site / "blocks.py").write_text(
        "def both(x):\n    return x.exp().add_(1)\ndef write(x):\n    return x.add_(1)"
    )
    monkeypatch.setattr(sys, "path", [*sys.path, str(site)])
    call = (
        "import blocks\nblocks.{}(torch.ones(2, requires_grad=True).sin().exp()).sum().backward()"
    )
    assert "installed package" in patch_of(tmp_path, call.format("both")).verdict
    assert [change.old.file for change in patch_of(tmp_path, call.format("write")).changes] == [
        str(tmp_path / "s.py")
    ]


def test_endless_training_is_proved_over_its_first_steps(tmp_path, monkeypatch):
    assert "its first 4 backward passes" in patch_of(tmp_path, LOOP, steps=4).verdict
    monkeypatch.setattr(search, "SECONDS", 0.05)
    patch = patch_of(tmp_path, LOOP)
    assert "its first" in patch.verdict
    assert added_lines(patch) == ["y = y + 1"]


def test_a_run_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(search, "PATIENCE", 1)
    patch = patch_of(tmp_path, FAULT + "import time; time.sleep(99)")
    assert "s without a backward pass" in patch.verdict


FILES = """
import os, pathlib, shutil
os.makedirs("runs/new", exist_ok=True)
torch.save(w, "runs/new/w.pt")
torch.save(w, "best.tmp")
os.replace("best.tmp", "best.pt")
assert torch.equal(torch.load("best.pt"), torch.load("runs/new/w.pt"))
with open("log.txt", "a") as log:
    log.write("more")
assert pathlib.Path("log.txt").read_text() == "oldmore"
shutil.copy("log.txt", "runs")
pathlib.Path("log.txt").unlink()
shutil.rmtree("runs")
assert not os.path.exists("log.txt") and not os.path.exists("runs/kept.txt")
pathlib.Path("runs").mkdir()
pathlib.Path("runs/kept.txt").write_text("new")
"""


@pytest.fixture(params=["namespaces", "a container", "only Python"])
def system(request, monkeypatch):
    """What the kernel allows. The fork server inherits these patches."""
    if request.param != "namespaces":
        if not a_fork_can_run_backward():
            pytest.skip("a new Python would not inherit the patches")
        monkeypatch.setattr(isolate, "_enter_namespaces", lambda folder: False)
    if request.param == "only Python":
        monkeypatch.setattr(isolate, "_lock_files", lambda free: None)
        monkeypatch.setattr(isolate, "_refuse_network_sockets", lambda: None)
    return request.param


@pytest.mark.parametrize(
    "ending",
    [FILES, "import os; os.system('rm -r runs')", "import posix; posix.remove('log.txt')"],
    ids=["through Python", "another program", "past the overlay"],
)
def test_reruns_leave_the_files_as_they_are(tmp_path, monkeypatch, ending, system):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    for name in ("runs/kept.txt", "log.txt", "best.pt"):
        (tmp_path / name).write_text("old")
    patch = patch_of(tmp_path, FAULT + ending)
    assert patch.changes or (ending is not FILES and "PermissionError" in patch.verdict)
    left = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    assert left == {"s.py", "runs", "runs/kept.txt", "log.txt", "best.pt"}
    assert {(tmp_path / name).read_text() for name in left - {"s.py", "runs"}} == {"old"}


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["TCP", "UDP"])
@pytest.mark.parametrize("module", ["socket", "_socket"], ids=["from Python", "from C"])
def test_a_rerun_sends_nothing(tmp_path, system, module, kind):
    if (system, module) == ("only Python", "_socket"):
        pytest.skip("only a kernel can stop C code")
    with socket.socket(type=kind) as logger:
        logger.bind(("127.0.0.1", 0))
        logger.setblocking(False)
        receive = (logger.listen() or logger.accept) if kind == socket.SOCK_STREAM else None
        log = f"""
import {module}
try:
    log = {module}.socket(2, {int(kind)})
    log.connect({logger.getsockname()})
    log.send(b"done")
    log.close()
except OSError:
    pass
"""
        assert patch_of(tmp_path, FAULT + log).changes
        with pytest.raises(BlockingIOError):
            receive() if receive else logger.recv(9)


def test_workers_run_and_shared_memory_stays_as_it_is(tmp_path, system):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        Path(shared, "data").write_text("old")
        ending = f"""
assert open("{shared}/data").read() == "old"
open("{shared}/data", "w").close()
from torch.utils.data import DataLoader
print(list(DataLoader(torch.ones(2, 3), num_workers=1, multiprocessing_context="fork")))
"""
        assert patch_of(tmp_path, FAULT + ending).changes
        assert Path(shared, "data").read_text() == "old"


@pytest.mark.parametrize(
    "start",
    [
        "os.makedirs('out/logs'); open('out/logs/a', 'x').close()",
        "assert not glob.glob('*.pt') and 'w.pt' not in os.listdir(); torch.save(1, 'w.pt')",
        "assert torch.load('old/w.pt') == 1; torch.save(2, 'old/w.pt')",
        "assert os.listdir('old') == ['w.pt']; shutil.rmtree('old')",
        "os.rename('old', 'older'); assert [p.name for p in Path('older').iterdir()] == ['w.pt']",
        "log = open('log', 'a+'); log.write('b'); log.seek(0); assert log.read() == 'ab'",
        "type('Store', (), {'remove': os.remove})().remove('log')",
        "assert not Path('w').exists(); __import__('numpy').savetxt('w', [1])",
        "sqlite3.connect('runs.db').execute('create table runs(lr)').connection.close()",
    ],
)
def test_each_rerun_starts_from_the_files_before_the_first_run(tmp_path, monkeypatch, start):
    monkeypatch.chdir(tmp_path)
    Path("old").mkdir()
    Path("log").write_text("a")
    torch.save(1, "old/w.pt")
    imports = "import glob, os, shutil, sqlite3\nfrom pathlib import Path\n"
    patch = patch_of(tmp_path, f"{imports}{start}\n{FAULT}")
    assert added_lines(patch) == ["y = y + 1"], patch.verdict


SHARED_WITH_NUMPY = {
    "from_numpy": ("counts = torch.from_numpy(seen)", "counts += 1"),
    "numpy": ("counts = torch.ones(3); seen = counts.numpy()", "counts += 1"),
    "a write by NumPy": ("view = seen[:]; counts = torch.from_numpy(view)", "view += 1"),
    "a view of an export": ("counts = torch.ones(3); a = counts.numpy(); seen = a[:]", "a += 1"),
}


@pytest.mark.parametrize(("start", "write"), SHARED_WITH_NUMPY.values(), ids=SHARED_WITH_NUMPY)
def test_a_write_that_numpy_sees_is_kept(tmp_path, start, write):
    text = f"""
import numpy
def main():
    seen = numpy.ones(3, "float32")
    {start}
    loss = (torch.ones(3, requires_grad=True) / counts).sum()
    {write}
    loss.backward()
    print(seen.tolist())
main()
"""
    assert patch_of(tmp_path, text).applied().is_written
    assert printed_by(tmp_path / "s.py") == "[2.0, 2.0, 2.0]\n"


def test_kernels_are_asked_to_repeat_themselves(tmp_path):
    noise = "(0 if torch.are_deterministic_algorithms_enabled() else torch.seed() % 999)"
    assert patch_of(tmp_path, FAULT.replace("1", noise)).changes


def test_an_import_that_a_fork_does_not_survive_is_made_in_each_rerun(tmp_path, monkeypatch):
    (site := tmp_path / "site-packages").mkdir()
    (site / "driver.py").write_text("import os\nstarted_in = os.getpid()")
    monkeypatch.setattr(sys, "path", [*sys.path, str(site)])
    use = "import driver, os\nassert driver.started_in == os.getpid()\n"
    assert patch_of(tmp_path, use + FAULT).changes
