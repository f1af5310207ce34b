"""The ops give the same results when PyTorch has lost any one of the private APIs that they use."""

import ast
import importlib
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from fusedlab.functional import act_dropout, relu_dropout
from fusedlab.ops import internals
from tests.ops.oracle import ONE_OF_EACH_KIND

TREES = {
    path: ast.parse(path.read_text()) for path in Path(internals.__file__).parent.rglob("*.py")
}


def private_names(tree):
    names = {node.attr for node in ast.walk(tree) if is_part_of_torch(node)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            names.add(getattr(node.args[1], "value", ""))
    return {name for name in names if name.startswith("_") and not name.startswith("__")}


def is_part_of_torch(node):
    return isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self"


class Without:
    """A module that lacks one name, at any depth. PyTorch itself keeps the real one."""

    def __init__(self, module, name):
        self.module, self.name = module, name

    def __getattr__(self, name):
        if name == self.name:
            raise AttributeError(name)
        found = getattr(self.module, name)
        return Without(found, self.name) if isinstance(found, type(torch)) else found


APIS = private_names(TREES[Path(internals.__file__)]) - {"_C"}


@pytest.fixture(params=sorted(APIS))
def lose_an_api(request, monkeypatch):
    def lose():
        with monkeypatch.context() as while_importing:
            while_importing.setitem(sys.modules, "torch", Without(torch, request.param))
            if hasattr(torch.Tensor, request.param):
                monkeypatch.setattr(torch.Tensor, request.param, Missing(), raising=False)
            importlib.reload(internals)

    yield lose
    monkeypatch.undo()
    importlib.reload(internals)


class Missing:
    def __get__(self, instance, owner):
        raise AttributeError


def results():
    torch.manual_seed(0)
    linear, x = nn.Linear(4, 6), torch.randn(2, 3, 4)
    found = []
    for name in ONE_OF_EACH_KIND:

        def layer(x, name=name):
            return act_dropout(linear(x), name, inplace=True)

        y = layer(x)
        found += [y, torch.autograd.grad(y.square().sum(), linear.weight)]
        found.append(torch.func.jvp(layer, (x,), (x,)))
        found.append(torch.autograd.functional.jacobian(layer, x, vectorize=True))
    return found


def test_results_and_refusals_stay(lose_an_api):
    want = results()
    lose_an_api()
    assert_close(results(), want)

    leaf = -torch.ones(4, 6)
    for x in (leaf.requires_grad_()[1:], leaf.clone().chunk(2)[0]):
        with pytest.raises(RuntimeError, match=r"in-?place"):
            relu_dropout(x, inplace=True)
        assert (x == -1).all()


def test_dispatch_modes_are_still_obeyed(lose_an_api):
    lose_an_api()
    real = torch.ones(100)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert relu_dropout(real).shape == (100,)


def test_no_other_file_uses_a_private_api():
    users = [path.name for path, tree in TREES.items() if private_names(tree)]
    assert users == ["internals.py"]
