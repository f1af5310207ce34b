"""Each choice is applied and run by plain PyTorch. The first has to train what the author meant."""

import contextlib
import io
import runpy

import pytest
import torch

from fusedlab.autofix.patch import diff_of
from tests.autofix.patching import added_lines, report_for
from tests.faults import stale_programs as programs
from tests.faults.stale_programs import START, STORIES

# The action that comes first. Its weights have to be those of the story's fixed program.
FIRST = {
    "advantage": "detach",
    "a trunk that both optimizers train": "forward again",
    "a state in each layer": "detach",
    "a list of LSTM states": "detach",
    "a dict of penalties": "detach",
    "made once, in __init__": "forward again",
    "a step for each token": "one backward",
    "SAM": "forward again",
    "retained LSTM": "detach",
    "running total": "start afresh",
    "a state beside a list of losses": "start afresh",
    "a state that is unpacked at the top": "detach",
    "a bank that is written after backward": "detach",
    "a weight that is derived once, with gradient accumulation": "forward again",
    "the critic's step between the backwards": "detach",
    "two heads": "retain graph",
    "PPO": "detach",
    "SAC": "forward again",
    "KV cache": "detach",
}
MEMO = """\
net, scale = mlp(3, 2), nn.Linear(1, 1)
opt, memo = sgd(net, scale), {}
def target(rows):
    if id(rows) not in memo:
        memo[id(rows)] = (scale.weight * rows).sin()
    return memo[id(rows)]
for step in range(3):
    opt.zero_grad()
    (net(x) - target(y)).square().mean().backward()
    opt.step()
"""
EVOLVING = """\
class Net(nn.GRUCell):
    def __init__(self):
        super().__init__(3, 2)
        self.first, self.state = nn.Parameter(y.clone()), None
    def forward(self, x):
        self.state = super().forward(x, self.first if self.state is None else self.state)
        return self.state
net = Net()
opt = sgd(net)
for epoch in range(3):
    loss = 0
    for frame in (x, -x):
        loss = loss + net(frame).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
NEXT_FEATURES = """\
trunk, policy = mlp(3, 3), mlp(3, 2)
opt, features = sgd(trunk, policy), trunk(x)
for seen in torch.randn(3, 5, 3):
    loss = policy(features).square().mean() + trunk(seen).square().mean()
    features = trunk(seen)
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
REWARDS = """\
actor = mlp(3, 2)
opt, taken, rewards, log = sgd(actor), [], [], []
for episode in range(3):
    for row in torch.randn(4, 3):
        taken.append(actor(row).log_softmax(0)[0])
        rewards.append(row.sum())
        log.append(episode)
    loss = sum(-each * reward for each, reward in zip(taken, rewards))
    opt.zero_grad()
    loss.backward()
    opt.step()
assert len(log) == 12
"""
GAN = """\
generator, critic = mlp(3, 2), mlp(2, 1)
opt_g, opt_d = sgd(generator), sgd(critic)
for noise in torch.randn(3, 5, 3):
    fake = generator(noise)
    critic_loss = critic(fake).sigmoid().mean() - critic(y).sigmoid().mean()
    opt_d.zero_grad()
    critic_loss.backward()
    opt_d.step()
    opt_g.zero_grad()
    (-critic(fake).mean()).backward()
    opt_g.step()
"""
CACHED = MEMO.replace(
    "    if id(rows) not in memo:\n        memo[id(rows)] =", "    return"
).replace("def target", "@__import__('functools').cache\ndef target")
# The gradient of the critic's last bias is zero, in the program as written too.
WASSERSTEIN = GAN.replace(".sigmoid()", "")
# As written, the two losses' gradients for the generator cancel.
STEPS_LAST = """\
generator, critic = mlp(3, 2), mlp(2, 1)
opt_g, opt_d = sgd(generator), sgd(critic)
for noise in torch.randn(3, 5, 3):
    opt_g.zero_grad()
    opt_d.zero_grad()
    fake = generator(noise)
    critic_loss = critic(fake).mean() - critic(y).mean()
    critic_loss.backward()
    critic.requires_grad_(False)
    generator_loss = -critic(fake).mean()
    generator_loss.backward()
    critic.requires_grad_(True)
    opt_g.step()
    opt_d.step()
"""
# As written, `new - old` gives the policy no gradient. The author's repair loses one for `value`.
CLIPLESS_PPO = """\
policy, value = mlp(3, 2), mlp(3, 2)
opt = sgd(policy, value)
old = policy(x).log_softmax(1)
advantage = y - value(x)
for epoch in range(3):
    gain = ((policy(x).log_softmax(1) - old).exp() * advantage).mean()
    opt.zero_grad()
    ((value(x) - y).square().mean() - gain).backward()
    opt.step()
"""
TWO_FAULTS = programs.RNN.replace("RETAIN", "") + programs.TWO_STEPS
MORE = {
    "a memo": (MEMO, "start afresh", MEMO.replace("id(rows) not in memo", "True")),
    "a cache": (CACHED, "start afresh", MEMO.replace("id(rows) not in memo", "True")),
    "a learned first state": (
        EVOLVING,
        "start afresh",
        EVOLVING.replace("loss = 0", "loss, net.state = 0, None"),
    ),
    "features for the next iteration": (
        NEXT_FEATURES,
        "forward again",
        NEXT_FEATURES + "    features = trunk(seen)\n",
    ),
    "lists that are filled side by side": (
        REWARDS,
        "start afresh",
        REWARDS.replace("    for row", "    taken, rewards = [], []\n    for row"),
    ),
    "a GAN": (GAN, "detach earlier", GAN.replace("= critic(fake)", "= critic(fake.data)")),
    "gradients that cancel as written": (
        STEPS_LAST,
        "detach earlier",
        STEPS_LAST.replace("= critic(fake)", "= critic(fake.data)"),
    ),
    "two stale graphs": (
        TWO_FAULTS,
        "detach",
        programs.RNN_FIXES["detach"]
        + programs.TWO_STEPS.replace("second.backward", "net(x).square().mean().backward"),
    ),
}
CASES = {name: (STORIES[name][1], first, STORIES[name][2][first]) for name, first in FIRST.items()}


