import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.cli.running import command

BUG = """import torch
def f(w):
    y = w.exp()  # é
    y *= w + 1
    return y
f(torch.ones(2, requires_grad=True)).mul_(2).sum().backward()
z = torch.ones(2, requires_grad=True).exp()
z += 1
z.sum().backward()
"""
FIXED = BUG.replace("y *= w + 1", "y = y * (w + 1)").replace("z += 1", "z = z + 1")
AS_SAVED = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "tabs, no last line end": lambda text: text.replace("    ", "\t").rstrip().encode(),
    "form feed": lambda text: text.replace("def", "# \u2028\n\f\ndef").encode(),
}


@pytest.mark.parametrize("saved", AS_SAVED.values(), ids=AS_SAVED)
def test_a_file_keeps_its_form(tmp_path, saved):
    script = tmp_path / "my träin.py"
    script.write_bytes(saved(BUG))
    assert command(tmp_path, "--fix", script.name).returncode == 0
    assert script.read_bytes() == saved(FIXED)


@pytest.mark.parametrize("form", ["windows", "latin-1", "tabs, no last line end"])
def test_git_applies_the_diff(tmp_path, form):
    script, saved = tmp_path / "my träin.py", AS_SAVED[form]
    script.write_bytes(saved(BUG))
    done = command(tmp_path, "--diff", "--json", "r.json", script.name)
    assert (done.returncode, script.read_bytes()) == (1, saved(BUG))
    assert "+z = z + 1" in json.loads((tmp_path / "r.json").read_text())["patch"]["diff"]
    diff = done.stdout.encode(errors="surrogateescape")
    subprocess.run(["git", "apply", "-p0"], input=diff, cwd=tmp_path, check=True)
    assert script.read_bytes() == saved(FIXED)


def test_an_imported_file_is_fixed_through_its_link(tmp_path):
    (tmp_path / "real.py").write_text(BUG, "utf-8")
    (tmp_path / "real.py").chmod(0o750)
    (tmp_path / "model.py").symlink_to("real.py")
    (tmp_path / "train.py").write_text("import model\n")
    assert "Wrote real.py." in command(tmp_path, "--fix", "-m", "train").stderr
    assert (tmp_path / "model.py").is_symlink()
    assert (tmp_path / "real.py").read_text("utf-8") == FIXED
    assert (tmp_path / "real.py").stat().st_mode & 0o777 == 0o750


def test_a_read_only_file_is_written_only_by_a_user_who_may(tmp_path):
    script = tmp_path / "s.py"
    script.write_text(BUG, "utf-8")
    script.chmod(0o444)
    expected = (0, FIXED, False) if os.access(script, os.W_OK) else (1, BUG, True)  # root may
    done = command(tmp_path, "--fix", "s.py")
    assert (done.returncode, script.read_text("utf-8"), "is read-only" in done.stderr) == expected
    assert script.stat().st_mode & 0o777 == 0o444
    assert "+z = z + 1" in done.stdout


def test_a_clean_script_runs_once(tmp_path):
    (tmp_path / "s.py").write_text(FIXED, "utf-8")
    done = command(tmp_path, "--fix", "s.py")
    assert (done.returncode, done.stderr.strip()) == (0, "No in-place fault found.")


STALE = """import torch
cell, h = torch.nn.RNNCell(2, 2), torch.zeros(2)
for x in torch.randn(3, 2):
    h = cell(x, h)
    h.sum().backward()
"""


def test_fix_never_picks_a_choice_and_applies_the_one_that_is_named(tmp_path):
    def saved(text):
        return AS_SAVED["windows"](text.replace("    ", "\t").rstrip())

    script = tmp_path / "s.py"
    script.write_bytes(saved(STALE))
    for options in (["--json", "r.json", "--html", "r.html"], ["--choice", "9"]):
        assert command(tmp_path, "--fix", *options, "s.py").returncode == 1
        assert script.read_bytes() == saved(STALE)
    first = json.loads((tmp_path / "r.json").read_text())["findings"][0]["choices"][0]
    assert "h = h.detach()" in first["diff"]
    assert "h = h.detach()" in (tmp_path / "r.html").read_text("utf-8")
    assert command(tmp_path, "--fix", "--choice", "1", "s.py").returncode == 0
    assert script.read_bytes().rstrip() == saved(STALE + "    h = h.detach()\n").rstrip()


def test_a_choice_needs_a_search(tmp_path):
    (tmp_path / "s.py").write_text(STALE)
    assert command(tmp_path, "--choice", "1", "s.py").returncode == 2


def test_the_page_shows_the_patch(tmp_path):
    (tmp_path / "s.py").write_text(BUG, "utf-8")
    command(tmp_path, "--diff", "--html", "r.html", "s.py")
    assert "+z = z + 1" in (tmp_path / "r.html").read_text("utf-8")


def test_a_write_that_fails_leaves_the_source_whole(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n"
    text = limit + BUG + "# more\n" * 10_000
    (tmp_path / "s.py").write_text(text, "utf-8")
    done = command(tmp_path, "--fix", "s.py")
    assert (done.returncode, "Nothing was written" in done.stderr) == (1, True)
    assert [(each.name, each.read_text("utf-8")) for each in tmp_path.iterdir()] == [("s.py", text)]


def test_the_first_runs_tensors_are_freed_after_its_exit_handlers(tmp_path):
    start = """import atexit, sys, torch, weakref
big = torch.ones(9)
weakref.finalize(big, print, "freed", file=sys.stderr).atexit = False
atexit.register(lambda: print("saved", len(big), file=sys.stderr))
"""
    (tmp_path / "s.py").write_text(start + BUG, "utf-8")
    assert "saved 9\nfreed\n\nTrying edits" in command(tmp_path, "--diff", "s.py").stderr


def test_a_killed_command_leaves_no_process_and_no_file(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    wait = "import os, time\nopen(f'{os.getpid()}.pid', 'w').close()\ntime.sleep(50)\n"
    (tmp_path / "s.py").write_text(BUG + wait, "utf-8")
    line = [sys.executable, "-m", "fusedlab", "explain", "--diff", "s.py"]
    with subprocess.Popen(line, cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary)}) as run:
        while run.poll() is None and not any(".pid" in str(each) for each in os.walk(temporary)):
            time.sleep(0.05)
        (file,) = temporary.rglob("*.pid")
        run.kill()
    status = Path("/proc", file.stem, "stat")
    for _ in range(400):
        with contextlib.suppress(OSError):
            is_running = False
            is_running = status.read_text().split()[2] != "Z"
        if not (left := is_running or list(temporary.glob("fusedlab-*"))):
            break
        time.sleep(0.05)
    assert not left


def test_steps_leaves_an_open_log_complete(tmp_path):
    (tmp_path / "s.py").write_text("""import threading, time, torch
threading.Thread(target=time.sleep, args=[50]).start()
optimizer, log = torch.optim.SGD([torch.ones(1)]), open("log", "w")
for step in range(9):
    print(step, file=log)
    optimizer.step()
""")
    command(tmp_path, "--steps", "2", "s.py")
    assert (tmp_path / "log").read_text() == "0\n1\n"
