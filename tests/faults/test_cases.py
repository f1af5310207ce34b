import json
import runpy
from pathlib import Path

import pytest

import fusedlab

FOLDER = Path(__file__).parent
LABELS = json.loads((FOLDER / "expected.json").read_text())
CAUSES = {
    "actor_critic_foreach": "optimizer step",
    "audio_summary": "outside PyTorch",
    "cached_generator_output": "stale graph",
    "class_activation_map": "backward hook",
    "function_keeps_attribute": "ctx attribute",
    "function_reuses_workspace": "write in backward",
    "function_scales_argument": "missing mark_dirty",
    "fused_qkv": "multi-output view",
    "gan_fused_adam": "optimizer step",
    "gradient_alignment": "gradient accumulation",
    "manual_descent": "leaf",
    "preview_image": "in-place method",
    "residual_block": "augmented assignment",
    "rnn_carried_state": "carried state",
    "stacked_activations": "inplace flag",
    "tangent_through_softmax": "same call",
    "trellis_table": "item assignment",
    "window_from_no_grad": "no_grad view",
}


def explain(name):
    return fusedlab.explain(runpy.run_path, str(FOLDER / "cases" / f"{name}.py"))


@pytest.mark.parametrize("name", LABELS)
def test_labelled_script(name):
    label, report = LABELS[name], explain(name)
    assert report.blind_spots == []
    assert (report.error is not None) == label["raises"]
    if label["kind"] == "clean":
        assert report.findings == []
        return
    finding = report.findings[0]
    assert (finding.kind, finding.node) == (label["kind"], label["node"])
    assert finding.written_at.line in label["write_lines"]
    assert (
        finding.saved_at.line in label["saved_lines"]
        if label["saved_lines"]
        else not finding.saved_at
    )
    assert finding.cause == CAUSES.get(name, finding.cause)
    assert finding.written_at.source in str(report)
    assert "<svg" in report.to_html()


def test_both_places_in_a_sequential_are_told_apart_by_module():
    finding = explain("stacked_activations").findings[0]
    assert finding.saved_at.module == "Sequential.0.1 (Tanh)"
    assert finding.written_at.module == "Sequential.1.0 (ReLU)"


@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("preview_image", ["__getitem__", "detach"]),
        ("precision_switch", ["float"]),
        ("audio_summary", ["detach", "cpu", "numpy"]),
        ("fused_qkv", ["chunk"]),
        ("window_from_no_grad", ["__getitem__"]),
    ],
)
def test_says_how_the_memory_is_shared(name, ops):
    assert [alias.op for alias in explain(name).findings[0].aliases] == ops


def test_knows_an_earlier_iteration():
    assert explain("rnn_carried_state").findings[0].earlier_iteration
    assert not explain("actor_critic_foreach").findings[0].earlier_iteration
