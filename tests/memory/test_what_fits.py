import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import fusedlab
from fusedlab.bench import models

MIB = 2**20
pytestmark = pytest.mark.usefixtures("small_heap")
BOTH = pytest.mark.parametrize("run", [fusedlab.measure, fusedlab.estimate])


@BOTH
@pytest.mark.parametrize("order", ["ZFBS", "FZBS", "FBSZ"])
def test_the_first_step_has_the_total_of_a_later_one(run, order):
    net, x, losses = models.mlp(3), torch.randn(512, 256), []
    optimizer = torch.optim.AdamW(net.parameters())
    actions = {
        "Z": optimizer.zero_grad,
        "F": lambda: losses.append(net(x).sum()),
        "B": lambda: losses.pop().backward(),
        "S": optimizer.step,
    }

    def step():
        for letter in order:
            actions[letter]()

    first = run(step)
    step()
    assert first.total_bytes == pytest.approx(fusedlab.measure(step).total_bytes, rel=0.01)


@BOTH
def test_graphs_from_earlier_steps_count(run):
    weight, history = torch.ones(MIB // 4, requires_grad=True), []

    def step():
        history.append(weight.exp().sum())

    early = run(step).total_bytes
    history.clear()
    for _ in range(5):
        step()
    assert run(step).total_bytes == early + 5 * MIB


def test_an_input_is_no_weight():
    net, x = nn.Linear(512, 512, bias=False), torch.randn(2048, 512, requires_grad=True)
    assert "Adam's would add 2.00 MiB" in str(fusedlab.measure(lambda: net(x).sum().backward()))


@BOTH
def test_temporaries_at_the_peak_have_their_lines(run):
    x = torch.ones(MIB // 4, requires_grad=True)

    def step():
        unused = torch.ones(MIB)
        loss = x.exp().sum()
        loss.backward()
        return unused

    report = run(step)
    large = [(t.bytes, t.made_by, t.place.source) for t in report.temporaries if t.bytes > 64]
    assert large[0] == (4 * MIB, "ones", "unused = torch.ones(MIB)")
    assert sum(each.bytes for each in report.temporaries) == report.budget["temporaries"]
    chain = run(lambda: x.sin().cos().sum().backward()).temporaries
    assert "CosBackward0" in {each.made_by for each in chain if "x.sin()" in each.place.source}


@pytest.mark.parametrize("block", [nullcontext, fusedlab.lean])
@pytest.mark.parametrize(
    ("build", "shape"),
    [(lambda: models.mlp(2), (256,)), (lambda: models.resnet((16,), 1), (3, 16, 16))],
)
def test_the_largest_batch_is_that_of_real_runs(build, shape, block):
    net = build()
    optimizer = torch.optim.Adam(net.parameters())

    def step(batch):
        optimizer.zero_grad()
        with block():
            loss = net(torch.randn(batch, *shape)).square().mean()
        loss.backward()
        optimizer.step()

    batch = fusedlab.largest_batch(step, "8MiB")
    fewer, more = (
        fusedlab.measure(step, int(n)).total_bytes for n in (0.95 * batch, 1.05 * batch + 1)
    )
    assert fewer <= 8 * MIB < more


@pytest.mark.parametrize(
    ("step", "limit", "message"),
    [
        (lambda batch: torch.ones(batch, MIB), "1MiB", "even a batch of 1 needs 4.0 MiB"),
        (lambda batch: torch.ones(4), "1MiB", "does not grow"),
        (torch.ones, "a lot", "a lot"),
    ],
)
def test_largest_batch_gives_no_figure_where_there_is_none(step, limit, message):
    with pytest.raises(ValueError, match=message):
        fusedlab.largest_batch(step, limit)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_loader_runs_and_generators_stay(workers):
    seeded, numpy, python = torch.Generator(), np.random.default_rng(0), random.Random(0)
    data = TensorDataset(torch.randn(16, 8), torch.randint(2, (16,)))
    loader, net = (
        DataLoader(data, 4, shuffle=True, num_workers=workers, generator=seeded),
        nn.Linear(8, 2),
    )

    def step():
        x, labels = next(iter(loader))
        F.cross_entropy(net(x * numpy.random() * python.random()), labels).backward()

    def states():
        return seeded.get_state().tolist(), numpy.bit_generator.state, python.getstate()

    before = states()
    assert fusedlab.estimate(step).by_node["AddmmBackward0"] == 4 * 8 * 4
    assert states() == before


def test_cuda_autocast_runs_in_half_precision_but_for_softmax():
    net, x = nn.Linear(256, 256, bias=False), torch.ones(1024, 256)

    def step():
        with torch.autocast("cuda"):
            net(x).softmax(1)

    held = {each.node: each.dtype for each in fusedlab.estimate_for_cuda(step).held}
    assert held == {"MmBackward0": torch.float16, "SoftmaxBackward0": torch.float32}


def test_on_cuda_an_optimizer_is_foreach_by_default():
    def step(**options):
        net = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
        net(torch.ones(256)).sum().backward()
        torch.optim.AdamW(net.parameters(), **options).step()

    real = fusedlab.measure(step, foreach=True).total_bytes
    assert fusedlab.estimate_for_cuda(step).total_bytes == pytest.approx(real, rel=0.01)
    assert fusedlab.estimate(step).total_bytes < 0.95 * real


def test_a_meta_model_has_the_estimate_of_a_cpu_model():
    def total(device):
        net = nn.Linear(64, 64, device=device)

        def step():
            x = net(torch.ones(1, 4, 512, 64, device=device))
            F.scaled_dot_product_attention(x, x, x).sum().backward()

        return fusedlab.estimate(step).budget

    assert total("meta") == total("cpu")


@pytest.mark.filterwarnings("error")
def test_a_meta_model_leaves_no_fake_tensor():
    net = nn.Linear(8, 8, device="meta")
    report = fusedlab.estimate(lambda: net(torch.ones(2, 8, device="meta")).sum().backward())
    assert report.budget["weights"] == net.weight.nbytes + net.bias.nbytes
    assert net.weight.grad is None


@pytest.mark.parametrize("batch", [1, 7, 40])
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_convolution_in_inference(kind, batch):
    net, x = kind(64, 3, 3), torch.randn(batch, 64, 32, 32)
    real, fake = (run(torch.no_grad()(net), x) for run in (fusedlab.measure, fusedlab.estimate))
    assert fake.peak_bytes == pytest.approx(real.peak_bytes, rel=0.05)


def test_a_1x1_convolution_on_one_thread():
    net, threads = nn.Conv2d(32, 4, 1), torch.get_num_threads()
    x = torch.randn(32, 32, 16, 16, requires_grad=True)

    def step():
        torch.autograd.grad(net(x).square().sum(), [x, net.weight])

    torch.set_num_threads(1)
    try:
        real, fake = (run(step).peak_bytes for run in (fusedlab.measure, fusedlab.estimate))
    finally:
        torch.set_num_threads(threads)
    assert fake == pytest.approx(real, rel=0.05)


def test_weights_may_be_loaded_on_several_threads():
    def load(count):
        return torch.ones(count, 2).view(-1).half().view(2, -1).clone()

    def step():
        with ThreadPoolExecutor(4) as pool:
            assert [each.shape[1] for each in pool.map(load, range(2, 100))] == list(range(2, 100))

    assert fusedlab.estimate(step).estimated
