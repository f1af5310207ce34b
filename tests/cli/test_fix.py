import json
import os
import subprocess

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
