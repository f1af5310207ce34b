import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.running import command

BUG = """import torch
y = torch.ones(2, requires_grad=True).exp()
y += 1  # <b>é
y.sum().backward()
"""


def test_a_script_as_windows_saves_it(tmp_path):
    script = tmp_path / "my träin.py"
    script.write_bytes(BUG.replace("\n", "\r\n").encode("utf-8-sig"))
    done = command(tmp_path, "--json", "r.json", "--html", "r.html", script.name)
    assert done.returncode == 1
    assert "y += 1  # <b>é\n" in done.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    finding = report["findings"][0]
    assert (finding["saved_at"]["file"], finding["saved_at"]["line"]) == (str(script), 2)
    assert finding["written_at"]["line"] == 3
    assert report["error"].startswith("one of the variables needed")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;é" in page
    assert "<b>é" not in page
    assert "src=" not in page

    def keys(value):
        if isinstance(value, dict):
            return {(key, *inner) for key in value for inner in {(), *keys(value[key])}}
        return {key for item in value for key in keys(item)} if isinstance(value, list) else set()

    released = json.loads((Path(__file__).parents[1] / "faults/report_format_1.json").read_text())
    assert report["format_version"] == 1
    assert keys(released) <= keys(report)


def test_the_script_sees_what_python_gives_it(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "sibling.py").write_text("NAME = 'next door'\n")
    (tmp_path / "src" / "train.py").write_text(
        "import atexit, os, pickle, sys, threading, time, sibling\n"
        "class Config: pass\n"
        "print(sys.argv, __name__, __file__, __spec__, sys.path[0], sibling.NAME)\n"
        "atexit.register(lambda: print(pickle.dumps(Config())))\n"
        "threading.Thread(target=lambda: time.sleep(0.2) or print('late')).start()\n"
        "os.chdir('src')\n"
        "sys.exit(0)\n"
    )
    arguments = ["src/train.py", "--json", "x", "--", "-h", "--h", "a b"]
    plain = subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    done = command(tmp_path, "--json", "r.json", *arguments, afresh=True)
    assert (done.returncode, done.stdout) == (0, plain.stdout)
    assert json.loads((tmp_path / "r.json").read_text())["error"] is None


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        (None, 2, "cannot read"),
        ("def f(:\n", 2, "is not valid Python"),
        ("import sys; sys.exit('no data')", 1, "no data"),
        ("{}['key']", 1, "KeyError: 'key'"),
    ],
)
def test_scripts_that_do_not_finish(tmp_path, source, status, message):
    if source:
        (tmp_path / "s.py").write_text(source)
    done = command(tmp_path, "s.py")
    assert done.returncode == status
    assert message in done.stderr
    assert len(done.stderr.splitlines()) < 12


def test_the_report_never_replaces_the_script(tmp_path):
    (tmp_path / "s.py").write_text(BUG, encoding="utf-8")
    assert command(tmp_path, "--json", "s.py", "s.py").returncode == 2
    assert (tmp_path / "s.py").read_text(encoding="utf-8") == BUG
