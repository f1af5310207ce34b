import json
import logging
import subprocess
import sys

import pytest
import torch

import fusedlab
from fusedlab.faults.display.timeline import draw_timeline
from fusedlab.observe import internals


def is_faulty(write=lambda y: y.add_(1)):
    y = torch.ones(2, requires_grad=True).exp()
    write(y)
    y.sum().backward()


def test_watch_lets_the_error_through_with_a_note():
    with (
        pytest.raises(RuntimeError, match="modified by an inplace") as caught,
        fusedlab.watch() as report,
    ):
        is_faulty()
    assert report.error is caught.value
    assert report.verdict in caught.value.__notes__[0]


def test_watch_logs_a_silent_finding(caplog):
    with caplog.at_level(logging.WARNING), fusedlab.watch():
        is_faulty(lambda y: y.data.zero_())
    assert "Silently wrong" in caplog.text


def test_recordings_nest():
    inner = []
    outer = fusedlab.explain(lambda: inner.append(fusedlab.explain(is_faulty)))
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
    report = fusedlab.explain(is_faulty, lambda y: None)
    assert report.error is None
    assert report.verdict.startswith("Incomplete")
    assert "Could not see" in str(report)


def test_a_long_timeline_is_drawn_around_the_finding():
    def program():
        is_faulty(lambda y: y.data.zero_())
        x = torch.ones(1)
        for _ in range(10_100):
            x += 1

    report = fusedlab.explain(program)
    assert report.timeline.dropped > 0
    assert "Exp saves v0" in draw_timeline(report.timeline, report.findings[0]).svg()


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
    advice = json.loads((tmp_path / "1.json").read_text())["findings"]
    flag = "broadcast_buffers" if torch.__version__ < "2.13" else "forward_sync_buffers"
    assert any(f"`{flag}=False`" in finding["fix"] for finding in advice)
