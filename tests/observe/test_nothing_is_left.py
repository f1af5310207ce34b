"""Python 3.11 can crash when an object dies while garbage holds weak references to it that have
callbacks. And a weak reference to a tensor breaks `torch.utils.swap_tensors`."""

import gc
import weakref

import pytest
import torch
from torch import nn

import fusedlab


def step(model, x):
    model(x).sum().backward()


def faulty_step(model, x):
    y = model(x).exp()
    y.mul_(2).sum().backward()


def lean_step(model, x):
    with fusedlab.lean():
        step(model, x)


TOOLS = {
    "explain": lambda model, x: fusedlab.explain(step, model, x),
    "explain with a finding": lambda model, x: fusedlab.explain(faulty_step, model, x),
    "measure": lambda model, x: fusedlab.measure(step, model, x),
    "estimate": lambda model, x: fusedlab.estimate(step, model, x),
    "fuse": fusedlab.fuse,
    "lean": lean_step,
}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_tool_leaves_no_watch_on_the_users_objects(tool):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 8))
    x = torch.randn(4, 8)
    tensors = [x, *model.parameters()]
    others = [*model.modules(), *(tensor.untyped_storage() for tensor in tensors)]

    def watches():
        found = [ref for each in others for ref in weakref.getweakrefs(each) if ref.__callback__]
        return found + [ref for each in tensors for ref in weakref.getweakrefs(each)]

    before = watches()  # once torch.compile has run, it watches every new module
    gc.disable()
    try:
        TOOLS[tool](model, x)
        assert watches() == before
    finally:
        gc.enable()
