import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.cli.running import command

STEP = """import multiprocessing, os, signal, sys, threading, time, torch
w = torch.ones(3, requires_grad=True)
optimizer = torch.optim.SGD([w], 0.01)
def step(scale=2):
    y = w.exp()
    loss = y.sum()
    y.data.mul_(scale)
    loss.backward()
    optimizer.step()
"""
FOUND = "Silently wrong: mul_ on line 7 of s.py changed what ExpBackward0 saved on line 5"


@pytest.fixture(autouse=True, scope="module")
def _imported_once():
    import torch._dynamo  # noqa: F401  # or each forked run's optimizer would import it


def explain(folder, ending, *options):
    (folder / "s.py").write_text(STEP + ending)
    done = command(folder, "--json", "r.json", *options, "s.py")
    return done, json.loads((folder / "r.json").read_text())


@pytest.mark.parametrize(
    ("ending", "status", "is_whole"),
    [
        ("os._exit(0)", 1, True),
        ("signal.raise_signal(signal.SIGINT)", 1, True),
        ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, False),
        ("signal.raise_signal(signal.SIGKILL)", -signal.SIGKILL, False),
    ],
)
def test_a_sudden_end_loses_no_finding(tmp_path, ending, status, is_whole):
    done, report = explain(tmp_path, f"step(1); step(); {ending}; print('not reached')")
    assert (done.returncode, done.stdout) == (status, "")
    assert FOUND in done.stderr
    assert [finding["step"] for finding in report["findings"]] == [2]
    assert (report["blind_spots"] == []) == is_whole


@pytest.mark.parametrize(("status", "ours"), [(0, 0), (3, 1)])
def test_a_clean_script_that_exits_on_the_spot(tmp_path, status, ours):
    done, report = explain(tmp_path, f"step(1); os._exit({status})")
    assert (done.returncode, report["findings"]) == (ours, [])


@pytest.mark.parametrize(
    "loop",
    [
        "while True: step()",
        "while True:\n    try: step()\n    except: pass",
        "threading.Thread(target=time.sleep, args=[999]).start()\nwhile True: step()",
        "threading.Thread(target=lambda: [step() for _ in iter(int, 1)]).start()",
    ],
)
def test_steps_ends_a_run_that_would_not_end(tmp_path, loop):
    done, report = explain(tmp_path, loop, "--steps", 3)
    assert (done.returncode, report["error"]) == (1, None)
    assert "Stopped after 3 optimizer steps." in done.stderr
    assert report["findings"][0]["count"] == 3 + ("except" in loop)


@pytest.mark.parametrize(
    ("ending", "is_unseen"),
    [
        ("p = multiprocessing.get_context('fork').Process(target=int); p.start(); p.join()", True),
        ("import subprocess; subprocess.run([sys.executable, '-V'])", True),
        ("import subprocess; subprocess.run(['true'])", False),
        ("list(torch.utils.data.DataLoader(range(2), num_workers=1))", False),
    ],
)
def test_other_processes_are_reported_as_unseen(tmp_path, ending, is_unseen):
    done, report = explain(tmp_path, f"step(1); {ending}")
    assert ("Could not see the processes" in done.stderr) == is_unseen
    assert bool(report["blind_spots"]) == is_unseen


@pytest.mark.parametrize("home", [".", "site-packages"])
def test_a_module_runs_as_with_python_m(tmp_path, monkeypatch, home):
    package = tmp_path / home / "trainer"
    package.mkdir(parents=True)
    monkeypatch.setattr(sys, "path", ["", str(tmp_path / "site-packages"), *sys.path])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"), prepend=os.pathsep)
    (package / "__init__.py").touch()
    (package / "steps.py").write_text(STEP)
    (package / "__main__.py").write_text(
        "import sys\nfrom .steps import step\nstep()\nprint(__name__, __package__, sys.argv)"
    )
    done = command(tmp_path, "-m", "trainer", "--steps", "x")
    assert done.stdout == f"__main__ trainer {[str(package / '__main__.py'), '--steps', 'x']}\n"
    assert f"mul_ on line 7 of {'trainer/' * (home != '.')}steps.py changed" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "no_such_module"], "there is no module named no_such_module"),
        (["--steps", "0", "s.py"], "0 is not a positive whole number"),
        (["--diff", "--fix", "s.py"], "not allowed with"),
    ],
)
def test_bad_usage(tmp_path, arguments, message):
    done = command(tmp_path, *arguments)
    assert (done.returncode, message in done.stderr) == (2, True)


def test_under_torchrun_a_failing_rank_waits_for_the_others(tmp_path):
    (tmp_path / "s.py").write_text(
        "import os, time, torch\n"
        "rank = int(os.environ['RANK'])\n"
        "time.sleep(2 * rank)\n"
        "y = torch.ones(2, requires_grad=True).exp()\n"
        "y.data.mul_(2 - rank)\n"
        "y.sum().backward()\n"
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    line = f"-m torch.distributed.run {launch} -m -- fusedlab explain --json r.json s.py"
    done = subprocess.run(
        [sys.executable, *line.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "[rank 0] Silently wrong: mul_ on line 5 of s.py" in done.stderr
    assert "[rank 1] No in-place fault found.\n" in done.stderr
    reports = [json.loads((tmp_path / f"r.rank{rank}.json").read_text()) for rank in range(2)]
    assert [len(report["findings"]) for report in reports] == [1, 0]
