import json
import runpy
from pathlib import Path

import pytest

import fusedlab
from fusedlab.faults.display.timeline import draw_timeline
from tests.draw.reading import texts

FOLDER = Path(__file__).parent
LABELS = json.loads((FOLDER / "expected.json").read_text())
CAUSES = {
    "actor_critic_foreach": "optimizer step",
    "audio_summary": "outside PyTorch",
    "cached_generator_output": "stale graph",
    "checkpoint_inner_gate": "augmented assignment",
    "checkpoint_reentrant": "augmented assignment",
    "class_activation_map": "backward hook",
    "compiled_encoder": "in-place method",
    "function_keeps_attribute": "ctx attribute",
    "function_reuses_workspace": "write in backward",
    "function_scales_argument": "missing mark_dirty",
    "fused_qkv": "multi-output view",
    "gan_fused_adam": "optimizer step",
    "gradient_alignment": "gradient accumulation",
    "image_token_splice": "leaf",
    "jacobian_penalty": "in-place method",
    "manual_descent": "leaf",
    "negative_queue": "item assignment",
    "precision_switch": "augmented assignment",
    "prefetch_thread": "in-place method",
    "prenorm_stream": "augmented assignment",
    "preview_image": "in-place method",
    "residual_block": "augmented assignment",
    "rnn_carried_state": "carried state",
    "route_decoder": "item assignment",
    "split_then_rescale": "multi-output view",
    "stacked_activations": "inplace flag",
    "tangent_through_softmax": "same call",
    "trellis_table": "item assignment",
    "unit_embeddings": "augmented assignment",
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
    assert finding.cause == CAUSES[name]
    assert finding.written_at.source in str(report)
    drawn = texts(draw_timeline(report.timeline, finding))
    assert {str(place.line) for place in (finding.saved_at, finding.written_at) if place} <= {
        *drawn
    }
    assert draw_timeline(report.timeline, finding).svg() in report.to_html()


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
