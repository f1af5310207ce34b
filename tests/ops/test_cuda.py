import itertools
import json
import os
import re
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fusedlab import use_backend
from fusedlab.functional import act_dropout, relu_dropout
from tests.ops.oracle import KERNELS, ONE_OF_EACH_KIND, fused, mask_like, needs_triton, stock

DIRECTIONS = ("forward_kernel", "backward_kernel")


@pytest.fixture(scope="module")
def compiled():
    command = [sys.executable, "-m", "tests.ops.compile_ptx"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output(command, env=environment))


@needs_triton
def test_kernels_compile_to_16_byte_loads_and_stores(compiled):
    aligned = ("contiguous", "channelwise", "channelwise, channels last", "some channels")
    cases = compiled["types"] | {name: compiled["layouts"][name] for name in aligned}
    for case, kernels in cases.items():
        for name, verb in itertools.product(DIRECTIONS, ("ld", "st")):
            wide = rf"{verb}\.global.*\.(v4\.b32|v2\.b64)"
            accesses = kernels[name]["accesses"]
            assert any(re.fullmatch(wide, access) for access in accesses), (case, name, accesses)
            assert not kernels[name]["fuses"]


@needs_triton
def test_no_layout_costs_half_as_many_instructions_again(compiled, request):
    if version("triton").startswith("3.7."):
        reason = "Triton 3.7 shortens the contiguous backward by a third, and the others by less"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    contiguous = compiled["layouts"]["contiguous"]
    for case, kernels in compiled["layouts"].items():
        for name in DIRECTIONS:
            assert not kernels[name]["divides"], (case, name)
            limit = 1.5 * contiguous[name]["instructions"]
            assert 0 < kernels[name]["instructions"] <= limit, (case, name)


@needs_triton
@pytest.mark.parametrize("bits", [32, 64])
@given(size=st.integers(2, 2**31 - 1), index=st.integers(0, 2**63 - 1), at_an_end=st.booleans())
def test_a_multiplier_and_a_shift_divide_exactly(bits, size, index, at_an_end):
    from fusedlab.ops.cuda.addressing import indexing_for

    index %= 2 ** (bits - 1)
    if at_an_end:  # where rounding the multiplier up does most harm
        index = 2 ** (bits - 1) // size * size - 1
    _, _, multiplier, shift, _ = indexing_for((2, size), (7 * size, 3), bits)
    assert multiplier < 2**bits
    assert index * multiplier >> bits + shift == index // size


@pytest.mark.parametrize(("backend", "device"), KERNELS[1:])
@pytest.mark.parametrize("narrow", [True, False], ids=["32 bits", "64 bits"])
@pytest.mark.parametrize("channelwise", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, 1:4],
        lambda x: x[..., :8],
        lambda x: x[:, 1:, 1:-1, 1:-1],
        lambda x: x[..., ::2],
    ],
    ids=["channels", "rows of 8", "crop", "stepped"],
)
def test_each_kind_of_indexing(backend, device, narrow, channelwise, view, monkeypatch):
    if not narrow:
        monkeypatch.setattr("fusedlab.ops.cuda.launch.NARROW", 0)
    leaf = torch.randn(5, 6, 11, 16, device=device, requires_grad=True)
    grad = view(torch.randn(leaf.shape[::-1], device=device).permute(3, 2, 1, 0))
    keep = mask_like(view(leaf), 0.4, channelwise=channelwise)
    want_y, want_grad = stock(view(leaf), torch.tanh, 0.4, keep, grad)
    for inplace in (False, True):
        with use_backend(backend):
            y = fused(view(leaf.clone()), "tanh", 0.4, inplace=inplace, channelwise=channelwise)
        assert_close(y, want_y.float())
        assert_close(view(torch.autograd.grad(y, leaf, grad)[0]), want_grad.float())


def a_step(leaf, name="relu"):
    y = act_dropout(leaf.clone(), name, inplace=True)
    return y.detach(), torch.autograd.grad(y, leaf, torch.ones_like(y))[0]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_one_launch_each_way_and_no_host_sync(name):
    leaf = torch.randn(10_000, device="cuda", requires_grad=True)
    a_step(leaf, name)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.cuda.set_sync_debug_mode("error")
        try:
            a_step(leaf, name)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    assert (names.count("forward_kernel"), names.count("backward_kernel")) == (1, 1)


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_a_new_mask():
    leaf = torch.ones(10_000, device="cuda", requires_grad=True)
    a_step(leaf.detach().requires_grad_())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y, gradient = a_step(leaf)
    outputs = []
    for _ in range(3):
        graph.replay()
        assert_close(gradient, y)
        outputs.append(y.clone())
    assert len(torch.stack(outputs).unique(dim=0)) == 3


@pytest.mark.gpu
def test_the_current_stream_is_used():
    x = torch.zeros(10_000, device="cuda")
    relu_dropout(x, inplace=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # a launch on any other stream would run before the fill
        relu_dropout(x.fill_(1), inplace=True)
        assert x.unique().tolist() == [0, 2]


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_own_device_is_used():
    y, gradient = a_step(torch.ones(10_000, device="cuda:1", requires_grad=True))
    assert y.unique().tolist() == [0, 2]
    assert_close(gradient, y)
