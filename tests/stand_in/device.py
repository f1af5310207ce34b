"""Build `device.cpp`, and make it this process's accelerator. That cannot be undone."""

import ctypes
import hashlib
import subprocess
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch

NAME = "standin"
LACKS = ("sparse", "inductor", "compiled", "rnn")  # it cannot run a test with such a name
library = None  # the functions at the end of `device.cpp`


def register(folder):
    """The build takes about 10 seconds, and is kept in the folder."""
    global library
    library = ctypes.CDLL(str(_built_in(folder)))
    library.allocated_bytes.restype = library.peak_bytes.restype = ctypes.c_int64
    library.double_in_parallel.argtypes = [ctypes.c_void_p]
    library.double_in_parallel.restype = ctypes.c_bool
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _MODULE)


def _built_in(folder):
    source, home = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    inputs = f"{source.read_text()} {home} {torch.__version__}"
    built = folder / f"{hashlib.sha256(inputs.encode()).hexdigest()}.so"
    if not built.exists():
        unfinished = built.with_suffix(".tmp")
        flags = ["-std=c++20", "-shared", "-fPIC", "-DAT_PER_OPERATOR_HEADERS", f"-I{home}/include"]
        libraries = [f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *flags, source, *libraries, "-o", unfinished], check=True)
        unfinished.rename(built)
    return built


@contextmanager
def _own_generator():
    """In here, the CPU's generator has the device's state."""
    library.swap_random_states()
    try:
        yield torch.default_generator
    finally:
        library.swap_random_states()


def _get_rng_state(device=0):
    with _own_generator() as generator:
        return generator.get_state()


def _set_rng_state(state, device=0):
    with _own_generator() as generator:
        generator.set_state(state)


def _manual_seed_all(seed):
    with _own_generator() as generator:
        generator.manual_seed(seed + 1)  # so that it draws other numbers than the CPU


# What `torch.cuda` is to CUDA.
_MODULE = SimpleNamespace(
    is_available=lambda: True,
    is_initialized=lambda: True,
    _initialized=True,
    _is_in_bad_fork=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    device=nullcontext,
    get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    get_rng_state=_get_rng_state,
    set_rng_state=_set_rng_state,
    manual_seed_all=_manual_seed_all,
)
