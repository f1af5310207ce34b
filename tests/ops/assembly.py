"""Compile a CPU kernel for any processor, and read its loop."""

import functools
import re

import llvmlite.binding as llvm
from llvmlite import ir

from fusedlab.ops.cpu.build import emit_loop
from fusedlab.ops.cpu.simd import I64

PROCESSORS = {
    "avx2": ("x86_64-unknown-linux-gnu", "znver3", "+avx2"),
    "avx512": ("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx2,+avx512f"),
    "neon": ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
}


@functools.cache
def machine(processor):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, cpu, _ = PROCESSORS[processor]
    return llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3)


def loop_of(processor, *variant):
    """The instructions that run for each step, after the optimisations that Numba runs too."""
    module = ir.Module()
    module.triple, _, features = PROCESSORS[processor]
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64]), "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    emit_loop(builder, function.args[0], features, *variant)
    builder.ret_void()
    code = llvm.parse_assembly(str(module))
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    passes = llvm.create_pass_builder(machine(processor), tuning)
    passes.getModulePassManager().run(code, passes)
    text = machine(processor).emit_assembly(code)
    loop = text[text.index("\n.LBB0_") : text.index(".Lfunc_end0")]
    return [" ".join(line.split()) for line in re.findall(r"^\t[a-z].*", loop, re.MULTILINE)]


def scalar_work(processor, instructions):
    """Those that use no vector, or a single lane of one."""
    if processor == "neon":
        vector, lane = r"\bv\d+\.\d+[bhsd]|\bq\d+", r"(mov|umov|smov|ld1|st1) .*\[\d"
    else:
        vector, lane = r"%[xyz]mm|%k\d", r"v(pinsr|pextr|insertps|extractps|(?!broadcast)\w+s[sd] )"
    # Prefetches, the making of constants, and the restoring of registers at the end.
    chores = r"prefetch|prfm|movk|mov [wx]\d+, #|movabsq|popq|ldp [xd]"
    return [
        line
        for line in instructions
        if not re.match(chores, line) and (re.match(lane, line) or not re.search(vector, line))
    ]
