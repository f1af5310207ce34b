"""Compile the Triton kernels for real GPUs, with no GPU. Run where the interpreter is off."""

import json
import re

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from fusedlab.ops.cuda import launch
from fusedlab.ops.recipe import make_recipe

CASES = [
    ("relu", torch.bfloat16),
    ("leaky_relu", torch.float16),
    ("elu", torch.float32),
    ("gelu", torch.float64),
]


class Compiler:
    """Stands in for a kernel, and compiles it for the arguments that it is launched with."""

    def __init__(self, kernel):
        self.kernel = kernel

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **options):
        kernel, self.accesses = self.kernel, {}
        for capability in (80, 90):
            target = GPUTarget("cuda", capability, 32)
            backend = make_backend(target)
            bind = create_function_from_signature(kernel.signature, kernel.params, backend)
            bound, specialisation, parsed = bind(*arguments, **options)
            _, *source = kernel._pack_args(backend, options, bound, specialisation, parsed)
            binary = triton.compile(ASTSource(kernel, *source), target=target, options=options)
            assert binary.asm["cubin"]
            found = re.findall(r"(?:ld|st)\.global\S*", binary.asm["ptx"])
            self.accesses[f"sm_{capability}"] = sorted(set(found))


if __name__ == "__main__":
    forward = launch.forward_kernel = Compiler(launch.forward_kernel)
    backward = launch.backward_kernel = Compiler(launch.backward_kernel)
    report = {}
    for name, dtype in CASES:
        recipe, x, seed = make_recipe(name, 0.1), torch.empty(2**16, dtype=dtype), torch.tensor(1)
        bits = torch.empty(2**13, dtype=torch.uint8) if recipe.rule.saves == "bit" else None
        launch.run("forward", x, x, bits, seed, None, recipe)
        launch.run("backward", x, x, x if bits is None else bits, seed, None, recipe)
        for direction, compiler in (("forward", forward), ("backward", backward)):
            for target, accesses in compiler.accesses.items():
                report[f"{name} {direction} {target}"] = accesses
    print(json.dumps(report))
