"""What `explain` says that an in-place op on a view has saved, against a plain hook."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import fusedlab
from fusedlab.functional import partial_activation

METHODS = [name for name in dir(torch.Tensor) if name.strip("_") + "_" == name]
ARGUMENTS = ["", "other", "other, other", "2", "0, index, other", "mask, 2.0", "view"]
OTHERS = [
    "F.dropout(view, inplace=True)",
    "F.dropout1d(view, inplace=True)",
    "F.alpha_dropout(view, 0.5, True, True)",
    "F.rrelu(view, training=True, inplace=True)",
    "F.silu(view, True)",
    "torch.relu_(input=view)",
    "torch.ops.aten.gelu_(view)",
    "view[mask] = other[mask]",
    "x[0, index] = other",
    "x[:, index] = other",
    "x[..., index] = other",
    "x[index[1], index] = other",
    "view **= 2",
    "view.bernoulli_(0.5, generator=generator)",
    "partial_activation(x, 'silu', 1, inplace=True)",
    "partial_activation(view, 'sigmoid', 1, inplace=True)",
]


def run(write):
    torch.manual_seed(0)
    x, generator = torch.rand(2, 3, 3, requires_grad=True).clone(), torch.Generator()
    space = {"torch": torch, "F": F, "partial_activation": partial_activation}
    space |= {"x": x, "view": x[0], "other": torch.rand(3, 3, requires_grad=True)}
    space |= {"index": torch.tensor([2, 0, 1]), "mask": torch.eye(3).bool(), "generator": generator}
    exec(write, space)
    return repr([x.tolist(), torch.rand(1), torch.rand(1, generator=generator)])


def by_a_hook(write):
    versions = []
    with saved_tensors_hooks(lambda tensor: versions.append(tensor._version), lambda _: None):
        return run(write), sorted(versions)


def by_explain(write):
    results = []
    report = fusedlab.explain(lambda: results.append(run(write)))
    assert (report.error, report.blind_spots) == (None, [])
    return results[0], sorted(e.version for e in report.timeline.events if e.kind == "save")


@pytest.mark.filterwarnings("ignore")
def test_each_in_place_method_of_a_view():
    compared = 0
    for write in (f"view.{name}({arguments})" for name in METHODS for arguments in ARGUMENTS):
        try:
            truth = by_a_hook(write)
        except Exception:  # these arguments do not suit it
            continue
        assert by_explain(write) == truth, write
        compared += 1
    assert compared > 200


@pytest.mark.parametrize("write", OTHERS)
def test_other_writes_to_a_view(write):
    assert by_explain(write) == by_a_hook(write)


def test_the_run_on_a_copy_keeps_nothing_alive():
    def tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    list(map(by_explain, OTHERS))
    before = tensors()
    list(map(by_explain, OTHERS))
    assert tensors() == before


def test_a_write_after_a_partial_activation_is_no_blind_spot():
    def step():
        x = torch.ones(2, 4, requires_grad=True).clone()
        partial_activation(x, "silu", 2, inplace=True).add_(1).sum().backward()

    report = fusedlab.explain(step)
    assert (report.error, report.findings, report.blind_spots) == (None, [], [])


def test_the_unused_random_state_of_checkpointed_attention_is_no_fault():
    """CUDA's kernels leave it uninitialised. This gives the real operator such a CPU kernel."""
    name, garbage = "_scaled_dot_product_efficient_attention", iter(range(100))

    def forward(q, k, v, *_, **__):
        return v.clone(), q.new_zeros(q.shape[:3]), torch.tensor(next(garbage)), torch.tensor(0)

    def backward(grad, q, k, *_, **__):
        return torch.zeros_like(q), torch.zeros_like(k), grad.clone(), None

    def attend(x, p):
        return getattr(torch, name)(x, x, x, None, True, p)[0].sin()

    def step(p):
        x = torch.randn(2, 2, 8, 8, requires_grad=True)
        checkpoint(attend, x, p, use_reentrant=False).sum().backward()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(name, forward, "CPU")
        library.impl(f"{name}_backward", backward, "CPU")
        unused, used = fusedlab.explain(step, 0.0), fusedlab.explain(step, 0.5)
    assert (unused.error, unused.findings, unused.blind_spots) == (None, [], [])
    assert [finding.cause for finding in used.findings] == ["checkpoint differs"]
