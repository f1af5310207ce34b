"""The generator, and the masks that it makes."""

import hashlib
import math

import pytest
import torch

from fusedlab import use_backend
from fusedlab.functional import act_dropout, relu_dropout
from fusedlab.ops.philox import philox
from tests.ops.oracle import DTYPES, KERNELS, fused, mask_like

ZEROS = ((0, 0, 0, 0), (0, 0))
ONES = ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2)
PI = ((0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0))


@pytest.mark.parametrize(
    ("given", "rounds", "words"),
    [  # the known-answer vectors of Random123
        (ZEROS, 7, "5f6fb709 0d893f64 4f121f81 4f730a48"),
        (ONES, 7, "5207ddc2 45165e59 4d8ee751 8c52f662"),
        (PI, 7, "4dfccaba 190a87f0 c47362ba b6b5242a"),
        (ZEROS, 10, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        (ONES, 10, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (PI, 10, "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_published_vectors(given, rounds, words):
    counter, key = given
    want = [int(word, 16) for word in words.split()]
    assert philox(counter, key, rounds) == want
    assert [int(word) for word in philox(tuple(map(torch.tensor, counter)), key, rounds)] == want


@pytest.mark.parametrize(("backend", "device"), KERNELS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("seed", [0, 2**32 + 5, 2**63 - 2])
def test_one_seed_gives_one_mask_everywhere(backend, device, dtype, seed):
    with use_backend(backend):
        y = fused(torch.ones(5000, dtype=dtype, device=device), "relu", 0.5, seed=seed)
    assert torch.equal(y.cpu() != 0, mask_like(torch.ones(5000), 0.5, seed=seed))


@pytest.mark.parametrize(
    ("p", "channelwise", "layout", "digest"),
    [
        (0.1, False, torch.contiguous_format, "f2445b924123"),
        (0.5, False, torch.channels_last, "4bbeb96e23a3"),
        (0.999, False, torch.contiguous_format, "f4b230165bb4"),
        (0.3, True, torch.contiguous_format, "8f729c3ea06f"),
        (0.3, True, torch.channels_last, "8f729c3ea06f"),
    ],
)
def test_a_seed_gives_the_mask_of_the_first_release(p, channelwise, layout, digest):
    torch.manual_seed(2024)
    x = torch.ones(9, 21, 19, 23).contiguous(memory_format=layout)
    keep = act_dropout(x, "relu", p, channelwise=channelwise) != 0
    assert hashlib.sha256(keep.contiguous().numpy()).hexdigest()[:12] == digest


def kept(count, p, device):
    return relu_dropout(torch.ones(count, device=device), p) != 0


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.999])
def test_rate(device, p):
    count = 2**23
    rate = 1 - kept(count, p, device).double().mean().item()
    assert abs(rate - p) < 4 * math.sqrt(p * (1 - p) / count)


@pytest.mark.parametrize(("backend", "device"), KERNELS)
@pytest.mark.parametrize("p", [1e-9, 2**-16, 0.5, 1 - 2**-16, 1 - 1e-9, 1.0])
@pytest.mark.parametrize("channelwise", [False, True])
def test_thresholds_at_the_ends_of_16_bits(backend, device, p, channelwise):
    x = torch.ones(2**9, 2**7 if backend == "numba" else 4, 2, device=device)
    with use_backend(backend):
        y = fused(x, "relu", p, channelwise=channelwise)
    assert torch.equal(y != 0, mask_like(x, p, channelwise=channelwise))


def test_independence_across_positions_and_calls(device):
    count = 2**20
    first, second = (kept(count, 0.5, device).double() * 2 - 1 for _ in range(2))
    spectrum = torch.fft.rfft(first)
    # Every lag at once. The largest of a million standard normals is about 5.
    for other, lags in ((spectrum, slice(1, None)), (torch.fft.rfft(second), slice(None))):
        correlation = torch.fft.irfft(spectrum * other.conj())[lags] / math.sqrt(count)
        correlation[len(correlation) // 2] /= 2**0.5  # half a turn counts each pair twice
        assert correlation.abs().max() < 6
    by_lane = first.view(-1, 64).mean(dim=0) * math.sqrt(count / 64)
    assert by_lane.abs().max() < 4.5


def test_manual_seed_fixes_the_mask_whatever_the_thread_count():
    before, masks = torch.get_num_threads(), []
    for threads in (1, 2, 3):
        torch.set_num_threads(threads)
        torch.manual_seed(1)
        masks.append(kept(300_001, 0.5, "cpu"))
    torch.set_num_threads(before)
    assert torch.equal(masks[0], masks[1])
    assert torch.equal(masks[0], masks[2])


@pytest.mark.parametrize("shape", [(64, 32), (64, 32, 5), (64, 32, 3, 4), (64, 32, 2, 3, 2)])
def test_channelwise_drops_whole_channels(device, shape):
    y = act_dropout(torch.ones(shape, device=device), "identity", 0.25, channelwise=True)
    channels = y.reshape(64, 32, -1)
    assert torch.equal(channels, channels[:, :, :1].expand_as(channels))
    assert (channels == 0).float().mean().item() == pytest.approx(0.25, abs=0.04)
    assert len(channels[:, :, 0].unique(dim=0)) == 64


def test_nothing_is_drawn_when_nothing_is_dropped():
    state = torch.get_rng_state()
    relu_dropout(torch.ones(4), 0.0)
    relu_dropout(torch.ones(4), 0.5, training=False)
    assert torch.equal(state, torch.get_rng_state())
