"""The fused layers under each of PyTorch's ways to run a model."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from fusedlab.bench.compiler import compile_obstacle
from fusedlab.functional import act_dropout, relu_dropout
from fusedlab.nn import ActDropout, HalfReLU, ReLUDropout
from tests.ops.oracle import ONE_OF_EACH_KIND

needs_compiler = pytest.mark.skipif(compile_obstacle() is not None, reason="no C++ compiler")


def network(device="cpu"):
    return nn.Sequential(
        nn.Linear(8, 16),
        ReLUDropout(0.3, inplace=True),
        nn.Linear(16, 16),
        ActDropout(nn.LeakyReLU(0.2), 0.3, inplace=True, channelwise=True),
        nn.Linear(16, 16),
        ActDropout("gelu", 0.3, inplace=True),
        nn.Linear(16, 16),
        ActDropout("tanh", 0.3, inplace=True),
        nn.Linear(16, 16),
        HalfReLU(inplace=True),
    ).to(device)


def step(run, model, x):
    torch.manual_seed(1)
    y = run(x)
    model.zero_grad()
    y.square().sum().backward()
    return y.detach(), [parameter.grad for parameter in model.parameters()]


@pytest.fixture
def same_seeds_when_compiled():
    torch.compiler.reset()
    with torch._inductor.config.patch(fallback_random=True):
        yield


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_a_grad_scaler(device, dtype):
    model, x = network(device), torch.randn(32, 8, device=device)
    _, want = step(model, model, x)
    model.zero_grad()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, 64.0)
    torch.manual_seed(1)
    with torch.autocast(device, dtype):
        y = model(x)
    scaler.scale(y.float().square().sum()).backward()
    scaler.step(optimizer)
    assert y.dtype == dtype
    for parameter, gradient in zip(model.parameters(), want, strict=True):
        assert (parameter.grad - gradient).norm() < 0.1 * gradient.norm()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(device, reentrant):
    model, x = network(device), torch.randn(4, 5, 8, device=device, requires_grad=True)
    got = step(lambda x: checkpoint(model, x, use_reentrant=reentrant), model, x)
    assert_close(got, step(model, model, x))


def test_a_selective_checkpoint_that_keeps_all_but_allocations(device):
    def policy(context, op, *args, **kwargs):
        is_free = "empty" in str(op)
        return CheckpointPolicy.PREFER_RECOMPUTE if is_free else CheckpointPolicy.MUST_SAVE

    model = nn.Sequential(nn.Linear(8, 64), ReLUDropout(), nn.Linear(64, 8)).to(device)
    contexts = partial(create_selective_checkpoint_contexts, policy)
    selective = partial(checkpoint, model, use_reentrant=False, context_fn=contexts)
    x = torch.randn(32, 8, device=device)
    assert_close(step(selective, model, x), step(model, model, x))


def test_allow_mutation_on_saved_tensors(device):
    model, x = network(device), torch.randn(4, 8, device=device)
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        got = step(lambda x: model[:8](x).mul_(2), model[:8], x)  # overwrites what tanh saved
    assert_close(got, step(lambda x: model[:8](x) * 2, model[:8], x))


def test_compiled_autograd():
    model, x = nn.Sequential(nn.Linear(8, 8), ActDropout("gelu", inplace=True)), torch.randn(4, 8)
    want = step(model, model, x)
    model.zero_grad()
    torch.manual_seed(1)
    loss = model(x).square().sum()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    assert_close([parameter.grad for parameter in model.parameters()], want[1])


@pytest.mark.filterwarnings("ignore")
def test_a_trace_that_was_made_without_gradients_can_be_trained():
    model, x = network()[:8], torch.randn(4, 8)
    with torch.no_grad():
        traced = torch.jit._trace.trace(model, x, check_trace=False)
    assert_close(step(traced, model, x), step(model, model, x))


@needs_compiler
@pytest.mark.usefixtures("same_seeds_when_compiled")
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_in_one_graph(device, dynamic):
    model = network(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic)
    for batch in (4, 7) if dynamic else (4,):
        x = torch.randn(batch, 5, 8, device=device)
        assert_close(step(compiled, model, x), step(model, model, x), rtol=1e-4, atol=1e-5)


@needs_compiler
@pytest.mark.usefixtures("same_seeds_when_compiled")
@pytest.mark.parametrize("name", ["relu", "tanh", "silu"])
def test_inductor_on_a_graph_input(device, name):
    first, x = nn.Linear(8, 16, device=device), torch.randn(4, 8, device=device)

    def through(layer):
        def run(x):
            hidden = first(x).t()
            return layer(hidden) + hidden  # the write must show outside the graph too

        return step(run, first, x)

    layer = ActDropout(name, inplace=True)
    assert_close(through(torch.compile(layer, fullgraph=True)), through(layer))


@needs_compiler
def test_two_compiled_calls_draw_two_masks(device):
    twice = torch.compile(lambda x: (relu_dropout(x), relu_dropout(x)), fullgraph=True)
    masks = [*twice(torch.ones(200, device=device)), *twice(torch.ones(200, device=device))]
    assert len(torch.stack(masks).unique(dim=0)) == 4


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_export_gives_plain_ops(device, training, strict):
    model, x = network(device).train(training), torch.randn(4, 8, device=device)
    batch = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(model, (x,), strict=strict, dynamic_shapes=batch)
    assert not [node for node in program.graph.nodes if "fusedlab" in str(node.target)]
    x = torch.randn(9, 8, device=device)
    assert_close(step(program.module(), model, x)[0], step(model, model, x)[0])


def test_func_grad(device):
    model, x = network(device), torch.randn(4, 8, device=device)
    _, want = step(model, model, x)
    torch.manual_seed(1)
    got = torch.func.grad(lambda p: torch.func.functional_call(model, p, x).square().sum())(
        dict(model.named_parameters())
    )
    assert_close(list(got.values()), want)


@pytest.mark.parametrize(("randomness", "masks"), [("same", 1), ("different", 5)])
def test_vmap_of_grad(device, randomness, masks):
    per_sample = torch.func.grad(lambda x: relu_dropout(x * 1, inplace=True).sum())
    gradients = torch.vmap(per_sample, randomness=randomness)(torch.ones(5, 99, device=device))
    assert gradients.unique().tolist() == [0, 2]
    assert len(gradients.unique(dim=0)) == masks


def test_meta_and_fake_tensors():
    model = network("meta")
    assert step(model, model, torch.empty(4, 8, device="meta"))[1][0].shape == (16, 8)
    with FakeTensorMode():
        x = torch.empty(2**20, 2**20, requires_grad=True)
        relu_dropout(x * 1, inplace=True).sum().backward()
    assert x.grad.shape == x.shape


def test_symbolic_trace_sees_one_call():
    graph = torch.fx.symbolic_trace(nn.Sequential(ReLUDropout())).graph
    assert [node.target for node in graph.nodes if node.op == "call_function"] == [act_dropout]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_deepcopy_and_pickle(clone):
    model, x = network(), torch.randn(4, 8)
    copied = clone(model)
    assert repr(copied) == repr(model)
    assert_close(step(copied, copied, x), step(model, model, x))


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("inplace", [False, True])
def test_enable_grad_records_nothing_in_inference_mode(name, inplace):
    x = torch.randn(100, requires_grad=True) * 1
    want, node = act_dropout(x.detach(), name, 0.0), x.grad_fn
    with torch.inference_mode(), torch.enable_grad():
        assert (x * 1).grad_fn is None
        y = act_dropout(x, name, 1e-9, inplace=inplace)
    assert_close(y, want)
    assert y.grad_fn is (node if inplace else None)
