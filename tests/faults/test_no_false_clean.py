"""A wrong gradient is never called clean. Plain PyTorch says what the right one is."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import fusedlab
from fusedlab.faults.data import BlindSpot
from fusedlab.observe import checksum_kernel, fingerprints
from fusedlab.observe.fingerprints import checksum_of

PROGRAMS = []


def goes_wrong(outcome):
    """The program returns a gradient. With `is_faulty` it has this cause, or this blind spot."""

    def register(program):
        PROGRAMS.append(pytest.param(program, outcome, id=program.__name__))
        return program

    return register


def leaf(*shape):
    return torch.randn(*(shape or (3, 3)), requires_grad=True)


def gradient(loss, x):
    loss.sum().backward()
    return x.grad


def mask_is_updated(is_faulty, reentrant):
    mask, x = torch.zeros(3), leaf()
    y = checkpoint(lambda x: (x + mask).softmax(-1), x, use_reentrant=reentrant)
    if is_faulty:
        mask[1] = -9  # writes
    return gradient(y[:, 0], x)


def loop_variable_moves_on(is_faulty, reentrant):
    layers, x = [nn.Linear(3, 3) for _ in range(2)], leaf()
    y = x
    for layer in layers:
        block = (lambda t: layer(t).tanh()) if is_faulty else nn.Sequential(layer, nn.Tanh())  # noqa: B023
        y = checkpoint(block, y, use_reentrant=reentrant)
    return gradient(y, x)


def dropout_rate_is_annealed(is_faulty, reentrant):
    net, x = nn.Sequential(nn.Linear(3, 30), nn.Dropout(), nn.Tanh()), leaf()
    y = checkpoint(net, x, use_reentrant=reentrant)
    net[1].p = 0.1 if is_faulty else 0.5
    return gradient(y, x)


def random_state_is_not_kept(is_faulty, reentrant):
    x = leaf(30)
    y = checkpoint(nn.Dropout(), x, use_reentrant=reentrant, preserve_rng_state=not is_faulty)
    return gradient(y, x)


PROGRAMS += [
    pytest.param(partial(program, reentrant=reentrant), cause, id=f"{program.__name__}-{reentrant}")
    for reentrant in (False, True)
    for program, cause in [
        (mask_is_updated, "checkpoint reads it again"),
        (loop_variable_moves_on, "checkpoint differs"),
        (dropout_rate_is_annealed, "checkpoint differs"),
        (random_state_is_not_kept, "checkpoint differs"),
    ]
]


@goes_wrong("optimizer step")
def fused_step_before_a_reentrant_checkpoint_runs_again(is_faulty):
    net, x = nn.Linear(3, 3), leaf()
    y = checkpoint(lambda x: net(x).tanh(), x, use_reentrant=True)
    net.weight.grad = torch.ones(3, 3)
    if is_faulty:
        torch.optim.Adam(net.parameters(), lr=1e-6, fused=True).step()  # writes
    return gradient(y, x)


@goes_wrong("read in backward")
def function_reads_its_module_again(is_faulty):
    class Project(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, module):
            ctx.module = module
            return x * module.scale

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.module.scale, None

    module, x = nn.Module(), leaf()
    module.scale = torch.ones(3)
    y = Project.apply(x, module)
    if is_faulty:
        module.scale.mul_(2)  # writes
    return gradient(y, x)


@goes_wrong(BlindSpot.CHANGED_ARRAY)
def function_keeps_a_numpy_array(is_faulty):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.array = x.detach().numpy()
            return torch.from_numpy(ctx.array**2)

        @staticmethod
        def backward(ctx, dy):
            return dy * torch.from_numpy(2 * ctx.array)

    x = leaf()
    hidden = x * 1
    y = Square.apply(hidden)
    if is_faulty:
        hidden += 1
    return gradient(y, x)


@goes_wrong("in-place method")
def vjp_with_a_constant(is_faulty):
    scale = torch.ones(3)
    _, back = torch.func.vjp(lambda x: x * scale, torch.randn(3))
    if is_faulty:
        scale.mul_(2)  # writes
    return back(torch.ones(3))[0]


@goes_wrong(".data")
def saved_under_vmap(is_faulty):
    x, scale = leaf(), torch.ones(3)
    y = torch.vmap(lambda row: row * scale)(x)
    if is_faulty:
        scale.data.mul_(2)  # writes
    return gradient(y, x)


@goes_wrong("in-place method")
def edge_weights_of_a_sparse_matrix(is_faulty):
    x, weights = leaf(), torch.ones(3)
    y = torch.sparse.mm(torch.sparse_coo_tensor(torch.arange(3).repeat(2, 1), weights), x)
    if is_faulty:
        weights.mul_(2)  # writes
    return gradient(y, x)


@goes_wrong("in-place method")
def columns_of_a_csr_matrix(is_faulty):
    x, columns = leaf(), torch.arange(3)
    y = torch.sparse_csr_tensor(torch.arange(4), columns, torch.ones(3), (3, 3)) @ x
    if is_faulty:
        columns.zero_()  # writes
    return gradient(y, x)


@goes_wrong(".data")
def jagged(is_faulty):
    x = leaf(5, 2)
    y = torch.nested.nested_tensor_from_jagged(x * 1, torch.tensor([0, 2, 5])).tanh()
    loss = y.values().sum()
    if is_faulty:
        y.values().data.mul_(2)  # writes
    return gradient(loss, x)


@goes_wrong(".data")
def transposed_through_data(is_faulty):
    x, factor = leaf(), torch.randn(3, 3)
    y = x * factor
    if is_faulty:
        factor.data = factor.data.t()  # writes
    return gradient(y, x)


@goes_wrong(".data")
def an_early_row_of_many(is_faulty):
    x, rows = leaf(3), torch.ones(100, 3)
    y = sum(x * rows[at] for at in range(100))
    if is_faulty:
        rows.data[2].zero_()  # writes
    return gradient(y, x)


@goes_wrong("outside PyTorch")
def numpy_index_is_shuffled(is_faulty):
    x, order = leaf(), np.arange(3)
    y = x[order] * torch.arange(3.0)[:, None]
    if is_faulty:
        order[:] = 0  # writes
    return gradient(y, x)


@goes_wrong("unseen write")
def hook_offloads_into_one_buffer(is_faulty):
    buffer, x = torch.empty(3, 3), leaf()

    def pack(tensor):
        target = buffer if is_faulty else torch.empty(3, 3)
        return target.copy_(tensor.detach())  # writes

    with saved_tensors_hooks(pack, lambda packed: packed):
        y = x.sin().sin()
    return gradient(y, x)


@goes_wrong(BlindSpot.HOOK_CHANGES)
def hook_files_two_tensors_under_one_key(is_faulty):
    shelf, x = {}, leaf()

    def pack(tensor):
        key = tensor.shape if is_faulty else len(shelf)
        shelf[key] = tensor.detach().clone()
        return key

    with saved_tensors_hooks(pack, shelf.get):
        y = x.sin().sin()
    return gradient(y, x)


class Halve(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, write):
        ctx.write = write
        return x / 2

    @staticmethod
    def backward(ctx, dy):
        if ctx.write == "in place":
            return dy.div_(2), None  # writes
        if ctx.write == "by a kernel":
            dy.numpy()[:] /= 2
            return dy, None
        return dy / 2, None


@goes_wrong("shared gradient")
def backward_overwrites_a_residual_gradient(is_faulty):
    x = leaf()
    return gradient((x * 1 + Halve.apply(x, is_faulty and "in place")).sin(), x)


@goes_wrong("shared gradient")
def kernel_overwrites_a_view_of_the_given_gradient(is_faulty):
    x = leaf()
    (x.flatten() * 1 + Halve.apply(x, is_faulty and "by a kernel").flatten()).backward(
        torch.ones(9)
    )
    return x.grad


@goes_wrong("shared gradient")
def hook_clips_a_shared_gradient(is_faulty):
    x = leaf()
    skip, branch = x * 1, x * 2
    branch.register_hook(lambda dy: dy.clamp_(0, 0.1) if is_faulty else dy.clamp(0, 0.1))  # writes
    return gradient((skip + branch).sin(), x)


@goes_wrong(BlindSpot.PART_OF_A_GRADIENT)
def backward_overwrites_a_slice_of_a_shared_gradient(is_faulty):
    x = leaf()
    skip = torch.cat([x, x])
    return gradient((skip + torch.cat([x, Halve.apply(x, is_faulty and "in place")])).sin(), x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("program", "outcome"), PROGRAMS)
def test_a_wrong_gradient_is_reported_and_its_fix_is_clean(program, outcome):
    gradients, reports = [], []
    for is_faulty in (False, True):
        torch.manual_seed(0)
        reports.append(
            fusedlab.explain(lambda is_faulty=is_faulty: gradients.append(program(is_faulty)))
        )
    fixed, report = reports
    assert (fixed.error, fixed.findings, fixed.blind_spots) == (None, [], []), fixed
    assert report.error is None
    assert not torch.equal(*gradients)
    if isinstance(outcome, BlindSpot):
        assert (report.findings, report.blind_spots) == ([], [outcome])
        return
    assert ({finding.cause for finding in report.findings}, report.blind_spots) == ({outcome}, [])
    finding = report.findings[0]
    assert finding.written_between or "# writes" in finding.written_at.source, report


@pytest.mark.parametrize("stops_early", [False, True])
def test_a_checkpoint_that_stops_before_rrelu_draws_its_noise_is_a_blind_spot(stops_early):
    with set_checkpoint_early_stop(stops_early), fusedlab.watch() as report:
        checkpoint(nn.RReLU(), leaf(), use_reentrant=False).sum().backward()
    assert report.blind_spots == [BlindSpot.EARLY_COPY] * stops_early


def test_a_graph_from_before_the_recording_is_a_blind_spot():
    loss = leaf().exp().sum()
    assert fusedlab.explain(loss.backward).blind_spots == [BlindSpot.OLDER_GRAPH]


def test_an_older_graph_that_backward_never_enters_is_none():
    y, x = leaf().exp(), leaf()
    assert fusedlab.explain(lambda: torch.autograd.grad((x + y).sum(), x)).blind_spots == []


def test_an_older_thread_is_a_blind_spot_whatever_numbers_its_nodes_have():
    def on_a_new_thread():  # both threads number their nodes from 0
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int).result()
            forward = fusedlab.explain(lambda: pool.submit(leaf().exp).result().sum().backward())
            whole = fusedlab.explain(
                lambda: pool.submit(lambda: gradient(leaf().exp(), leaf())).result()
            )
        reports.extend([forward.blind_spots, whole.blind_spots])

    reports, thread = [], threading.Thread(target=on_a_new_thread)
    thread.start()
    thread.join()
    assert reports == [[BlindSpot.OLDER_GRAPH], [BlindSpot.OLDER_THREAD]]


@pytest.mark.parametrize("hooks", [save_on_cpu(), saved_tensors_hooks(torch.detach, lambda t: t)])
def test_older_hooks_are_a_blind_spot(hooks):
    with hooks:
        report = fusedlab.explain(lambda: leaf().exp().mul_(2).sum().backward())
    assert (report.error, report.blind_spots) == (None, [BlindSpot.OLDER_HOOKS])


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs an opaque layout")
def test_memory_that_cannot_be_read_is_a_blind_spot():
    report = fusedlab.explain(lambda: leaf().to_mkldnn().relu().to_dense().sum().backward())
    assert (report.error, report.blind_spots) == (None, [BlindSpot.UNREADABLE])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("width", [64, 1021, 2042, 4084])
def test_the_checksum_sees_values_move_and_signs_flip(dtype, width):
    for table in (torch.randn(140_000 // width, width), torch.eye(140_000 // width, width)):
        table = table.to(dtype)
        two_signs, a_column = table.clone(), table.clone()
        two_signs[0, :2].neg_()
        a_column[:, 1].neg_()
        changed = [table.flip(0), table.flip(1), table.roll(1, 0), -table, two_signs, a_column]
        assert checksum_of(table) == checksum_of(table.clone())
        assert checksum_of(table) not in map(checksum_of, changed)


@pytest.mark.parametrize("length", [131_073, 8 * 1021 * 24, 8 * 1021 * 23 + 5, 1021 * 1031, 10**6])
def test_the_checksum_stays_the_same_when_its_kernel_takes_over(length, monkeypatch):
    memory = torch.randint(256, (length + 16,), dtype=torch.uint8)
    parts = [memory[start : start + length] for start in (0, 3, 8)]
    monkeypatch.setattr(fingerprints, "_kernel", fingerprints._ChecksumKernel())
    by_pytorch = list(map(checksum_of, parts))
    monkeypatch.setattr(fingerprints._kernel, "bytes_to_wait", 0)
    assert list(map(checksum_of, parts)) == by_pytorch
    monkeypatch.delattr(fingerprints, "_sums")
    assert checksum_of(parts[0]) == by_pytorch[0]


@pytest.mark.parametrize("fails", [False, True])
def test_a_checksum_is_right_while_the_kernel_loads_and_if_it_cannot(fails, monkeypatch):
    x, load, during = torch.randn(10**5), checksum_kernel.loaded, []

    def slow_load():
        during.append(checksum_of(x))
        return 1 / 0 if fails else load()

    monkeypatch.setattr(checksum_kernel, "loaded", slow_load)
    monkeypatch.setattr(fingerprints, "_kernel", fingerprints._ChecksumKernel())
    expected = checksum_of(x)
    fingerprints._kernel.bytes_to_wait = 0
    assert [checksum_of(x), checksum_of(x), *during] == [expected] * 3


NEW = [
    "{a} * {b}", "{a} + {b}", "{a} @ {b}", "{a} * c", "{a} + c", "{a} / (c * c + 1)",
    "{a}.sigmoid()", "{a}.sin()", "{a}.t()", "{a}.clone()", "{a}.softmax(0)", "{a}[index]",
    "F.dropout({a})",
    "F.layer_norm({a}, (3,), c[0], c[1])", "F.linear({a}, c, {b}[0])", "Scale.apply({a}, c)",
    "Scribble.apply({a})", "torch.vmap(torch.mul)({a}, c)", "c.to_sparse() @ {a}",
    "again(lambda t: (t + c).sin(), {a}, False)", "again(lambda t: (t * k).tanh(), {a}, False)",
    "again(lambda t: (t + c).sin(), {a}, True)", "again(lambda t: (t * k).tanh(), {a}, True)",
    "hooked(lambda: {a}.exp() * c)",
]  # fmt: skip
WRITES = [
    "{t}.data.mul_(2)", "{t}.data[1] = 0.5", "{t}.detach().numpy()[0] += 1", "{t}.add_(1)",
    "{t}.detach().mul_(-1)", "{t}.data = {t}.data.t()", "{t}.data = {t}.data + 1", "k += 1",
    "c = c + 1", "index.data.copy_(index.roll(1))", "{t}.data.copy_({t}.data.flip(0))",
    "{a}[1:].mul_(c[0])", "{a}.register_hook(halve)",
]  # fmt: skip


def random_program(seed):
    """The lines that run before the recording, and those that run under it."""
    draw, lines, count = random.Random(seed), ["v0 = w * 1"], 1
    for _ in range(draw.randint(3, 8)):
        names = {name: f"v{draw.randrange(max(0, count - 2), count)}" for name in "ab"}
        if count > 1 and draw.random() < 0.35:
            lines.append(draw.choice(WRITES).format(t=draw.choice([*names.values(), "c"]), **names))
        else:
            lines.append(f"v{count} = " + draw.choice(NEW).format(**names))
            count += 1
    lines.append(f"(v{count - 1} + v{draw.randrange(count)}).cos().sum().backward()")
    start = draw.randrange(len(lines)) if draw.random() < 0.2 else 0
    return "\n".join(lines[:start]), "\n".join(lines[start:])


def namespace(is_reference):
    """The reference keeps a copy of all that backward needs, and writes to no gradient."""
    keep = torch.clone if is_reference else lambda tensor: tensor

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.read = lambda kept=keep(factor): kept  # noqa: B008
            return x * factor

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.read(), None

    class Scribble(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 3)
        backward = staticmethod(lambda ctx, dy: keep(dy).mul_(3))

    def again(function, x, reentrant):
        return function(x) if is_reference else checkpoint(function, x, use_reentrant=reentrant)

    def hooked(function):
        with saved_tensors_hooks(lambda tensor: keep(tensor.detach()), lambda tensor: tensor):
            return function()

    torch.manual_seed(0)
    tensors = {"w": leaf(), "c": torch.randn(3, 3), "index": torch.tensor([2, 0, 0]), "k": 1}
    tools = {"Scale": Scale, "Scribble": Scribble, "again": again, "hooked": hooked}
    return (
        tensors | tools | {"torch": torch, "F": nn.functional, "halve": lambda dy: keep(dy).div_(2)}
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("batch", range(4))
def test_random_programs_with_a_wrong_gradient_are_never_called_clean(batch):
    wrong = clean = 0
    for seed in range(batch * 150, batch * 150 + 150):
        older, newer = random_program(seed)
        with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
            try:
                exec(f"{older}\n{newer}", reference := namespace(is_reference=True))
            except RuntimeError:  # a write that PyTorch forbids
                continue
        exec(older, space := namespace(is_reference=False))
        report = fusedlab.explain(exec, newer, space)
        assert set(report.blind_spots) <= set(BlindSpot), (older, newer)
        is_clean = not (report.error or report.findings or report.blind_spots)
        if not report.error and not torch.allclose(space["w"].grad, reference["w"].grad, atol=1e-6):
            assert not is_clean, (older, newer)
            wrong += 1
        clean += is_clean
    assert wrong >= 15
    assert clean >= 40
