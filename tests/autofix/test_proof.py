"""Where nothing may be proved, and what the further runs must leave alone."""

import sys

import pytest

from fusedlab.autofix import search
from tests.autofix.patching import START, added_lines, patch_for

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
            FAULT + "z = torch.ones(1, requires_grad=True).exp(); z.backward(); z.backward()",
            "been freed).",
        ),
        ("torch.ones(1, requires_grad=True).add_(1)", "PyTorch refuses this"),
        (MANUAL_STEP, "only you can say"),
        (MANUAL_STEP.replace("w -=", "w.data -="), "only you can say"),
        (FAULT + MANUAL_STEP, "only you can say"),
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
    assert "went 1 s without" in patch_of(tmp_path, FAULT + "import time; time.sleep(99)").verdict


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


@pytest.mark.parametrize("has_landlock", [True, False])
@pytest.mark.parametrize(
    "ending",
    [FILES, "import os; os.system('rm -r runs')", "import posix; posix.remove('log.txt')"],
    ids=["through Python", "another program", "past the overlay"],
)
def test_further_runs_leave_the_files_as_they_are(tmp_path, monkeypatch, ending, has_landlock):
    monkeypatch.chdir(tmp_path)
    if not has_landlock:
        monkeypatch.setattr(confine, "_lock_files", lambda free: False)
    (tmp_path / "runs").mkdir()
    for name in ("runs/kept.txt", "log.txt", "best.pt"):
        (tmp_path / name).write_text("old")
    patch = patch_of(tmp_path, FAULT + ending)
    assert patch.changes or (ending is not FILES and "PermissionError" in patch.verdict)
    left = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*")}
    assert left == {"s.py", "runs", "runs/kept.txt", "log.txt", "best.pt"}
    assert {(tmp_path / name).read_text() for name in left - {"s.py", "runs"}} == {"old"}
