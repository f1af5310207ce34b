import json

import pytest

from tests.cli.running import command

SCRIPT = """import os, signal, sys, torch
net = torch.nn.Linear(64, 64)
def main(kept):
    optimizer = torch.optim.SGD(net.parameters(), 0.1) if "train" in sys.argv else None
    for step in range(12):
        y = net(torch.ones(64, 64))
        if optimizer:
            y.sum().backward()
            optimizer.step()
        kept.append(y[0].sum().item() if "clean" in sys.argv else y.exp())
        if step == 9 and "stop" in sys.argv:
            os.kill(os.getpid(), signal.SIGINT)
    print("done")
main([])
"""


def measure(folder, *arguments):
    (folder / "train.py").write_text(SCRIPT)
    result = command(folder, "--json", "report.json", *arguments, name="measure")
    return result, json.loads((folder / "report.json").read_text())


def test_a_clean_module(tmp_path):
    result, report = measure(tmp_path, "--html", "page.html", "-m", "train", "train", "clean")
    assert (result.returncode, result.stdout, report["leaks"]) == (0, "done\n", [])
    assert result.stderr.endswith("No leak found in 12 steps.\n")
    assert report["step"]["budget"]["weights"] == 4 * 65 * 64
    assert (tmp_path / "page.html").read_text().count("<svg") == 2


@pytest.mark.parametrize("mode", ["train", "infer"])
def test_steps_stops_a_leaking_script(tmp_path, mode):
    result, report = measure(tmp_path, "--steps", 6, "train.py", mode)
    assert (result.returncode, result.stdout, report["steps"], report["error"]) == (1, "", 6, None)
    (leak,) = report["leaks"]
    assert (leak["holder"], leak["kept_at"]["line"]) == ("kept", 10)
    assert "Leak: `kept` grows by" in result.stderr


def test_ctrl_c_reports_what_was_alive(tmp_path):
    result, report = measure(tmp_path, "train.py", "stop")
    assert (result.returncode, report["error"]) == (1, "KeyboardInterrupt")
    assert {each["holder"]: each["bytes"] for each in report["alive"]}["kept"] >= 10 * 4 * 64 * 64


def test_a_notebook_is_refused(tmp_path):
    result = command(tmp_path, "mine.ipynb", name="measure")
    assert (result.returncode, "use the %%measure magic" in result.stderr) == (2, True)
