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
