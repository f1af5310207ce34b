"""The labelled scripts, with their tensors made on a GPU."""

import runpy

import pytest
import torch

import fusedlab
from tests.faults.test_cases import FOLDER, LABELS

# Their labels hold on the CPU alone.
CPU_ONLY = {
    "audio_summary": "on CUDA, .cpu() makes a copy, so the script is right",
    "clean_swap_and_restore": "it calls .numpy()",
    "precision_switch": "it names the CPU's autocast",
}


def run_on(device, name):
    with torch.device(device):
        return runpy.run_path(str(FOLDER / "cases" / f"{name}.py"))


def check_label(device, name):
    label, report = LABELS[name], fusedlab.explain(run_on, device, name)
    assert (report.error is not None) == label["raises"]
    if label["kind"] == "clean":
        assert report.findings == []
        return
    finding = report.findings[0]  # not its node, as CUDA has kernels and nodes of its own
    assert finding.kind == label["kind"]
    assert finding.written_at.line in label["write_lines"]
    assert not label["saved_lines"] or finding.saved_at.line in label["saved_lines"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(LABELS.keys() - CPU_ONLY.keys()))
def test_labelled_script_on_cuda(name):
    check_label("cuda", name)


@pytest.mark.parametrize("name", sorted(LABELS.keys() - {"compiled_encoder"}))  # which is slow
def test_choosing_the_device_changes_no_finding(name):
    check_label("cpu", name)


def test_a_scripts_tensors_go_to_the_chosen_device():
    names = run_on("meta", "clean_conv_norm_relu")
    modules = [value for value in names.values() if isinstance(value, torch.nn.Module)]
    assert {p.device.type for module in modules for p in module.parameters()} == {"meta"}
