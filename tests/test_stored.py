"""What users saved with the first release must load in every later one. Never rewrite the file."""

from pathlib import Path

import torch

CHECKPOINT = Path(__file__).parent / "stored" / "checkpoint_format_1.pt"


def test_a_pickled_model_with_every_module_loads_and_trains():
    stored = torch.load(CHECKPOINT, weights_only=False)
    model = stored["model"]
    model.load_state_dict(stored["state"])
    torch.testing.assert_close(model(stored["input"]), stored["output"])
    model.train()(stored["input"]).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
