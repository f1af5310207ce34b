from types import SimpleNamespace

import pytest
from torch import nn

from fusedlab.bench import lean
from fusedlab.bench.lean import ModelCase
from fusedlab.bench.models import resnet


def test_it_measures_the_models_that_it_can_and_names_the_missing_libraries(monkeypatch):
    cases = {
        "small": ModelCase("torch", lambda _: resnet((8,), 4), (8, 3, 32, 32), "Residual"),
        "absent": ModelCase("no_such_library", lambda _: nn.Identity(), (1, 1), ""),
    }
    monkeypatch.setattr(lean, "MODELS", cases)
    result = lean.beside_checkpoints("cpu", 0.01)
    assert result.title.endswith("pip install no_such_library)")
    assert [row[0] for row in result.rows] == ["small", "median"]
    row = dict(zip(result.columns, result.rows[0], strict=True))
    assert row["stock held MiB"] == pytest.approx(17 / 4, rel=0.01)  # 17 tensors of 256 KiB
    assert row["lean held"] == pytest.approx(9 / 17, rel=0.01)
    assert row["checkpoint held"] == pytest.approx(4 / 17, rel=0.03)  # and its random states
    assert row["budget 0 held"] < row["lean held"]


def test_the_curve_falls_with_the_budget(monkeypatch):
    case = ModelCase("torch", lambda _: resnet((8, 8, 8), 4), (8, 3, 32, 32), "Residual")
    monkeypatch.setattr(lean, "MODELS", {lean.CURVE: case})
    monkeypatch.setattr(lean, "compile_obstacle", lambda _: "too slow")
    held = {way: held for way, held, *_ in lean.curve("cpu", 0.01).rows}
    ours = [share for way, share in held.items() if way.startswith("lean")]
    assert held["stock"] > ours[0] > ours[1] > ours[2] >= ours[-1]
    assert held["checkpoints"] <= held["selective checkpoints"] < held["stock"]


def test_the_language_model_has_its_own_loss(monkeypatch):
    class Model(nn.Sequential):
        def forward(self, tokens, labels):
            logits = super().forward(tokens).flatten(0, 1)
            return SimpleNamespace(loss=nn.functional.cross_entropy(logits, labels.flatten()))

    def make(_):
        return Model(nn.Embedding(512, 8), nn.Tanh(), nn.Linear(8, 2048))

    monkeypatch.setattr(lean, "LANGUAGE_MODEL", ModelCase("torch", make, (4, 256), "Tanh"))
    logits = {way: mib / 8 for way, mib, _ in lean.language_model("cpu", 0.01).rows}
    assert logits["stock"] == pytest.approx(3, rel=0.02)
    assert logits["budget 0"] < 1.3