def weights_after(text, path):
    path.write_text(text)
    with contextlib.redirect_stdout(io.StringIO()):
        names = runpy.run_path(str(path))
    nets = sorted(item for item in names.items() if isinstance(item[1], torch.nn.Module))
    return [weight for _, net in nets for weight in net.parameters()]


def report_of(text, folder):
    (folder / "s.py").write_text(START + text)
    return report_for(folder / "s.py")


@pytest.mark.parametrize("name", CASES | MORE)
def test_every_choice_runs_and_the_first_is_the_authors(name, tmp_path):
    text, action, fixed = (CASES | MORE)[name]
    report = report_of(text, tmp_path)
    choices, changes = report.findings[0].choices, report.patch.choices
    assert report.patch.changes == []
    assert [each.diff for each in choices] == list(map(diff_of, changes))
    first, *_ = [weights_after(change.new.text, tmp_path / "chosen.py") for (change,) in changes]
    assert choices[0].action == action
    assert not any("could not be measured" in each.trains for each in choices)
    torch.testing.assert_close(first, weights_after(START + fixed, tmp_path / "fixed.py"))


def test_a_choice_says_what_it_loses_and_whether_it_is_outdated(tmp_path):
    trains = {each.action: each.trains for each in report_of(MEMO, tmp_path).findings[0].choices}
    term = "`(net(x) - target(y)).square().mean()`"
    assert trains["start afresh"].startswith(f"{term} trains `net`, `scale`. No gradient is lost")
    assert f"{term} no longer trains `scale`" in trains["detach"]
    assert "before a step" in trains["retain graph"]
    assert "before a step" not in trains["start afresh"]


def test_a_cut_shows_a_term_that_stops_training_a_network_which_others_train(tmp_path):
    choices = report_of(NEXT_FEATURES, tmp_path).findings[0].choices
    cut = next(each for each in choices if each.action == "detach")
    assert "`policy(features).square().mean()` no longer trains `trunk`" in cut.trains


def test_terms_that_cancel_each_other_train_nothing(tmp_path):
    text = """\
generator, critic = mlp(3, 2), mlp(2, 1)
opt_g, opt_d = sgd(generator), sgd(critic)
score = critic(generator(x)).mean()
score.backward(retain_graph=True)
opt_d.step()
opt_g.zero_grad()
(-score).backward()
opt_g.step()
"""
    report = report_of(text, tmp_path)
    untrained = weights_after(START + text[: text.index("score =")], tmp_path / "untrained.py")
    trains_nothing = []
    for choice, (change,) in zip(report.findings[0].choices, report.patch.choices, strict=True):
        weights = weights_after(change.new.text, tmp_path / "chosen.py")
        trains_nothing.append(all(map(torch.equal, weights, untrained)))
        assert choice.trains.startswith("Nothing is trained. Lost") == trains_nothing[-1]
    assert trains_nothing == [False, False, True]


