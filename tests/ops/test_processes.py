"""Threads, forks, caches and process groups. Each needs a fresh interpreter."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import fusedlab

ROOT = Path(fusedlab.__file__).parents[1]
PRELUDE = """
import os, sys, torch
from fusedlab.functional import relu_dropout

def check():
    x = torch.ones(2**18, requires_grad=True)
    y = relu_dropout(x.clone(), inplace=True)
    y.sum().backward()
    assert torch.equal(x.grad, y) and abs(y.mean() - 1) < 0.02
"""


def run(code, *launcher, folder, **environment):
    script = folder / "script.py"
    script.write_text(PRELUDE + textwrap.dedent(code))
    done = subprocess.run(
        [sys.executable, *launcher, script],
        env=os.environ | {"PYTHONPATH": str(ROOT)} | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_import_is_light(tmp_path):
    code = "print(*{'numba', 'triton', 'matplotlib', 'ipywidgets', 'IPython'} & set(sys.modules))"
    assert run(code, folder=tmp_path) == []


def test_the_reference_takes_over_when_numbas_jit_is_disabled(tmp_path):
    code = """
        import warnings, fusedlab
        with warnings.catch_warnings(record=True) as caught:
            check()
        print(fusedlab.backend_for(torch.ones(1)), "NUMBA_DISABLE_JIT" in str(caught[0].message))
    """
    assert run(code, folder=tmp_path, NUMBA_DISABLE_JIT="1") == ["reference", "True"]


def test_the_thread_count_is_obeyed_and_no_setting_changes(tmp_path):
    code = """
        torch.set_num_threads(1)
        check()
        import numba.np.ufunc.parallel as pool
        print(pool._is_initialized)
        torch.set_num_threads(2)
        check()
        print(pool._is_initialized, torch.get_num_threads(), pool.get_num_threads())
        import multiprocessing
        multiprocessing.set_start_method("spawn")  # raises if anything has fixed the method
    """
    assert run(code, folder=tmp_path, NUMBA_NUM_THREADS="4") == ["False", "True", "2", "4"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Numba's OpenMP layer, as on Linux")
@pytest.mark.parametrize("choice", [{}, {"NUMBA_THREADING_LAYER": "omp"}], ids=["unset", "omp"])
def test_a_mac_gets_openmp_only_if_the_user_asks_for_it(tmp_path, choice):
    code = """
        import types, numba
        from fusedlab.ops.cpu import threads
        threads.sys = types.SimpleNamespace(platform="darwin")
        torch.set_num_threads(2)
        check()
        print(numba.threading_layer() == "omp")
    """
    assert run(code, folder=tmp_path, **choice) == [str(bool(choice))]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_several_threads_and_a_forked_child(tmp_path, layer):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        torch.set_num_threads(2)
        with ThreadPoolExecutor(4) as pool:
            for future in [pool.submit(check) for _ in range(100)]:
                future.result()
        check()
        x = torch.ones(2**18)
        if os.fork() == 0:  # NumPy checks the result, as torch's own threads may hang here
            os._exit(0 if abs(relu_dropout(x, inplace=True).numpy().mean() - 1) < 0.02 else 1)
        print(os.wait()[1])
    """
    assert run(code, folder=tmp_path, NUMBA_THREADING_LAYER=layer) == ["0"]


def test_kernels_are_cached_and_need_no_writable_folder(tmp_path):
    install = tmp_path / "site"
    shutil.copytree(ROOT / "fusedlab", install / "fusedlab", ignore=lambda *_: ["__pycache__"])
    for folder in [path for path in install.rglob("*") if path.is_dir()]:
        (folder / "__pycache__").touch()  # a file in the cache folder's way stops root too
    code = """
        check()
        from fusedlab.ops.cpu.walk import walker
        print(walker().cache_hits)
    """

    def hits(cache):
        places = {"PYTHONPATH": str(install), "XDG_CACHE_HOME": str(cache), "HOME": str(cache)}
        return run(code, folder=tmp_path, NUMBA_CACHE_DIR="", **places)

    assert hits(os.devnull) == ["0"]
    assert [hits(tmp_path / "cache") for _ in range(2)] == [["0"], ["1"]]


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_ddp_and_fsdp2_average_the_local_gradients(tmp_path):
    code = """
        import copy
        import torch.distributed as dist
        from torch import nn
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from fusedlab.nn import ReLUDropout

        rank = int(os.fork() == 0)
        store = "file://" + os.path.join(os.path.dirname(__file__), "store")
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), ReLUDropout(inplace=True), nn.Linear(8, 2))

        def gradient(wrapped, inner):
            torch.manual_seed(rank)
            wrapped(torch.randn(3, 4, 8)).square().sum().backward()
            return inner[0].weight.grad

        local, replica, sharded = (copy.deepcopy(model) for _ in range(3))
        want = gradient(local, local) / 2
        dist.all_reduce(want)
        got = gradient(nn.parallel.DistributedDataParallel(replica), replica)
        torch.testing.assert_close(got, want)
        mesh = init_device_mesh("cpu", (2,))
        for module in (sharded[0], sharded[2], sharded):
            fully_shard(module, mesh=mesh)
        torch.testing.assert_close(gradient(sharded, sharded).full_tensor(), want)
        dist.barrier()
        if rank:
            os._exit(0)
        print(os.wait()[1], flush=True)
        os._exit(0)
    """
    assert run(code, folder=tmp_path, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="") == ["0"]
