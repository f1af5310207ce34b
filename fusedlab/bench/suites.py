"""The suites by name, and the machine that they ran on."""

import platform
from collections.abc import Callable
from importlib.metadata import version

import torch

from fusedlab.bench import lean, ops, overhead, training
from fusedlab.bench.result import SuiteResult
from fusedlab.ops.backends import backend_for

# A suite takes the device, and about how many seconds to spend on each comparison.
SUITES: dict[str, Callable[[str, float], SuiteResult]] = {
    "relu": ops.relu,
    "family": ops.family,
    "channels": ops.channels,
    "models": training.whole_models,
    "lean": lean.beside_checkpoints,
    "lean-curve": lean.curve,
    "lean-language": lean.language_model,
    "lean-compile": lean.beside_compiler,
    "digits": training.accuracy,
    "explain": overhead.of_explain,
    "leaks": overhead.of_find_leaks,
}


def machine(device: str) -> dict[str, str]:
    backend = backend_for(torch.empty(0, device=device))
    capability = torch.backends.cpu.get_cpu_capability()
    cpu = f"{platform.machine()} ({capability}), {torch.get_num_threads()} threads"
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else cpu,
        "torch": torch.__version__,
        "back end": backend if backend == "reference" else f"{backend} {version(backend)}",
    }
