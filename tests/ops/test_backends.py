"""The choice of a back end, the check on a device's first use, and the warnings."""

import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from fusedlab import backend_for, estimate, explain, measure, use_backend
from fusedlab.functional import relu_dropout
from fusedlab.ops import backends
from tests.ops.oracle import DTYPES, needs_triton, no_gpu

pytestmark = pytest.mark.filterwarnings("error:fusedlab")


@pytest.fixture
def kernels_of_the_cpu(monkeypatch):
    """Let the CPU stand in for a device that has never been used, and has the given kernels."""
    monkeypatch.setattr(backends, "_warned", set())
    backends.choose.cache_clear()
    yield lambda name: monkeypatch.setattr(backends, "_NATIVE", {"cpu": name} if name else {})
    backends.choose.cache_clear()


def warnings_of_two_steps():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            x = torch.ones(300, requires_grad=True)
            y = relu_dropout(x)
            y.sum().backward()
            assert y.unique().tolist() == [0, 2]
            assert_close(x.grad, y)
    return [str(warning.message) for warning in caught]


def test_a_device_with_no_kernel_warns_once_that_it_is_slow(kernels_of_the_cpu):
    kernels_of_the_cpu(None)
    assert backend_for(torch.ones(1)) == "reference"
    (message,) = warnings_of_two_steps()
    assert "no kernel for torch.float32 on cpu" in message
    assert "slow" in message


def test_the_warning_names_a_missing_package(kernels_of_the_cpu, monkeypatch):
    kernels_of_the_cpu("absent")
    monkeypatch.setitem(backends._MODULES, "absent", "not_installed")
    (message,) = warnings_of_two_steps()
    assert "No module named 'not_installed'" in message


def test_a_forced_back_end_runs_in_both_directions(monkeypatch):
    calls, run = [], backends.run
    monkeypatch.setattr(backends, "run", lambda *call: (calls.append(call[:2]), run(*call)))
    x = torch.ones(200, requires_grad=True)
    relu_dropout(x)
    with use_backend("reference"):
        y = relu_dropout(x)
    y.backward(torch.ones(200))
    assert calls == [("numba", "forward"), ("reference", "forward"), ("reference", "backward")]


def test_no_warning_where_the_reference_was_asked_for_or_nothing_runs(kernels_of_the_cpu):
    kernels_of_the_cpu(None)
    with use_backend("reference"):
        assert warnings_of_two_steps() == []
    assert relu_dropout(torch.ones(9, device="meta")).is_meta
    assert relu_dropout(torch.ones(9), training=False).sum() == 9


@needs_triton
@no_gpu
class TestFirstUse:
    """In Triton's interpreter."""

    @pytest.fixture(autouse=True)
    def launch(self, kernels_of_the_cpu):
        kernels_of_the_cpu("triton")
        return backends.load("triton")

    @pytest.mark.parametrize("dtype", DTYPES, ids=str)
    def test_right_kernels_pass_and_leave_no_trace(self, dtype):
        x, state = torch.ones(1, dtype=dtype), torch.get_rng_state()
        with FakeTensorMode(), torch.inference_mode():  # the caller's modes must not matter
            assert backend_for(x) == "triton"
        assert torch.equal(state, torch.get_rng_state())

    @pytest.mark.parametrize("tool", [estimate, explain, measure])
    def test_a_tool_that_follows_threads_does_not_disturb_the_check(self, tool):
        chosen = []
        tool(lambda: chosen.append(backend_for(torch.ones(1))))
        assert chosen == ["triton"]

    def test_the_check_runs_once(self, launch, monkeypatch):
        sizes, run = [], launch.run
        monkeypatch.setattr(launch, "run", lambda *a: (sizes.append(len(a[1])), run(*a)))
        assert warnings_of_two_steps() == []
        assert sizes[4:] == [300] * 4

    @pytest.mark.parametrize("direction", ["forward", "backward"])
    def test_a_wrong_kernel_is_not_used(self, launch, monkeypatch, direction):
        run = launch.run

        def wrong_at_the_end(ran, source, target, *rest):
            run(ran, source, target, *rest)
            target[-1] += ran == direction

        monkeypatch.setattr(launch, "run", wrong_at_the_end)
        (message,) = warnings_of_two_steps()
        assert "differs from the reference" in message
        assert backend_for(torch.ones(1)) == "reference"

    def test_a_triton_that_cannot_compile_strided_access_is_not_used(self, launch, monkeypatch):
        def refuse(*_):
            raise NotImplementedError("no such tuples")

        monkeypatch.setattr(launch, "_indexing", refuse)
        (message,) = warnings_of_two_steps()
        assert "no such tuples" in message

    def test_no_c_compiler(self, launch, monkeypatch, tmp_path):
        """Triton's own error, from the function that builds its launcher."""
        from triton.runtime.build import compile_module_from_src

        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(launch, "run", lambda *_: compile_module_from_src("", "launcher"))
        (message,) = warnings_of_two_steps()
        assert "C compiler" in message
        assert backend_for(torch.ones(1)) == "reference"

    def test_a_graph_capture_is_not_disturbed(self, launch, monkeypatch):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        monkeypatch.setattr(launch, "run", None)
        assert backend_for(torch.ones(1)) == "triton"

    @pytest.mark.parametrize(
        ("capability", "accepted"), [((6, 1), False), ((7, 0), True), ((7, 5), True)]
    )
    def test_the_gpus_that_pytorch_accepts(self, launch, monkeypatch, capability, accepted):
        monkeypatch.setenv("TRITON_INTERPRET", "0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        assert (launch.why_unavailable(torch.device("cuda", 0), torch.float32) is None) == accepted
