import linecache

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

BUG = """y = torch.ones(2, requires_grad=True).exp()
y += 1  # <b>é
y.sum().backward()
"""
SILENT = BUG.replace("y +=", "y.data +=")


@pytest.fixture
def shell():
    shell = InteractiveShell.instance()
    shell.reset(new_session=False)
    shell.run_cell("%load_ext fusedlab\nimport torch")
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
    run(shell, f"runs = torch.zeros(()); log = open({str(tmp_path / 'log')!r}, 'w', 1)")
    body = f"runs += 1\n%time print('ran', file=log)\n{BUG}"
    cell = run(shell, f"%%explain --fix\n{body}")
    fixed = body.replace("y += 1", "y = y + 1").rstrip()
    assert repr(cell.result).endswith(f"# cell [{cell.execution_count}], fixed\n{fixed}")
    assert "&lt;b&gt;é" in cell.result._repr_html_().rpartition("<pre")[2]
    shell.user_ns["log"].close()
    assert (shell.user_ns["runs"], (tmp_path / "log").read_text()) == (1, "ran\n")


def test_diff_reaches_a_model_from_an_earlier_cell(shell):
    model = run(
        shell,
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        y = super().forward(x).relu()\n"
        "        y += x\n"
        "        return y\n"
        "net = Net(2, 2)",
    )
    patch = run(shell, "%%explain --diff\nnet(torch.ones(2)).sum().backward()").result.patch
    assert patch.diff.startswith(f"--- cell [{model.execution_count}]")
    assert "+        y = y + x\n" in patch.diff
    with pytest.raises(RuntimeError, match="inplace"):
        shell.user_ns["net"](torch.ones(2)).sum().backward()


def test_a_later_cell_may_look_at_any_name(shell):
    patch = run(shell, "%%explain --diff\n" + BUG.replace("y = ", "seen = y = ")).result.patch
    assert ".exp().clone()" in patch.diff


def test_shared_memory_is_not_put_at_risk(shell):
    run(shell, "runs = torch.zeros(()).share_memory_()")
    cell = run(shell, f"%%explain --fix\nruns += 1\n{BUG}")
    assert "nothing can be proved" in cell.result.patch.verdict
    assert shell.user_ns.pop("runs") == 1


def test_cells_are_named_under_ipython_7_too(shell, monkeypatch):
    first = run(shell, "def overwrite(y):\n    y += 1")
    monkeypatch.delattr(type(shell.compile), "format_code_name", raising=False)
    monkeypatch.setattr(linecache, "_ipython_cache", linecache.cache, raising=False)
    second = run(shell, "%%explain\n" + BUG.replace("y += 1", "overwrite(y)"))
    assert second.result.findings[0].written_at.cell == first.execution_count
