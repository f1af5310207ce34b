"""Any release of PyTorch may drop a private name. Only the tool that needs it may fail."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import fusedlab
from tests.ops.test_internals import Without

# Only fusedlab's own `import` statements get the PyTorch that has no private names.
IMPORT_WITH_NONE = """
import builtins, types, torch

class Public:
    def __init__(self, module):
        self.module = module

    def __getattr__(self, name):
        if name.startswith("_") and name != "_C" and not name.endswith("__"):
            raise AttributeError(name)
        found = getattr(self.module, name)
        return Public(found) if isinstance(found, types.ModuleType) else found

def public_import(name, scope=None, *args, original=__import__, **kwargs):
    module = original(name, scope, *args, **kwargs)
    if name.startswith("torch") and (scope or {}).get("__name__", "").startswith("fusedlab"):
        assert "._" not in name, name
        return Public(module)
    return module

builtins.__import__ = public_import
del torch.nn.Module._call_impl
from fusedlab import *
import fusedlab.cli, fusedlab.lab
"""


def test_no_import_needs_a_private_name():
    subprocess.run([sys.executable, "-c", IMPORT_WITH_NONE], check=True)


def forward(net):
    return net(torch.ones(64, 8)).sum()


def lean(net):
    with fusedlab.lean():
        forward(net).backward()


TOOLS = {
    "lean": lean,
    "measure": lambda net: fusedlab.measure(forward, net),
    "estimate": lambda net: fusedlab.estimate(forward, net),
    "fuse": lambda net: fusedlab.fuse(net, torch.ones(64, 8)),
}


@pytest.mark.filterwarnings("ignore:the function stored a fake")
@pytest.mark.parametrize(
    ("name", "needed_by"),
    [
        ("_lazy_clone", {"lean"}),
        ("_is_cow_tensor", {"lean"}),
        ("_RecordFunctionFast", {"measure"}),
        ("_open_zipfile_writer", {"estimate"}),
        ("_storage_Use_Count", {"lean", "measure", "estimate"}),
        ("_len_torch_function_stack", set(TOOLS)),
    ],
)
def test_only_the_tools_that_need_a_missing_name_fail_and_they_name_it(
    name, needed_by, monkeypatch
):
    def new_net():
        return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 8))

    for tool in TOOLS.values():  # which loads their modules
        tool(new_net())
    for module in [each for key, each in sys.modules.items() if key.startswith("fusedlab.")]:
        for key, value in list(vars(module).items()):
            if value is torch or value is torch._C:
                monkeypatch.setattr(module, key, Without(value, name))
    for tool, run in TOOLS.items():
        if tool in needed_by:
            with pytest.raises(RuntimeError, match=name):
                run(new_net())
        else:
            run(new_net())
    assert not torch.overrides.has_torch_function([torch.ones(1)])  # no mode was left on
    forward(new_net()).backward()


@pytest.mark.parametrize("tool", TOOLS)
def test_a_name_that_the_users_code_misses_is_its_own_error(tool):
    net = nn.Linear(8, 8)
    net.forward = lambda x: torch._no_such_name
    with pytest.raises(AttributeError):
        TOOLS[tool](net)
