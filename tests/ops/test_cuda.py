import json
import os
import re
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from fusedlab.functional import act_dropout, relu_dropout
from tests.ops.oracle import ONE_OF_EACH_KIND, needs_triton


@needs_triton
def test_kernels_compile_to_16_byte_loads_and_stores():
    command = [sys.executable, "-m", "tests.ops.compile_ptx"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    report = json.loads(subprocess.check_output(command, env=environment))
    assert len(report) == 16
    for kernel, accesses in report.items():
        for verb in ("ld", "st"):
            wide = rf"{verb}\.global.*\.(v4\.b32|v2\.b64)"
            assert any(re.fullmatch(wide, access) for access in accesses), (kernel, accesses)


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
