"""`explain --fix` without a new interpreter, and plain PyTorch to judge it by."""

import contextlib
import io
import runpy
import sys
from functools import partial

import fusedlab
from fusedlab.autofix.programs import Script
from fusedlab.autofix.rerun import fork_server
from fusedlab.autofix.search import find_patch
from tests.forks import a_fork_can_run_backward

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


def report_for(script, steps=None):
    with fork_server() as server:
        server.start(in_a_new_python=not a_fork_can_run_backward())
        with server.backup.installed():
            report = fusedlab.explain(printed_by, script)
        report.patch = find_patch(report, partial(server.run, Script([str(script)])), steps, 0)
    return report


def patch_for(script, steps=None):
    return report_for(script, steps).patch


def added_lines(patch):
    lines = patch.diff.splitlines()
    return [line[1:].strip() for line in lines if line[:1] == "+" and line[:3] != "+++"]
