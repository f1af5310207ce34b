"""Check a call, draw its seed, and choose the path that is right in PyTorch's current mode.

1. A forbidden write is refused before anything is written or drawn. `mark_dirty` would object
   only after the write.
2. The seed is a tensor, drawn outside the kernel. Checkpoints and CUDA graphs replay that
   correctly, and the compiler cannot merge two calls into one mask.
3. Tracers, transforms and `torch.export` get built-in ops. So does a call that drops nothing and
   saves no bits, which then equals PyTorch's own op exactly.
4. Every other call runs the kernels, through `FusedActDropout` if autograd records it.
"""

import torch
from torch import Tensor

from fusedlab.ops import internals, launch, traced
from fusedlab.ops.function import FusedActDropout
from fusedlab.ops.layout import is_dense, may_overlap_itself, memory_order, part, to_order
from fusedlab.ops.spec import Spec


def apply(x: Tensor, spec: Spec, seed: Tensor | None = None) -> Tensor:
    """Activate and drop. Unless one is given, the seed comes from torch's generator."""
    if not is_dense(x):
        # nn.TransformerEncoder passes nested tensors in evaluation, where nothing is dropped.
        if spec.p > 0.0 or spec.window:
            raise TypeError("input must be a dense tensor, but it is sparse or nested")
        return spec.stock_activation(x, spec.inplace)
    if spec.inplace and (reason := why_not_writable(x)):
        raise RuntimeError(f"{reason}. Nothing was written. Pass inplace=False, or a clone.")
    if seed is None and spec.p > 0.0:
        seed = torch.randint(2**63 - 1, (), device=x.device)

    compiling = torch.compiler.is_compiling()
    if (
        (seed is None and _stock_is_enough(x, spec, compiling))
        or torch.jit.is_tracing()
        or internals.is_transformed()
        or (internals.is_exporting() if compiling else x.is_neg() or not internals.SHOWS_VIEWS)
    ):
        return traced.in_builtin_ops(x, spec, seed)
    return traced.for_compiler(x, spec, seed) if compiling else _run_eagerly(x, spec, seed)


def why_not_writable(x: Tensor) -> str | None:
    """Why x may not be overwritten, or None if it may."""
    if not x.is_contiguous() and may_overlap_itself(x):
        return (
            "the input's elements overlap in memory (as after expand or unfold), "
            "so it cannot be written in place"
        )
    if torch.compiler.is_compiling():
        return None  # a compiled write is a copy_, which makes the other checks itself
    if x.is_inference() and not torch.is_inference_mode_enabled():
        return "Inplace update to inference tensor outside InferenceMode is not allowed"
    if not _is_recorded(x):
        return None
    base = internals.base_of(x)
    if base is not x:
        if origin := internals.unwritable_view(x):
            return f"the input {origin}, and is being modified inplace, which autograd forbids"
        if base.is_leaf:
            return (
                "a view of a leaf Variable that requires grad "
                "is being used in an in-place operation"
            )
    if x.is_leaf:
        return "a leaf Variable that requires grad is being used in an in-place operation"
    return None


def _run_eagerly(x: Tensor, spec: Spec, seed: Tensor | None) -> Tensor:
    if not _is_recorded(x):
        output, _ = launch.forward(x, None, seed, spec, launch.direct_backend(x))
        if spec.inplace:
            torch.autograd.graph.increment_version(x)
        return output
    if not spec.inplace:
        return FusedActDropout.apply(x, None, seed, spec)
    # A write through a view costs copies in backward, so write to its base where that is the same.
    written = internals.base_of(x)
    if written is not x and (spec.channelwise or spec.window or not _is_reshape(x, written)):
        written = x
    input_copy = part(written, spec.window).clone() if spec.rule.saves == "input" else None
    FusedActDropout.apply(written, input_copy, seed, spec)
    return x


def _is_recorded(x: Tensor) -> bool:
    """Whether autograd records an eager op on x. Inference mode overrules `enable_grad`."""
    return x.requires_grad and torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


def _stock_is_enough(x: Tensor, spec: Spec, compiling: bool) -> bool:
    """Whether PyTorch's own activation saves as little as ours, when nothing is dropped."""
    records = x.requires_grad and torch.is_grad_enabled()
    return not (records and (spec.rule.saves == "bit" or (compiling and spec.inplace)))


def _is_reshape(view: Tensor, base: Tensor) -> bool:
    """Whether a view differs from its base in shape alone."""
    of_view, of_base = (
        (type(x), x.untyped_storage(), x.storage_offset(), x.numel(), x.dtype, x.is_neg())
        for x in (view, base)
    )
    return of_view == of_base and all(
        to_order(x, memory_order(x)).is_contiguous() for x in (view, base)
    )
