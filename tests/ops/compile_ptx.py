"""Compile the Triton kernels for real GPUs, with no GPU. Run where the interpreter is off."""

import json
import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from fusedlab.ops.cuda import launch
from fusedlab.ops.layout import channel_strides, memory_order, to_order
from fusedlab.ops.spec import make_spec

TYPES = [
    ("relu", torch.bfloat16, 90),
    ("leaky_relu", torch.float16, 75),
    ("elu", torch.float32, 80),
    ("gelu", torch.float64, 90),
]
LAYOUTS = {  # how the input is cut from a contiguous tensor, and whether dropout is channelwise
    "contiguous": (lambda x: x, False),
    "channelwise": (lambda x: x, True),
    "channelwise 7x7": (lambda x: x[..., :7, :7].clone(), True),
    "channelwise, channels last": (lambda x: x.contiguous(memory_format=torch.channels_last), True),
    "some channels": (lambda x: x[:, 8:24], False),
    "every other column": (lambda x: x[..., ::2], False),
    "some columns": (lambda x: x[..., 1:], False),
    "a crop": (lambda x: x[..., 1:-1, 1:-1], False),
}


def compile_for(capability, kernel, arguments, options):
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialisation, parsed = bind(*arguments, **options)
    _, *source = kernel._pack_args(backend, options, bound, specialisation, parsed)
    binary = triton.compile(ASTSource(kernel, *source), target=target, options=options)
    machine_code = re.findall(r"^\S*\t(?!NOP)(.*);$", binary.asm["sass"], re.MULTILINE)
    return {
        "instructions": len(machine_code),
        "accesses": sorted(set(re.findall(r"(?:ld|st)\.global\S*", binary.asm["ptx"]))),
        "divides": bool(re.search(r"\b(div|rem)\.[su]", binary.asm["ptx"])),
        "fuses": binary.metadata.enable_fp_fusion,
    }


def compiled_step(capability, name, dtype, cut, channelwise):
    """Compile in place of launching: forward in place, and backward from a gradient like x."""
    found = {}

    def stand_in(kernel, *arguments, grid, warmup, **options):
        found[kernel.__name__] = compile_for(capability, kernel, arguments, options)

    triton.JITFunction.run = stand_in
    x = cut(torch.empty(4, 32, 16, 16, dtype=dtype))
    spec, seed, order = make_spec(name, 0.1), torch.tensor(1), memory_order(x)
    channels = channel_strides(x.shape, order) if channelwise else None
    x = to_order(x, order)
    bits = torch.empty(x.numel() // 8, dtype=torch.uint8) if spec.rule.saves == "bit" else None
    launch.run("forward", x, x, bits, seed, channels, spec)
    result, seed = torch.empty(x.shape, dtype=dtype), seed if spec.rule.redraws else None
    launch.run("backward", x, result, x if bits is None else bits, seed, channels, spec)
    return found


if __name__ == "__main__":
    types = {
        f"{name} sm_{capability}": compiled_step(capability, name, dtype, *LAYOUTS["contiguous"])
        for name, dtype, capability in TYPES
    }
    layouts = {
        name: compiled_step(80, "relu", torch.bfloat16, *layout) for name, layout in LAYOUTS.items()
    }
    print(json.dumps({"types": types, "layouts": layouts}))
