"""`explain --fix` without a new interpreter, and plain PyTorch to judge it by."""

import contextlib
import io
import runpy
import sys

import fusedlab
from fusedlab.faults.fixes.search import find_patch
from fusedlab.faults.fixes.standby import standby
from fusedlab.faults.programs import Script

START = """import torch
from torch import nn
from torch.nn import functional as F
torch.manual_seed(0)
"""


def printed_by(script):
    modules = set(sys.modules)
    sys.path.insert(0, str(script.parent))
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(script), run_name="__main__")
        return printed.getvalue()
    finally:
        sys.path.remove(str(script.parent))
        for name in set(sys.modules) - modules:
            if (getattr(sys.modules[name], "__file__", None) or "").startswith(str(script.parent)):
                del sys.modules[name]


def patch_for(script, steps=None):
    with standby(Script([str(script)])) as run_again:
        report = fusedlab.explain(printed_by, script)
        return find_patch(report, run_again, steps, seconds=0)


def added_lines(patch):
    lines = patch.diff.splitlines()
    return [line[1:].strip() for line in lines if line[:1] == "+" and line[:3] != "+++"]
