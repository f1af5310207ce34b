"""Ctrl-C at each function call in turn, which is where Python looks for a signal."""

import gc
import signal
import sys
import threading

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks

import fusedlab
from fusedlab.observe import internals


@pytest.fixture(autouse=True)
def _small_heap():
    """`estimate` looks through all objects for open files, and here it runs hundreds of times."""
    gc.freeze()
    yield
    gc.unfreeze()


def step():
    x = torch.ones(4, requires_grad=True)
    with torch.no_grad():
        x.mul_(2)
    with torch.autograd.graph.save_on_cpu():
        y = x.exp()
    y.tanh().sum().backward()


def watched():
    with fusedlab.watch():
        step()


def state():
    return (
        internals.mode_stack(),
        internals.has_saved_tensor_hooks(),
        torch._C._len_torch_dispatch_stack(),
        torch.is_grad_enabled(),
        torch.autograd._profiler_enabled(),
        type(torch.ones(1)),
        (threading.Thread.start, torch.autograd._engine_run_backward),
        signal.getsignal(signal.SIGINT),
        (nn.Module.__getattribute__, len(_global_optimizer_post_hooks)),
    )


def interrupted(run, at_call):
    """Whether the run got as far as that call, and whether the interrupt came out of it."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call"
        if calls == at_call:
            sys.settrace(None)
            signal.getsignal(signal.SIGINT)(signal.SIGINT, frame)

    try:
        sys.settrace(count)
        run()
        sys.settrace(None)
    except KeyboardInterrupt:
        return calls, True
    return calls, False


def leanly():
    with fusedlab.lean():
        step()


TOOLS = {
    "lean": leanly,
    "explain": lambda: fusedlab.explain(step),
    "watch": watched,
    "measure": lambda: fusedlab.measure(step),
    "estimate": lambda: fusedlab.estimate(step),
}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("run", TOOLS.values(), ids=TOOLS)
def test_an_interrupt_at_any_moment_leaves_pytorch_as_it_was(run):
    run()
    before, (total, _) = state(), interrupted(run, -1)
    moments, delivered = range(1, total, 1 if total < 1000 else total // 150), 0
    for moment in moments:
        delivered += interrupted(run, moment)[1]
        assert state() == before, moment
    # Python itself drops one in a weak reference's callback.
    assert delivered >= 0.95 * len(moments)
    assert fusedlab.explain(step).verdict == "No in-place fault found."


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("tool", [fusedlab.fuse, fusedlab.estimate])
def test_an_interrupted_trial_run_leaves_the_model_as_it_was(tool):
    net, x = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout()), torch.randn(64, 4)
    reports = []

    def run():
        reports.append(tool(net, x))

    def everything():
        while reports:
            getattr(reports.pop(), "undo", int)()
        return state(), repr(net.state_dict()), [repr(vars(module)) for module in net]

    before = everything()
    run()
    everything()
    total, _ = interrupted(run, -1)
    for moment in [*range(1, total, 1 + total // 60), *range(total - 20, total)]:
        assert everything() == before, moment
        interrupted(run, moment)


def test_a_script_keeps_a_handler_of_its_own():
    fusedlab.explain(signal.signal, signal.SIGINT, signal.SIG_IGN)
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
