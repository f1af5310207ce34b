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


def test_the_curve_falls_with_the_budget(monkeypatch):
    case = ModelCase("torch", lambda _: resnet((8, 8, 8), 4), (8, 3, 32, 32), "Residual")
    monkeypatch.setattr(lean, "MODELS", {lean.CURVE: case})
    monkeypatch.setattr(lean, "compile_obstacle", lambda _: "too slow")
    held = {way: held for way, held, *_ in lean.curve("cpu", 0.01).rows}
    ours = [share for way, share in held.items() if way.startswith("lean")]
    assert held["stock"] > ours[0] > ours[1] > ours[2] >= ours[-1]
    assert held["checkpoints"] <= held["selective checkpoints"] < held["stock"]
