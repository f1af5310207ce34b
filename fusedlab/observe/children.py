"""Other processes are out of a recording's sight, so starting one is a blind spot."""

import os
import subprocess
import traceback
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from fusedlab.observe.interceptor import watching

# The processes that these modules start never run backward.
_HELPERS = ("torch.utils.data.", "torch._inductor.", "multiprocessing.managers")
_LAUNCHERS = ("python", "torchrun", "accelerate", "deepspeed", "mpirun", "srun")


def start_process(original: Callable[..., Any], process: BaseProcess) -> None:
    _report()
    original(process)


def start_program(
    original: Callable[..., Any], popen: "subprocess.Popen[Any]", *args: Any, **kwargs: Any
) -> None:
    original(popen, *args, **kwargs)
    words = popen.args if isinstance(popen.args, (list, tuple)) else str(popen.args).split()
    if any(os.path.basename(str(word)).startswith(_LAUNCHERS) for word in words[:1]):
        _report()


def _report() -> None:
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if any(module.startswith(_HELPERS) for module in callers):
        return
    for interceptor in watching():
        interceptor.cannot_see(
            "the processes that the program starts. If they train, put `with fusedlab.watch():` "
            "round what they run, or launch them with `torchrun -m fusedlab explain`"
        )
