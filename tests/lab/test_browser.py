"""Each lesson in JupyterLab in Chromium: run it, move a control, and see the verdict change."""

import os
import re

import nbformat
import pytest
from playwright.sync_api import expect

from tests.lab.browser import CHROMIUM, IDLE, command, jupyterlab, lesson_after_run_all
from tests.lab.course import FOLDER, LESSONS, read

# The control's label, the option to click or None, and the verdict before and after.
MOVES = {
    "00": ("fused", None, "Version error", "the gradient matches"),
    "01": ("dropout inplace", None, "Version error", "the gradient matches"),
    "02": ("write to", "input", "These save their output", "These save their input"),
    "03": ("way", "stack", "Version error", "the gradient matches"),
    "04": ("step", None, "Works", "the gradient on"),
    "05": ("activation", "ReLU", "out of place 8.0", "out of place 5.0"),
    "06": ("step too early", None, "Silently wrong", "the gradient matches"),
    "07": ("use", "residual", "the gradient matches", "Silently wrong"),
    "08": ("layer", "fused", "Eager moves", "Fused moves"),
    "09": ("net", "GELU", "stock 6.5", "fused 4.6"),
    "11": ("your guess", "weights", "Choose", "The answer: held activations"),
    "19": ("keep", "loss.item()", "Leak", "No leak found"),
    "13": ("activation", "GELU", "Profiler: 2 MiB", "Profiler: 3 MiB"),
    "14": ("n", "16", "6 segments", "4 segments"),
    "16": ("bool not", None, "bool tensor", "the gradient matches"),
    "17": ("slope", None, "μ = 0.75", "μ = 0.71"),
}
ONE_FOR_EACH_CONTROL = ("01", "02", "17", "04")  # checkbox, buttons, slider, stepper
STEPPER = """import torch
from fusedlab import lab
@lab.stepper
def wide():
    activations = torch.randn(2, 8, requires_grad=True).exp()
    activations[0] *= activations[1]"""
