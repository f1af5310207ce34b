"""Each patch is judged by plain PyTorch: the patched script must print what its twin prints."""

import json
from functools import reduce
from pathlib import Path

import pytest

from tests.autofix.patching import START, added_lines, patch_for, printed_by
from tests.autofix.scripts import SCRIPTS

FAULTS = Path(__file__).parents[1] / "faults"
LABELS = json.loads((FAULTS / "fix_cases/expected.json").read_text())


def assert_fixed(folder, text, twin):
    script = folder / "script.py"
    script.write_text(text, "utf-8")
    (folder / "twin.py").write_text(twin, "utf-8")
    patch = patch_for(script).applied()
    assert patch.is_written, patch.verdict
    assert printed_by(script) == printed_by(folder / "twin.py")


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_mechanical_fault_is_fixed(tmp_path, name):
    text, replacements = SCRIPTS[name]
    twin = reduce(lambda text, pair: text.replace(*pair), replacements.items(), text)
    assert_fixed(tmp_path, START + text, START + twin)


@pytest.mark.parametrize("name", LABELS)
def test_a_labelled_script_is_fixed_or_left_alone(tmp_path, name):
    script = FAULTS / "fix_cases" / f"{name}.py"
    if LABELS[name]["patch"]:
        assert_fixed(tmp_path, script.read_text(), script.with_suffix(".fixed.py").read_text())
    else:
        assert patch_for(script).changes == []


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("audio_summary", "samples = samples / abs(samples).max()"),
        ("checkpoint_reentrant", "hidden = hidden + update"),
        ("function_reuses_workspace", "slope = slope * upstream"),
        ("gradient_alignment", "regulariser = (model.weight * model.weight.grad.clone()).sum()"),
        ("negative_queue", "negatives = query @ self.bank.T.clone()"),
        ("prefetch_thread", "prediction = model(staging.clone())"),
        ("route_decoder", "allowed = scores.masked_fill(visited.clone(), -1e9)"),
        ("stacked_activations", "head = nn.Sequential(nn.ReLU(inplace=False), nn.Linear(4, 2))"),
    ],
)
def test_the_patch_is_the_one_line_that_a_person_would_change(name, line):
    assert added_lines(patch_for(FAULTS / "cases" / f"{name}.py")) == [line]


@pytest.mark.parametrize(
    "write", ["h.data[0] += 1", "h.data.mul_(2)", "h.detach()[:2].zero_()", "h.view(2, 2)[0] = 1"]
)
def test_no_patch_sends_the_write_to_a_copy_that_is_thrown_away(tmp_path, write):
    script = tmp_path / "script.py"
    forward = "h = torch.randn(4, requires_grad=True) * 2\nloss = h.sin().sum()\n"
    script.write_text(f"{START}{forward}{write}\nloss.backward()\n")
    assert added_lines(patch_for(script)) == ["loss = h.clone().sin().sum()"]