def test_a_gradient_that_is_zero_as_written_is_not_lost(tmp_path):
    first = report_of(WASSERSTEIN, tmp_path).findings[0].choices[0]
    assert first.action == "detach earlier"
    assert "No gradient is lost" in first.trains


def test_a_choice_names_a_term_that_trains_nothing_as_written(tmp_path):
    choices = report_of(STEPS_LAST, tmp_path).findings[0].choices
    kept = next(each for each in choices if each.action == "retain graph")
    assert "`-critic(fake).mean()` fails to train `generator`" in kept.trains
    assert "fails" not in choices[0].trains


def test_the_first_choice_trains_a_policy_that_is_not_trained_as_written(tmp_path):
    report = report_of(CLIPLESS_PPO, tmp_path)
    start = CLIPLESS_PPO[: CLIPLESS_PPO.index("old =")]
    fixed = CLIPLESS_PPO.replace("- old)", "- old.data)").replace("* advantage", "* advantage.data")
    texts = [START + start, START + fixed, *(each.new.text for (each,) in report.patch.choices)]
    untrained, authors, *chosen = [weights_after(text, tmp_path / "run.py") for text in texts]
    assert not any(map(torch.allclose, chosen[0], untrained))
    assert any(all(map(torch.equal, each, authors)) for each in chosen)


def test_a_scaled_loss_is_named_by_its_own_code(tmp_path):
    text = """\
net, scaler = mlp(3, 2), torch.amp.GradScaler("cpu")
out = net(x)
loss = out.square().mean()
scaler.scale(loss).backward()
loss = out.abs().mean()
scaler.scale(loss).backward()
"""
    trains = {each.action: each.trains for each in report_of(text, tmp_path).findings[0].choices}
    assert trains["retain graph"].startswith("`out.square().mean()` and `out.abs().mean()` train")


@pytest.mark.parametrize("factor", ["", "torch.tensor(-1.0)"])
def test_one_backward_keeps_the_losses_as_they_are(tmp_path, factor):
    text = f"out = mlp(3, 2)(x)\nout.mean().backward({factor})\nout.abs().mean().backward()\n"
    choices = report_of(text, tmp_path).findings[0].choices
    sums = [each for each in choices if each.action == "one backward"]
    assert len(sums) == (0 if factor else 1)
    assert not any("changes the losses" in each.trains for each in sums)


def test_a_choice_has_no_edit_that_a_later_one_makes_needless(tmp_path):
    text = """\
class Model:
    def judge(self, critic, fake):
        critic(fake).square().mean().backward()
    def forward(self, one, other):
        self.one, self.other = generator(one), generator(other)
    def step(self, *rows):
        self.forward(*rows)
        (self.one * self.other).mean().backward()
        opt_g.step()
        self.judge(first, self.one)
        self.judge(second, self.other)
        opt_d.step()
generator, first, second = mlp(3, 2), mlp(2, 1), mlp(2, 1)
opt_g, opt_d = sgd(generator), sgd(first, second)
Model().step(x, -x)
"""
    report = report_of(text, tmp_path)
    assert added_lines(report.patch.choosing(1)) == ["fake = fake.detach()"]
    trains = report.findings[0].choices[0].trains
    assert "trains `first`; `critic(fake).square().mean()` trains `second`" in trains


def test_retain_graph_comes_before_create_graph(tmp_path):
    first, second, *_ = report_of(programs.RESIDUAL, tmp_path).findings[0].choices
    assert "retain_graph=True" in first.diff
    assert "create_graph=True" in second.diff


@pytest.mark.parametrize("is_hidden", [False, True], ids=["before it", "behind it"])
def test_a_mechanical_fault_beside_a_stale_graph_is_patched(tmp_path, is_hidden):
    fault = "z = x.requires_grad_().exp()\nz *= 2\nz.sum().backward()\n"
    stale = programs.RNN.replace("RETAIN", "")
    report = report_of(stale + fault if is_hidden else fault + stale, tmp_path)
    assert (added_lines(report.patch), report.patch.is_complete) == (["z = z * 2"], False)
    assert any(each.diff for finding in report.findings for each in finding.choices)
    chosen = report.patch.choosing(1)
    assert {"z = z * 2", "memory = tuple(each.detach() for each in memory)"} == {
        *added_lines(chosen)
    }
    assert weights_after(chosen.changes[0].new.text, tmp_path / "chosen.py")
