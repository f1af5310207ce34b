"""Each lesson in JupyterLab in Chromium: run it, move a control, and see the verdict change."""

import os
import re

import pytest
from playwright.sync_api import expect

from tests.lab.browser import CHROMIUM, jupyterlab, lesson_after_run_all
from tests.lab.course import FOLDER, LESSONS

# The control's label, the option to click or None, and the verdict before and after.
MOVES = {
    "00": ("fused", None, "Version error", "the gradient matches"),
    "01": ("dropout inplace", None, "Version error", "the gradient matches"),
    "02": ("write to", "input", "These save their output", "These save their input"),
    "03": ("slope", None, "μ = 0.70", "μ = 0.65"),
    "04": ("step", None, "Backward would raise", "as it was saved"),
    "05": ("custom saves", "x", "2401.6", "1617.6"),
    "06": ("step too early", None, "Silently wrong", "the gradient matches"),
    "07": ("bool not", None, "bool tensor", "the gradient matches"),
    "08": ("layer", "fused", "Eager moves", "Fused moves"),
    "09": ("repair", "none", "the gradient matches", "Version error"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if CHROMIUM is None:
        reason = "no Chromium on the PATH"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    with jupyterlab(tmp_path_factory.mktemp("lab"), FOLDER) as address:
        yield address


@pytest.mark.parametrize("name", LESSONS)
def test_a_control_changes_the_verdict(server, name):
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
