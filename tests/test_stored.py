"""What users saved with a release must load in every later one. Never rewrite the files."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from fusedlab.functional import zonotope_relu

CHECKPOINT = Path(__file__).parent / "stored" / "checkpoint_format_1.pt"
FUSED_MODEL = CHECKPOINT.with_name("fused_model_format_1.pt")
DROPOUTS = {"0.2": 0.2, "0.5": 0.3, "1": 0.1, "3": 0.1}
CHANNELWISE = ("0.5", "3")


@pytest.fixture
def stored():
    stored = torch.load(CHECKPOINT, weights_only=False)
    stored["model"].load_state_dict(stored["state"])
    return stored


def in_plain_pytorch(weights, x, drop):
    """The stored model. Only the zonotope layer is ours, as PyTorch has none."""

    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    x = drop("0.2", F.gelu(linear("0.0", x)))
    x = drop("0.5", linear("0.3", x).relu())
    x = drop("1", linear("0.6", x).relu())
    x = drop("3", F.leaky_relu(linear("2", x), 0.2))
    x = torch.cat([x[:, :1], x[:, 1:3].tanh(), x[:, 3:]], 1)
    x = torch.cat([x[:, :2].relu(), x[:, 2:]], 1)
    return zonotope_relu(x, weights["6.slopes"])


def test_the_pickled_model_gives_the_stored_output(stored):
    assert_close(stored["model"](stored["input"]), stored["output"])


@pytest.mark.parametrize("training", [False, True])
def test_the_pickled_model_drops_and_learns_as_plain_pytorch_does(stored, training):
    model, x = stored["model"].double().train(training), torch.randn(2048, 4, 4).double()
    is_nonzero = {}
    for name in DROPOUTS:
        model.get_submodule(name).register_forward_hook(
            lambda _, args, output, name=name: is_nonzero.update({name: output != 0})
        )

    def drop_the_same(name, activated):
        p, is_live = DROPOUTS[name] * training, activated != 0
        is_dropped = is_live & ~is_nonzero[name]
        assert is_dropped.sum() / is_live.sum() == pytest.approx(p, rel=0.15)
        splits_a_channel = (is_dropped.any(2) & is_nonzero[name].any(2)).any()
        assert splits_a_channel == (training and name not in CHANNELWISE)
        return activated * is_nonzero[name] / (1 - p)

    weights = dict(model.named_parameters())
    got = model(x)
    want = in_plain_pytorch(weights, x, drop_the_same)
    assert_close(got, want)
    grad = torch.randn_like(want)
    assert_close(*(torch.autograd.grad(y, list(weights.values()), grad) for y in (got, want)))


def test_a_model_that_was_pickled_after_fuse_trains_with_the_same_masks():
    stored = torch.load(FUSED_MODEL, weights_only=False)
    model = stored["model"]
    torch.manual_seed(1)
    output = model(stored["input"])
    (gradient,) = torch.autograd.grad(output.exp().sum(), model[0].weight)
    assert_close((output, gradient), (stored["output"], stored["gradient"]))