TEACHERS_CELLS = [
    "import time\nfrom fusedlab import lab",
    """@lab.panel(n=(1, 3))
def slow(n=1):
    time.sleep(60 * (n == 2))
    return lab.verdict(f"n is {n}"), lab.bars({"n": n}, "")""",
    "lab.show(lab.bars({'no controls': 1}, ''))",
]
STATE_CELLS = [
    "import sys, time\nfrom matplotlib import pyplot as plt\nfrom fusedlab import lab\nruns = []",
    """@lab.panel(lr=(1e-4, 1e-2))
def plots(lr=1e-3):
    print("a warning", file=sys.stderr) if not runs else None
    plt.plot([0, lr])
    plt.show()
    return lab.verdict(f"lr is {lr}"), lab.bars({"loss": -1.5, "gain": 3}, "")""",
    """@lab.panel()
def long():
    runs.append(1)
    yield 0.5
    time.sleep(60 * (len(runs) == 2))
    return lab.verdict(f"run {len(runs)}")""",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if CHROMIUM is None:
        reason = "no Chromium on the PATH"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    home = tmp_path_factory.mktemp("lab")
    with jupyterlab(home, FOLDER) as address:
        notebook = read(LESSONS[0])
        notebook.cells = [nbformat.v4.new_code_cell(cell) for cell in TEACHERS_CELLS]
        nbformat.write(notebook, home / "notebooks/teacher.ipynb")
        notebook.cells = [nbformat.v4.new_code_cell(STEPPER)]
        nbformat.write(notebook, home / "notebooks/pictures.ipynb")
        notebook.cells = [nbformat.v4.new_code_cell(cell) for cell in STATE_CELLS]
        nbformat.write(notebook, home / "notebooks/state.ipynb")
        yield address


@pytest.mark.parametrize("name", [name for name in LESSONS if name[:2] in MOVES])
def test_a_control_changes_the_verdict(server, name, pytestconfig):
    if name[:2] not in ONE_FOR_EACH_CONTROL and not pytestconfig.getoption("--every-lesson"):
        pytest.skip("needs --every-lesson")
    label, option, before, after = MOVES[name[:2]]
    with lesson_after_run_all(server, name) as page:
        caption = page.locator("label", has_text=re.compile(f"^{label}$"))
        panel = page.locator(".fusedlab-panel", has=caption).first
        control = panel.locator(".widget-hbox > div", has=caption)
        verdict = panel.locator(".fusedlab-verdict").first
        expect(verdict).to_contain_text(before, timeout=60_000)
        if option:
            control.locator(f"button[data-value='{option}']").click()
        elif control.locator(".noUi-handle").count():
            key = "ArrowLeft" if label == "step" else "ArrowRight"
            control.locator(".noUi-handle").press(key)
        else:
            control.locator("input").click()
        expect(verdict).to_contain_text(after, timeout=60_000)
        assert page.locator("[data-mime-type$='stderr']").count() == 0
        assert page.locator(".jp-OutputArea").get_by_text("model not found").count() == 0


def test_a_puzzle_answers_an_edit_and_the_score_follows(server):
    with lesson_after_run_all(server, "12_puzzles.ipynb") as page:
        score = page.locator(".fusedlab-verdict", has_text="of 40 points")
        expect(score).to_contain_text("0 of 40", timeout=60_000)
        cell = page.locator(".jp-CodeCell", has_text="def twice_plus_one")
        editor, verdict = cell.locator(".cm-content"), cell.locator(".fusedlab-verdict")
        start = '@lab.exercise("no new tensor")\ndef twice_plus_one(x):\n    return '
        typo = re.compile(r"x.mull_\(2\) \(line 3 of cell \[\d+\]\) raised AttributeError")
        for line, reply in (("x.mull_(2)", typo), ("x.mul_(2).add_(1)", "Solved")):
            editor.fill(start + line)
            editor.press("Control+Enter")
            expect(verdict).to_contain_text(reply, timeout=60_000)
        command(page, "notebook:run-all-below")
        expect(score).to_contain_text("1 of 40", timeout=60_000)
        assert page.locator(".lm-MenuBar-item", has_text="Nbgrader").count() == 0


def test_a_panel_survives_the_stop_button_a_narrow_window_a_restart_and_a_second_visit(server):
    patiently = {"timeout": 60_000}
    with lesson_after_run_all(server, "teacher.ipynb") as page:
        panel, stills = page.locator(".fusedlab-panel").first, page.locator(".fusedlab-still img")
        expect(stills).to_have_count(2, **patiently)
        expect(stills.first).to_be_hidden()
        expect(page.locator(".jp-CodeCell .cm-lineNumbers").first).to_be_visible()

        panel.locator(".noUi-handle").press("ArrowRight")
        expect(panel.get_by_text("Running…")).to_be_visible(**patiently)
        command(page, "notebook:interrupt-kernel")
        expect(panel.locator(".fusedlab-verdict")).to_contain_text("Interrupted", **patiently)
        expect(panel.get_by_role("button", name="Run")).to_be_visible()
        page.wait_for_timeout(500)  # what comes sooner counts as made before the stop
        panel.locator(".noUi-handle").press("ArrowRight")
        expect(stills.first).to_have_attribute("alt", "• n is 3", **patiently)

        page.set_viewport_size({"width": 600, "height": 1400})
        assert panel.locator("svg").bounding_box()["width"] > 550 > panel.bounding_box()["width"]

        command(page, "docmanager:save")
        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        expect(panel.get_by_text("has stopped or restarted")).to_be_visible(**patiently)
        expect(panel.locator(".fusedlab-controls")).to_have_css("pointer-events", "none")

        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        page.reload()
        page.wait_for_function(IDLE)
        expect(page.get_by_text("model not found")).to_have_count(2, **patiently)
        shown = page.locator(".jp-Notebook").inner_text()
        assert ("model not found" in shown, shown.count("Run All Cells")) == (False, 2)
        expect(stills.first).to_be_visible()
        expect(stills.first).to_have_attribute("alt", "• n is 3")


def test_a_stepper_fits_the_window_or_keeps_its_scroll_position(server):
    with lesson_after_run_all(server, "pictures.ipynb") as page:
        result, back = page.locator(".fusedlab-result"), page.get_by_text("Back", exact=True)
        expect(result).to_contain_text("Version error")
        assert result.evaluate("box => box.scrollWidth <= box.clientWidth")
        page.set_viewport_size({"width": 700, "height": 1400})
        page.wait_for_function("document.querySelector('.fusedlab-result').clientWidth < 400")
        result.evaluate("box => box.scrollLeft = 50")
        back.click()
        expect(result).not_to_contain_text("Version error")
        assert result.evaluate("box => box.scrollLeft") == 50
        assert back.evaluate("button => button.scrollWidth <= button.clientWidth")


def test_a_panel_tells_the_truth_about_its_settings_its_runs_and_its_kernel(server):
    patiently = {"timeout": 60_000}
    with lesson_after_run_all(server, "state.ipynb") as page:
        plots, long = (page.locator(".fusedlab-panel").nth(at) for at in (0, 1))
        expect(long).to_contain_text("run 1", **patiently)
        expect(plots.locator(".widget-readout")).to_have_text("0.0010")
        expect(plots.locator(".fusedlab-verdict")).to_have_text("• lr is 0.001")
        plots.locator(".noUi-handle").press("ArrowRight")
        expect(plots.locator(".fusedlab-verdict")).to_have_text("• lr is 0.0011", **patiently)
        expect(plots.locator("image")).to_have_count(1)

        run = long.get_by_role("button", name="Run")
        run.evaluate("button => { button.click(); button.click() }")
        expect(long.get_by_text("Running…")).to_be_visible(**patiently)
        command(page, "notebook:interrupt-kernel")
        expect(long).to_contain_text("Interrupted", **patiently)
        page.wait_for_timeout(1000)
        expect(long).to_contain_text("Interrupted")
        run.click()
        expect(long).to_contain_text("run 3", **patiently)

        command(page, "docmanager:save")
        page.reload()
        page.wait_for_function(IDLE)
        plots.locator(".noUi-handle").press("ArrowRight")
        expect(plots).to_contain_text("a save keeps the old picture", **patiently)
        expect(plots.get_by_text("has stopped or restarted")).to_be_hidden()

        session = "jupyterapp.shell.currentWidget.sessionContext"
        for change in ("shutdown()", "changeKernel({name: 'python3'}).then(() => null)"):
            page.evaluate(f"{session}.{change}")
            expect(plots.get_by_text("has stopped or restarted")).to_be_visible(**patiently)
        page.wait_for_function(IDLE)
        expect(plots.locator(".fusedlab-controls")).to_have_css("pointer-events", "none")

        page.reload()
        page.wait_for_function(IDLE)
        expect(page.get_by_text("model not found")).to_have_count(2, **patiently)
        shown = page.locator(".jp-Notebook").inner_text()
        assert ("model not found" in shown, shown.count("a warning")) == (
            False,
            2,
        )  # and its source
