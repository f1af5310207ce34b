import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from fusedlab.observe.calls import Observer
from fusedlab.observe.sandbox import CopyingInterceptor, sandbox


def copying(*old):
    def make_copy(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    ids = set(map(id, old))
    return sandbox(CopyingInterceptor(Observer(), lambda tensor: id(tensor) in ids, make_copy))


def test_the_run_sees_its_own_writes_and_the_program_does_not():
    x = first = torch.ones(3)
    with copying(x):
        x += 1
        x[:1].zero_()
        assert x.tolist() == [0, 2, 2]
    assert x is first
    assert (x.tolist(), x._version) == ([1, 1, 1], 0)


@pytest.mark.parametrize("fails", [False, True])
def test_modules_optimizers_and_schedulers_are_put_back(fails):
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def state():
        states = [each.state_dict() for each in (net, optimizer, schedule)]
        return repr([net, net.training, net[0].weight.grad, states])

    before, ending = state(), pytest.raises(ZeroDivisionError) if fails else nullcontext()
    with ending, copying(*net.parameters(), *net.buffers()):
        net(torch.randn(4, 2)).square().sum().backward()
        optimizer.step()
        schedule.step()
        net.eval().append(nn.ReLU())
        assert schedule.get_last_lr() == [pytest.approx(0.01)]
        _ = 1 / (not fails)
    assert state() == before
    assert "__getattribute__" not in vars(nn.Module)


def test_the_random_generators_are_put_back():
    def draw():
        return torch.rand(()).item(), random.random(), np.random.rand()

    with copying():
        inside = draw()
    assert draw() == inside
