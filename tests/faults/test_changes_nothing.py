import gc
import inspect
import pkgutil
import random
import re
import sys
import tracemalloc
import weakref

import pytest
import torch
from torch import nn

import fusedlab
from fusedlab.faults.trace import MAX_EVENTS
from fusedlab.observe import internals
from fusedlab.observe.patches import PATCHES

NEW = [
    "{a} * {b}", "{a} + {b}", "{a} @ {b}", "{a}.sigmoid()", "{a}.relu()", "{a}.sin()", "{a}.t()",
    "{a}.softmax(0)", "{a}.clone()", "{a}.detach()", "{a}.float()", "{a}[:]", "F.dropout({a})",
    "F.layer_norm({a}, (3,))", "{a} * torch.rand(3)",
]  # fmt: skip
WRITES = [
    "{a} += 1", "{a}.mul_({b})", "{a}.tanh_()", "{a}[0] = {b}[1]", "{a}[1:].relu_()",
    "F.dropout({a}, inplace=True)", "torch._foreach_add_([{a}], 1.0)", "{a}.detach().add_(1)",
]  # fmt: skip


def random_program(seed):
    draw = random.Random(seed)
    lines = ["v0 = w * 1"]
    count = 1
    for _ in range(draw.randint(2, 9)):
        names = {name: f"v{draw.randrange(max(0, count - 3), count)}" for name in "ab"}
        if draw.random() < 0.35:
            lines.append(draw.choice(WRITES).format(**names))
        else:
            lines.append(f"v{count} = " + draw.choice(NEW).format(**names))
            count += 1
    return [*lines, f"(v{count - 1} + v{draw.randrange(count)} + w).sum().backward()"]


def run(lines, space):
    torch.manual_seed(0)
    space.update(torch=torch, F=torch.nn.functional, w=torch.randn(3, 3, requires_grad=True))
    exec(compile("\n".join(lines), "program.py", "exec"), space)


def outcome(space, error):
    tensors = {name: t for name, t in space.items() if isinstance(t, torch.Tensor)}
    values = {name: (repr(t.tolist()), t._version) for name, t in tensors.items()}
    gradient = space["w"].grad
    return (
        values,
        gradient is not None and repr(gradient.tolist()),
        str(error),
        torch.rand(1).item(),
    )


def plainly(lines):
    space = {}
    try:
        run(lines, space)
    except RuntimeError as error:
        return space, error
    return space, None


def possible_blame(lines, message):
    """Anomaly mode names the saving line. The writer moves one of its tensors off its version."""
    anomaly_mode = torch.autograd.set_detect_anomaly(True, check_nan=False)
    with pytest.warns(UserWarning, match="Error detected") as caught, anomaly_mode:
        plainly(lines)
    saver = int(re.findall(r'program.py", line (\d+)', str(caught[-1].message))[-1])
    last, expected = map(int, re.search(r"version (\d+); expected version (\d+)", message).groups())
    spaces = {end: plainly(lines[:end])[0] for end in range(saver, len(lines))}
    return {
        (saver, min(end for end, space in spaces.items() if space[name]._version > expected))
        for name in re.findall(r"v\d+", lines[saver - 1])
        if spaces[len(lines) - 1][name]._version == last
    }


@pytest.mark.parametrize("batch", range(6))
def test_random_programs_run_the_same_and_are_blamed_rightly(batch):
    blamed = 0
    for seed in range(batch * 100, batch * 100 + 100):
        lines, space = random_program(seed), {}
        plain = outcome(*plainly(lines))
        report = fusedlab.explain(run, lines, space)
        assert outcome(space, report.error) == plain, lines
        assert report.blind_spots == []
        assert bool(report.findings) == (report.error is not None), lines
        if "expected version" in str(report.error):
            finding = report.findings[0]
            found = (finding.saved_at.line, finding.written_at.line)
            assert found in possible_blame(lines, str(report.error)), lines
            blamed += 1
    assert blamed >= 10


def patched_state():
    owners = [(pkgutil.resolve_name(path), name) for path, name, *_ in PATCHES]
    attributes = [(name in vars(o), inspect.getattr_static(o, name, None)) for o, name in owners]
    return attributes, internals.mode_stack(), sys.gettrace()


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_everything_is_restored(error):
    before, kept = patched_state(), []

    def program():
        kept.append(torch.randn(3, requires_grad=True).exp())
        kept[0].detach().numpy()  # turns line tracing on
        assert patched_state() != before
        if error:
            kept[0].register_hook(lambda _: (_ for _ in ()).throw(error))
            kept[0].sum().backward()

    if error is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            fusedlab.explain(program)
    else:
        assert isinstance(fusedlab.explain(program).error, error or type(None))
    assert patched_state() == before


@pytest.mark.parametrize("fails", [False, True])
def test_no_tensor_is_kept_alive(fails):
    storages = []

    def program(weight):
        y = (weight * 2).exp()
        storages.extend(weakref.ref(t.untyped_storage()) for t in (y, weight))
        if fails:
            y += 1
        y.sum().backward()
        del y
        assert storages[0]() is None

    gc.disable()
    try:
        report = fusedlab.explain(program, torch.randn(100, requires_grad=True))
        assert len(report.findings) == fails
        assert isinstance(report.error, RuntimeError if fails else type(None))
        assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()


def test_memory_is_flat_over_a_thousand_steps():
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Linear(4, 1))
    optimizer, data = torch.optim.SGD(net.parameters(), lr=0.01), torch.randn(1300, 8, 4)

    def train(steps):
        for step in steps:
            optimizer.zero_grad()
            net(data[step]).square().mean().backward()
            optimizer.step()
        gc.collect()
        return len(gc.get_objects())

    with fusedlab.watch() as report:
        assert [data[step] for step in range(300)]  # fills its bounded table of aliases
        train(range(200))
        tracemalloc.start()
        objects, used = train(range(200, 900)), tracemalloc.get_traced_memory()[0]
        more_objects, more_used = train(range(900, 1300)), tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert more_objects - objects < 100
    assert more_used - used < 50_000
    assert len(report.timeline.events) == MAX_EVENTS
    assert report.timeline.dropped > 0


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_the_transformer_fast_path_is_still_taken():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True]] * 2)
    with torch.no_grad():
        plain = encoder(x, src_key_padding_mask=padding)
        with fusedlab.watch():
            assert torch.equal(encoder(x, src_key_padding_mask=padding), plain)


def test_parameters_can_still_be_swapped_and_storages_resized():
    a, b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.zeros(2))
    with fusedlab.watch():
        (a * b).sum().backward()
        torch.utils.swap_tensors(a, b)
        a.untyped_storage().resize_(0)
    assert b.tolist() == [1, 1]
