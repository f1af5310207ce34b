import json
import logging
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell

import fusedlab
from fusedlab.faults.display.timeline import draw_timeline
from fusedlab.observe import internals

BUG = """import torch
y = torch.ones(2, requires_grad=True).exp()
y += 1  # <b>é
y.sum().backward()
"""


def spoil(write=lambda y: y.add_(1)):
    y = torch.ones(2, requires_grad=True).exp()
    write(y)
    y.sum().backward()


def test_watch_lets_the_error_through_with_a_note():
    with (
        pytest.raises(RuntimeError, match="modified by an inplace") as caught,
        fusedlab.watch() as report,
    ):
        spoil()
    assert report.error is caught.value
    assert report.verdict in caught.value.__notes__[0]


def test_watch_logs_a_silent_finding(caplog):
    with caplog.at_level(logging.WARNING), fusedlab.watch():
        spoil(lambda y: y.data.zero_())
    assert "Silently wrong" in caplog.text


def test_recordings_nest():
    inner = []
    outer = fusedlab.explain(lambda: inner.append(fusedlab.explain(spoil)))
    assert outer.verdict == inner[0].verdict
    assert outer.findings[0].kind == "overwritten"


def test_a_value_in_place_of_a_function_is_refused():
    with pytest.raises(TypeError, match="needs a function"):
        fusedlab.explain(torch.ones(1))


def test_an_unrelated_error_is_shown_as_itself():
    report = fusedlab.explain(lambda: torch.ones(2) @ torch.ones(3))
    assert report.findings == []
    assert "RuntimeError: inconsistent tensor size" in str(report)
    assert "interceptor" not in str(report)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (internals, "_slots", lambda node_type: ()),
        (torch._C, "_current_autograd_node", None),
        (torch._C._autograd, "_push_saved_tensors_default_hooks", None),
        (torch._C._autograd, "_get_sequence_nr", None),
    ],
)
def test_a_missing_private_api_is_never_called_clean(monkeypatch, owner, name, replacement):
    monkeypatch.setattr(owner, name, replacement) if replacement else monkeypatch.delattr(
        owner, name
    )
    report = fusedlab.explain(spoil, lambda y: None)
    assert report.error is None
    assert report.verdict.startswith("Incomplete")
    assert "Could not see" in str(report)


def test_a_long_timeline_is_drawn_around_the_finding():
    def program():
        spoil(lambda y: y.data.zero_())
        x = torch.ones(1)
        for _ in range(10_100):
            x += 1

    report = fusedlab.explain(program)
    assert report.timeline.dropped > 0
    assert "Exp saves v0" in draw_timeline(report.timeline, report.findings[0]).svg()


def test_the_cell_magic():
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "fusedlab")
    cell = shell.run_cell("%%explain\n" + BUG, store_history=True)
    report = cell.result
    assert report.findings[0].written_at.source == "y += 1  # <b>é"
    place = f"line 4 of cell [{cell.execution_count}]"
    assert f"on {place} overwrote what ExpBackward0 saved on line 3 (" in report.verdict
    assert "y" in shell.user_ns


def command(folder, *arguments):
    line = [sys.executable, "-m", "fusedlab", "explain", *map(str, arguments)]
    return subprocess.run(line, cwd=folder, capture_output=True, encoding="utf-8")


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

    released = json.loads((Path(__file__).parent / "report_format_1.json").read_text())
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
    done = command(tmp_path, "--json", "r.json", *arguments)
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


DDP = """
import sys, torch, torch.distributed as dist
torch.manual_seed(int(sys.argv[2]))
class Scaled(torch.nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x) * self.running_var
dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
net = torch.nn.parallel.DistributedDataParallel(Scaled(2))
for _ in range(2):
    net(torch.randn(4, 2)).sum().backward()
y = torch.randn(2, requires_grad=True).exp()
dist.all_reduce(y.detach())
y.sum().backward()
first = net(torch.randn(4, 2))
second = net(torch.randn(4, 2))
(first + second).sum().backward()
"""


def test_two_processes_under_ddp(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    (tmp_path / "s.py").write_text(DDP)
    line = [sys.executable, "-m", "fusedlab", "explain", "--json"]
    store = (tmp_path / "store").as_uri()
    ranks = [subprocess.Popen([*line, f"{r}.json", "s.py", store, r], cwd=tmp_path) for r in "01"]
    assert all(rank.wait(120) for rank in ranks)
    findings = json.loads((tmp_path / "0.json").read_text())["findings"]
    found = [(f["kind"], f["saved_at"]["line"], f["written_at"]["line"]) for f in findings]
    if torch.__version__ < "2.12":  # there, DDP's broadcast of the buffers counts as a write
        assert found == [("overwritten", 6, 15), ("silent", 11, 12)]
    else:
        assert found == [("silent", 11, 12), ("silent", 6, 6)]
        assert findings[1]["written_at"]["callers"][0]["line"] == 15
    # On the other rank, the broadcast from rank 0 is the first to change the buffer.
    assert "broadcast_buffers=False" in (tmp_path / "1.json").read_text()
