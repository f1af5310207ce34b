"""PyTorch draws every mask, and `lean` holds it as bits."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fusedlab
from tests.recompute.oracle import assert_exact, assert_same

DROPOUTS = {
    "module": nn.Dropout(0.3),
    "function": lambda x: F.dropout(x, 0.3),
    "torch.dropout": lambda x: torch.dropout(input=x, p=0.3, train=True),
    "in place": nn.Dropout(0.3, inplace=True),
    "in place on a slice": lambda x: F.dropout(x[:, ::2], 0.3, inplace=True),
    "transposed": lambda x: F.dropout(x.mT, 0.3),
    "expanded": lambda x: F.dropout(x[:1].expand(x.shape), 0.3),
    "1d": lambda x: F.dropout1d(x.flatten(2), 0.3),
    "1d with no batch": lambda x: F.dropout1d(x.flatten(0, 2), 0.3),
    "2d": nn.Dropout2d(0.3),
    "3d in place": nn.Dropout3d(0.3, inplace=True),
    "alpha": nn.AlphaDropout(0.3),
    "feature alpha": nn.FeatureAlphaDropout(0.3),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", DROPOUTS)
def test_a_dropout_is_stocks_and_its_mask_is_held_as_bits(name, dtype, device):
    x = torch.randn(8, 16, 5, 6, dtype=dtype).to(device)
    report = assert_exact(
        nn.Linear(6, 6, dtype=dtype).to(device), lambda model: DROPOUTS[name](model(x))
    )
    assert report.freed["dropout_noise"] > 0
    assert report.held_bytes - report.held["an input"] <= x.numel() // 8 + x.itemsize


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", [name for name in DROPOUTS if "alpha" not in name])
def test_the_dropped_tensor_is_recomputed_from_the_bits(name, dtype, device):
    x = torch.randn(7, 9, 5, 3, dtype=dtype).to(device)  # not a whole number of bytes

    def forward(model):
        return DROPOUTS[name](F.gelu(model(x))).sin()

    assert assert_exact(nn.Linear(3, 5, dtype=dtype).to(device), forward).freed["mul"] > 0


def test_a_pass_that_is_replayed_from_a_stored_random_state_draws_the_same_masks():
    model, x = nn.TransformerEncoderLayer(8, 2, 16), torch.randn(24, 2, 8)
    state = torch.get_rng_state()
    with torch.no_grad():
        first = model(x)
    after = torch.get_rng_state()
    torch.set_rng_state(state)
    with fusedlab.lean():
        again = model(x)
    torch.testing.assert_close(again, first)
    assert_same(torch.get_rng_state(), after)


def test_masks_are_fresh_unbiased_and_follow_the_seed(device):
    x = torch.ones(100_000, device=device, requires_grad=True)

    def masks():
        torch.manual_seed(3)
        with fusedlab.lean():
            return [F.dropout(x, 0.3), F.dropout(x, 0.3)]

    first, second = masks()
    assert_same(masks(), [first, second])
    assert (first == 0).float().mean().item() == pytest.approx(0.3, abs=0.01)
    assert ((first == 0) & (second == 0)).float().mean().item() == pytest.approx(0.09, abs=0.01)
    assert_same(torch.autograd.grad(first.sum(), x)[0], first.detach())


def test_where_there_is_no_mask_dropout_is_pytorchs():
    x = torch.randn(64, requires_grad=True)
    with fusedlab.lean():
        assert F.dropout(x, 0.0) is x
        assert F.dropout(x, 0.5, training=False) is x
        assert not F.dropout(x, 1.0).any()
        with pytest.raises(ValueError, match="between 0 and 1"):
            F.dropout(x, 1.5)
        with pytest.raises(RuntimeError, match="leaf Variable"):
            F.dropout(x, 0.5, inplace=True)


ATTENTIONS = {
    "plain": {},
    "causal": {"is_causal": True},
    "scaled": {"scale": -0.3},
    "grouped": {"enable_gqa": True},
    "bool mask": {"attn_mask": torch.ones(24, 24).tril(-1).bool()},  # the first row is all masked
    "float mask": {"attn_mask": torch.linspace(-2, 2, 24).expand(2, 1, 24, 24)},
}


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_holds_one_score_matrix_of_three(name, precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    x = torch.randn(2, 4, 24, 6, dtype=dtype)

    def forward(model):
        query = model(x)
        key = query[:, :2] if name == "grouped" else query
        with torch.autocast("cpu", enabled=precision == "autocast"):
            return F.scaled_dot_product_attention(
                query, key, key, dropout_p=0.2, **ATTENTIONS[name]
            )

    report = assert_exact(nn.Linear(6, 6, dtype=dtype), forward)
    assert report.freed_bytes >= 2 * (scores := 2 * 4 * 24 * 24) * 4 - scores // 8 - 4


@pytest.mark.parametrize("p", [0.0, 0.2])
def test_a_softmax_before_attention_is_not_mistaken_for_its_own(p):
    x = torch.randn(2, 2, 8, 8)

    def forward(model):
        weights = model(x).softmax(-1)
        return F.scaled_dot_product_attention(weights, x.exp(), weights * x, dropout_p=p)

    assert_exact(nn.Linear(8, 8), forward)


@pytest.mark.parametrize("need_weights", [False, True])
def test_the_dropout_in_multihead_attention_is_reached(need_weights):
    x = torch.randn(24, 2, 8)
    model = nn.MultiheadAttention(8, 2, dropout=0.2)
    forward = lambda model: model(x, x, x, need_weights=need_weights)[0]  # noqa: E731
    assert assert_exact(model, forward).freed.keys() >= {"dropout_noise", "mul"}


@pytest.mark.parametrize(
    "options",
    [
        {"key": torch.ones(2, 4, 8, 6).double()},
        {"key": torch.ones(2, 4, 8, 5)},
        {"value": torch.ones(2, 4, 7, 6)},
        {"attn_mask": torch.ones(8, 8).long()},
        {"attn_mask": torch.ones(8, 8), "is_causal": True},
    ],
)
def test_attention_refuses_what_stock_refuses(options):
    x = torch.ones(2, 4, 8, 6)
    messages = []
    for block in (nullcontext, fusedlab.lean):
        with block(), pytest.raises(RuntimeError) as caught:
            F.scaled_dot_product_attention(
                **{"query": x, "key": x, "value": x} | options, dropout_p=0.1
            )
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_attentions_values_may_be_freed():
    x = torch.randn(2, 2, 16, 8, requires_grad=True)
    with fusedlab.lean() as report:
        result = torch.nn.functional.scaled_dot_product_attention(
            x, x, (x * 1).sin(), dropout_p=0.1
        )
    assert result.requires_grad
    assert "sin" in report.freed
