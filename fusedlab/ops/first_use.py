"""Try a back end's kernels on a device before they are trusted with the user's tensors."""

import _thread
from queue import SimpleQueue
from types import ModuleType

import torch
from torch import Tensor

from fusedlab.ops import reference
from fusedlab.ops.backends import use_backend
from fusedlab.ops.layout import channel_strides
from fusedlab.ops.operands import bytes_for_bits
from fusedlab.ops.recipe import make_recipe

_COUNT = 4112  # two whole blocks, and a part of one


def failure(kernels: ModuleType, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels do not give the reference's result here, or None if they do."""
    verdict = SimpleQueue[str | None]()

    def check() -> None:
        try:
            _compare(kernels, device, dtype)
        except BaseException as error:
            verdict.put(f"{type(error).__name__}: {error}")
        else:
            verdict.put(None)

    # PyTorch's modes belong to a thread, so a new one is free of the caller's tracers and hooks.
    # Not a `threading.Thread`, to which `estimate` and `explain` hand their modes on.
    _thread.start_new_thread(check, ())
    return verdict.get()


def _compare(kernels: ModuleType, device: torch.device, dtype: torch.dtype) -> None:
    got = _results(kernels, device, dtype)
    with use_backend("reference"):  # asked for, so that it does not warn
        want = _results(reference, device, dtype)
    torch.testing.assert_close(got, want, msg="their result differs from the reference's")


def _results(backend: ModuleType, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """On a contiguous tensor. Then strided, channelwise and in place, which all take other code."""
    recipe = make_recipe("leaky_relu", 0.5)  # it saves bits, and draws the mask in both directions
    line = torch.linspace(-3, 3, _COUNT, device=device).to(dtype)
    crop = line.view(4, 4, -1)[..., 2:]
    seed = torch.tensor(2**62 + 1, device=device)
    results = []
    for x, channels in ((line, None), (crop, channel_strides(crop.shape, None))):
        y, gradient = x if x is crop else torch.zeros_like(x), torch.zeros_like(x)
        bits = x.new_zeros(bytes_for_bits(x.numel()), dtype=torch.uint8)
        backend.run("forward", x, y, bits, seed, channels, recipe)
        backend.run("backward", x, gradient, bits, seed, channels, recipe)
        results += [y, bits, gradient]
    return results
