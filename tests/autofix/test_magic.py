import linecache
import signal
import sys

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

from fusedlab.autofix.rerun import ForkServer

BUG = """y = torch.ones(2, requires_grad=True).exp()
y += 1  # <b>é
y.sum().backward()
"""
SILENT = BUG.replace("y +=", "y.data +=")


@pytest.fixture
def shell(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # IPython replaces it
    shell = InteractiveShell.instance()
    shell.reset(new_session=False)
    run(shell, "%reload_ext fusedlab\nimport torch")
    return shell


def run(shell, cell):
    return shell.run_cell(cell, store_history=True)


@pytest.mark.parametrize(
    "top",
    [
        "%%explain\n",
        "%%explain\n\n\n",
        "\n%%explain\n",
        "%%explain\n%%time\n\n",
        "%%time\n%%explain\n",
    ],
)
def test_lines_have_the_numbers_that_the_editor_shows(shell, top):
    cell = run(shell, top + BUG)
    line = top.count("\n") + 2
    place = f"line {line} of cell [{cell.execution_count}]"
    assert (
        f"on {place} overwrote what ExpBackward0 saved on line {line - 1} (" in cell.result.verdict
    )
    assert cell.result.findings[0].written_at.source == "y += 1  # <b>é"
    assert "y" in shell.user_ns


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_another_error_stops_the_notebook_after_the_findings(shell, error):
    with capture_output() as captured:
        cell = run(shell, f"%%explain\n{SILENT}raise {error.__name__}")
    assert isinstance(cell.error_in_exec, error)
    assert captured.outputs[0].data["text/plain"].startswith("Silently wrong")


@pytest.mark.parametrize(("last", "shown"), [("6 * 7", ["42"]), ("6 * 7;", []), ("x = 1", [])])
def test_the_last_expression_is_shown(shell, last, shown):
    with capture_output() as captured:
        shell.run_cell_magic("explain", "", last)
    assert [output.data["text/plain"] for output in captured.outputs] == shown


def test_a_forward_in_an_earlier_cell_is_said_to_be_unrecorded(shell):
    forward, _, backward = BUG.rstrip().rpartition("\n")
    run(shell, forward)
    assert "before the recording" in run(shell, f"%%explain\n{backward}").result.findings[0].fix


def test_an_unknown_option_runs_nothing(shell):
    assert "takes --diff, --fix" in str(run(shell, "%%explain --fixx\nx = 1").error_in_exec)
    assert "x" not in shell.user_ns


def test_fix_shows_the_fixed_cell_and_the_kernel_runs_the_cell_once(shell, tmp_path):
    run(
        shell,
        f"runs = torch.zeros(()).share_memory_(); log = open({str(tmp_path / 'log')!r}, 'w', 1)",
    )
    body = f"runs += 1\n%time print('ran', file=log)\n{BUG}"
    cell = run(shell, f"%%explain --fix\n{body}")
    fixed = body.replace("y += 1", "y = y + 1").rstrip()
    assert repr(cell.result).endswith(f"# cell [{cell.execution_count}], fixed\n{fixed}")
    assert "&lt;b&gt;é" in cell.result._repr_html_().rpartition("<pre")[2]
    shell.user_ns["log"].close()
    assert (shell.user_ns["runs"], (tmp_path / "log").read_text()) == (1, "ran\n")


NET = """import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        y = torch.relu(super().forward(x))
        y += x
        return y
net = Net(2, 2)
"""
USE = "net(torch.ones(2)).sum().backward()"


@pytest.mark.parametrize("top", ["", "\n\n", "%%time\n", "%%capture\n\n"])
def test_a_model_from_an_earlier_cell_has_its_cell_and_line(shell, top):
    model = run(shell, top + NET)
    place = run(shell, f"%%explain\n{USE}").result.findings[0].written_at
    assert (place.cell, place.line) == (model.execution_count, 5 + top.count("\n"))
    assert place.source == "y += x"


def test_fix_reaches_earlier_cells_and_replays_only_what_is_needed(shell):
    unrelated = run(shell, "import time\nslow = time.time() < 0")
    typed = "%%time\n%pwd\n" + NET + "net = torch.nn.Sequential(net, torch.nn.Tanh(), drop)\n"
    layer = run(shell, "%pwd\ndrop = torch.nn.Dropout(0.1, inplace=True)")
    model = run(shell, typed)
    run(shell, "net.missing\nnet = None")  # it failed, and so did nothing
    patch = run(shell, f"%%explain --fix\n{USE}").result.patch
    fixed = typed.replace("y += x", "y = y + x")
    assert f"# cell [{model.execution_count}], fixed\n{fixed}" in patch.shown, patch.verdict
    assert f"[{layer.execution_count}], fixed\n%pwd\ndrop = torch.nn.Dropout(0.1, inplace=F" in (
        patch.shown
    )
    assert f"[{unrelated.execution_count}]" not in patch.verdict
    with pytest.raises(RuntimeError, match="inplace"):
        shell.user_ns["net"](torch.ones(2)).sum().backward()


ALIASED = """y = w.exp()
z = y if settings["keep"] else y * 1
y += 1
(y * z).sum().backward()
"""


@pytest.mark.parametrize(
    "change",
    [
        "def configure(**new):\n    settings.update(new)\nconfigure(keep=True)",
        "while True:\n    settings.update(keep=True)\n    raise KeyboardInterrupt",
    ],
    ids=["by a helper", "by a loop that was stopped"],
)
def test_a_proof_is_for_the_kernels_settings(shell, change):
    run(shell, "def start():\n    global w\n    w = torch.ones(2, requires_grad=True)")
    run(shell, "start()\nsettings = {'keep': False}")
    run(shell, change)
    run(shell, ALIASED)  # it fails, and then the user adds the magic
    assert "+y = w.exp().clone()" in run(shell, "%%explain --diff\n" + ALIASED).result.patch.diff


def test_no_patch_for_a_state_that_cannot_be_replayed(shell):
    shell.push({"given": torch.ones(2, requires_grad=True)})
    patch = run(shell, "%%explain --diff\ngiven.exp().add_(1).sum().backward()").result.patch
    assert (patch.changes, "`given`" in patch.verdict) == ([], True)


def test_a_choice_can_be_in_an_earlier_cell(shell):
    run(shell, "student, teacher = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)")
    run(shell, "optimizer = torch.optim.SGD(student.parameters())")
    made = run(shell, "x = torch.ones(2)\ntarget = teacher(x)")
    loop = "for _ in range(3):\n    (student(x) - target).square().sum().backward()\n"
    report = run(shell, f"%%explain --fix --choice 1\n{loop}    optimizer.step()").result
    fixed = (
        f"# cell [{made.execution_count}], fixed\nx = torch.ones(2)\ntarget = teacher(x).detach()"
    )
    assert report.patch.shown.strip() == fixed, report.patch.verdict
    assert "+target = teacher(x).detach()" in report.findings[0].choices[0].diff


@pytest.mark.parametrize(
    "body",
    [
        BUG.replace("y += 1", "%time y += 1"),
        "%%capture\n" + BUG,
        "import asyncio; await asyncio.sleep(0)\n" + BUG,
        "!echo \\\n  two lines\n" + BUG,
    ],
    ids=["%time", "%%capture", "await", "a joined line"],
)
def test_ipythons_syntax_works_as_typed(shell, body):
    place = run(shell, "%%explain\n" + body).result.findings[0].written_at
    assert (place.source, place.library) == ("y += 1  # <b>é", None)
    assert "y += 1" in body.split("\n")[place.line - 2]


def test_a_class_that_was_defined_again_is_called_old_code(shell):
    run(shell, NET)
    again = run(shell, NET.replace("y += x", "y = y + x").removesuffix("net = Net(2, 2)\n"))
    verdict = run(shell, f"%%explain --fix\n{USE}").result.patch.verdict
    assert f"holds old code. `Net` was defined again in cell [{again.execution_count}]" in verdict


def test_an_imported_file_is_fixed_once(shell, tmp_path, monkeypatch):
    (file := tmp_path / "imported_once.py").write_text(NET)
    monkeypatch.syspath_prepend(tmp_path)
    run(shell, "from imported_once import net")
    verdicts = [run(shell, f"%%explain --fix\n{USE}").result.patch.verdict for _ in range(2)]
    assert "holds old code" in verdicts[1]
    assert file.read_text() == NET.replace("y += x", "y = y + x")


def test_stop_during_the_search_leaves_the_finding(shell, monkeypatch):
    monkeypatch.setattr(ForkServer, "run", lambda *_: signal.raise_signal(signal.SIGINT))
    report = run(shell, "%%explain --fix\n" + BUG).result
    assert (len(report.findings), report.patch.verdict) == (1, "No patch: interrupted.")


def test_a_later_cell_may_look_at_any_name(shell):
    patch = run(shell, "%%explain --diff\n" + BUG.replace("y = ", "seen = y = ")).result.patch
    assert ".exp().clone()" in patch.diff


def test_cells_are_named_under_ipython_7_too(shell, monkeypatch):
    first = run(shell, "def overwrite(y):\n    y += 1")
    monkeypatch.delattr(type(shell.compile), "format_code_name", raising=False)
    monkeypatch.setattr(linecache, "_ipython_cache", linecache.cache, raising=False)
    second = run(shell, "%%explain\n" + BUG.replace("y += 1", "overwrite(y)"))
    assert second.result.findings[0].written_at.cell == first.execution_count
