"""Each choice is followed to the letter, and must then train what its twin does."""

import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

import fusedlab

START = """\
import torch
from torch import nn
torch.manual_seed(0)
def mlp(*sizes):
    return nn.Sequential(nn.Linear(sizes[0], 6), nn.Tanh(), nn.Linear(6, sizes[1]))
def sgd(*nets, **options):
    return torch.optim.SGD([p for net in nets for p in net.parameters()], lr=0.3, **options)
x, y = torch.randn(5, 3), torch.randn(5, 2)
"""
GAN = """\
generator, critic = mlp(3, 2), mlp(2, 1)
opt_g, opt_d = sgd(generator), sgd(critic, fused=FUSED)
score = critic(generator(x)).mean()
score.backward(retain_graph=True)
opt_d.step()
(-score).backward()
opt_g.step()
"""
GAN_TWIN = """\
generator, critic = mlp(3, 2), mlp(2, 1)
old = -critic(generator(x)).mean()
through_old = torch.autograd.grad(old, [*generator.parameters()])
critic(generator(x).detach()).mean().backward()
sgd(critic).step()
through_new = torch.autograd.grad(-critic(generator(x)).mean(), [*generator.parameters()])
for weight, gradient in zip(generator.parameters(), THROUGH):
    weight.grad = gradient
sgd(generator).step()
"""
GAN_TWINS = {
    "forward again": GAN_TWIN.replace("THROUGH", "through_new"),
    "step last": GAN_TWIN.replace("THROUGH", "through_old"),
}
UNDETACHED_FAKE = """\
generator, critic = mlp(3, 2), mlp(2, 1)
opt_g, opt_d = sgd(generator), sgd(critic)
fake = generator(x)
critic(fake).mean().backward()
opt_d.step()
loss = -critic(fake).mean()
loss.backward()
opt_g.step()
"""
SAM = """\
net = mlp(3, 2)
opt = sgd(net)
loss = (net(x) - y).square().mean()
loss.backward(retain_graph=True)
with torch.no_grad():
    for weight in net.parameters():
        weight += 0.05 * weight.grad
opt.zero_grad()
loss.backward()
opt.step()
"""
RNN = """\
cell = nn.LSTMCell(3, 2)
opt, memory = sgd(cell), None
for window in torch.randn(3, 4, 5, 3):
    for frame in window:
        memory = cell(frame, memory)
    opt.zero_grad()
    memory[0].sum().backward(RETAIN)
    opt.step()
"""
RNN_TWINS = {
    "detach": RNN.replace("RETAIN", "") + "    memory = memory[0].detach(), memory[1].detach()\n"
}
IN_A_MODULE = """\
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(3, 4), nn.Linear(4, 2)
    def forward(self, x, h):
        out, h = self.gru(x, h)
        return self.head(out), h
model = Model()
def train(carry):
    opt = sgd(model)
    for chunk in torch.randn(3, 5, 3):
        prediction, carry = model(chunk, carry)
        opt.zero_grad()
        (prediction - y).square().mean().backward()
        opt.step()
train(torch.zeros(1, 4))
"""
RUNNING_TOTAL = """\
net = mlp(3, 2)
opt, total = sgd(net), 0
for batch in torch.randn(3, 5, 3):
    total += net(batch).square().mean()
    opt.zero_grad()
    total.backward()
    opt.step()
"""
ROLLOUT = """\
actor = mlp(3, 2)
opt = sgd(actor)
taken = [actor(row).log_softmax(0)[0] for row in x]
for epoch in range(3):
    ratio = (actor(x).log_softmax(1)[:, 0] - torch.stack(taken)).exp()
    opt.zero_grad()
    (ratio * y[:, 0]).mean().backward()
    opt.step()
"""
TEACHER = """\
student, teacher = mlp(3, 2), mlp(3, 2)
opt = sgd(student)
batch = {"target": teacher(x)}
for epoch in range(3):
    opt.zero_grad()
    (student(x) - batch["target"]).square().mean().backward()
    opt.step()
"""
TWO_HEADS = """\
trunk, left, right = mlp(3, 3), mlp(3, 1), mlp(3, 1)
features = trunk(x)
left(features).mean().backward()
right(features).mean().backward()
sgd(trunk, left, right).step()
"""
SUMMED = TWO_HEADS.replace(
    "left(features).mean().backward()\nright(features)", "(left(features) + right(features))"
)
TWO_STEPS = """\
net = mlp(3, 2)
opt = sgd(net)
first = net(x).mean()
second = net(x).square().mean()
first.backward()
opt.step()
opt.zero_grad()
second.backward()
opt.step()
"""
EARLY_STEP = """\
net = mlp(3, 2)
opt = torch.optim.SGD(net.parameters(), lr=0.3, weight_decay=0.1)
opt.zero_grad(set_to_none=False)
for batch in torch.randn(3, 5, 3):
    loss = net(batch).square().mean()
    opt.step()
    opt.zero_grad()
    loss.backward()
"""
ADVANTAGE = """\
actor, critic = mlp(3, 2), mlp(3, 2)
opt_a, opt_c = sgd(actor), sgd(critic)
advantage = y - critic(x)
advantage.square().mean().backward(retain_graph=True)
opt_c.step()
loss = -(actor(x).log_softmax(1) * advantage).mean()
loss.backward()
opt_a.step()
"""
SHARED_TRUNK = """\
trunk, left, right = mlp(3, 3), mlp(3, 1), mlp(3, 1)
opt_l, opt_r = sgd(trunk, left), sgd(trunk, right)
features = trunk(x)
left(features).mean().backward(retain_graph=True)
opt_l.step()
opt_r.zero_grad()
loss = right(features).mean()
loss.backward()
opt_r.step()
"""
FOOLS_A_JUDGE = SHARED_TRUNK.replace("sgd(trunk, right)", "sgd(trunk)")
IN_EACH_LAYER = """\
class Leaky(nn.Linear):
    level = 0
    def forward(self, x):
        self.level = 0.9 * self.level + super().forward(x)
        return self.level.tanh()
net = nn.Sequential(Leaky(3, 3), Leaky(3, 2))
opt = sgd(net)
for window in torch.randn(3, 4, 5, 3):
    loss = sum(net(frame) for frame in window).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
STACKED = """\
cells = nn.ModuleList([nn.LSTMCell(3, 3), nn.LSTMCell(3, 3)])
opt, states = sgd(cells), [None, None]
for window in torch.randn(3, 2, 5, 3):
    for h in window:
        for at in range(2):
            states[at] = cells[at](h, states[at])
            h = states[at][0]
    opt.zero_grad()
    h.sum().backward()
    opt.step()
"""
PENALTY = """\
net = mlp(3, 2)
opt = sgd(net)
worth = {name: weight.square() for name, weight in net.named_parameters()}
for epoch in range(3):
    loss = net(x).mean()
    for name, weight in net.named_parameters():
        loss = loss + (worth[name] * weight.square()).sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
MADE_ONCE = """\
class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.randn(3, 2))
        self.shares = self.logits.softmax(0)
    def forward(self, x):
        return x @ self.shares
net = Mixer()
opt = sgd(net)
for epoch in range(3):
    opt.zero_grad()
    (net(x) - y).square().mean().backward()
    opt.step()
"""
IN_A_DATASET = """\
trunk, head = mlp(3, 3), mlp(3, 1)
features = trunk(x)
opt, rows = sgd(head), torch.utils.data.TensorDataset(features)
for (batch,) in torch.utils.data.DataLoader(rows, 2):
    opt.zero_grad()
    head(batch).mean().backward()
    opt.step()
"""
RESIDUAL = """\
net = mlp(3, 1)
u = net(x.requires_grad_())
(slope,) = torch.autograd.grad(outputs=u.sum(), inputs=x)
(slope - u).square().mean().backward()
sgd(net).step()
"""
DECODER = """\
encoder, cell = mlp(3, 3), nn.GRUCell(3, 2)
opt, context, h = sgd(encoder, cell), encoder(x), None
for t in range(3):
    h = cell(context, h)
    opt.zero_grad()
    h.sum().backward(retain_graph=True)
    opt.step()
"""
EPISODES = """\
actor = mlp(3, 2)
opt, taken = sgd(actor), []
for episode in range(3):
    for row in x:
        taken.append(actor(row).log_softmax(0)[0])
    opt.zero_grad()
    torch.stack(taken).mean().backward()
    opt.step()
"""
BUFFER = """\
net = mlp(3, 2)
opt, path = sgd(net), torch.zeros(5, 2)
for epoch in range(3):
    for t in range(5):
        path[t] = net(x[t])
    opt.zero_grad()
    (path - y).square().mean().backward()
    opt.step()
"""
HANDED_ON = """\
cell = nn.GRUCell(3, 2)
opt, h = sgd(cell), torch.zeros(5, 2)
for window in torch.randn(3, 4, 5, 3):
    loss = 0
    for frame in window:
        new = cell(frame, h)
        loss = loss + new.sum()
        h = new
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
UNPACKED = """\
cell = nn.GRUCell(3, 2)
opt, state = sgd(cell), [torch.zeros(5, 2)]
for window in torch.randn(3, 4, 5, 3):
    (h,) = state
    for frame in window:
        h = cell(frame, h)
    state = [h]
    opt.zero_grad()
    h.sum().backward()
    opt.step()
"""
STATE_AND_LIST = """\
cell = nn.GRUCell(3, 2)
opt, h, losses = sgd(cell), None, []
for window in torch.randn(3, 4, 5, 3):
    for frame in window:
        h = cell(frame, h)
        losses.append(h.sum())
    opt.zero_grad()
    torch.stack(losses).mean().backward()
    opt.step()
"""
ONCE = """\
net = mlp(3, 2)
opt = sgd(net)
penalty = net[0].weight.square().sum()
for epoch in range(3):
    opt.zero_grad()
    (net(x).mean() + 0.1 * penalty).backward()
    opt.step()
"""
DERIVED = """\
net = nn.Linear(3, 2)
opt = sgd(net)
unit = net.weight.tanh()
for at in range(4):
    (x @ unit.T + net.bias).square().mean().backward()
    if at % 2:
        opt.step()
"""
BANK = """\
net = mlp(3, 2)
opt, bank = sgd(net), torch.randn(3, 5, 2)
for at in range(3):
    z = net(x)
    opt.zero_grad()
    (z * bank.clone()).square().mean().backward()
    bank[at] = z
    opt.step()
"""
CENTRE = """\
net = mlp(3, 2)
opt, centre = sgd(net), torch.zeros(2)
for batch in torch.randn(3, 5, 3):
    z = net(batch)
    loss = (z - centre).square().mean()
    centre = 0.9 * centre + 0.1 * z.mean(0)
    opt.zero_grad()
    loss.backward()
    opt.step()
"""
POINTS = """\
net = mlp(3, 1)
opt = sgd(net)
points = x.requires_grad_() * 2
for epoch in range(3):
    u = net(points)
    (slope,) = torch.autograd.grad(u.sum(), points, create_graph=True)
    opt.zero_grad()
    (slope - u).square().mean().backward()
    opt.step()
"""
A2C = """\
actor, critic = mlp(3, 2), mlp(3, 2)
opt_a, opt_c = sgd(actor), sgd(critic)
value = critic(x)
advantage = y - value
actor_loss = -(actor(x).log_softmax(1) * advantage).mean()
critic_loss = (value - y).square().mean()
{}_loss.backward()
{}_loss.backward()
opt_a.step()
opt_c.step()
"""
A2C_TWIN = A2C.format("actor", "critic").replace("* advantage", "* advantage.data")


def case(name, *actions):
    source, twin = (
        (Path(__file__).parent / "fix_cases" / f"{name}{end}.py").read_text()
        for end in ("", ".fixed")
    )
    return source, dict.fromkeys(actions, twin)


# Each has the carriers, the choices in their order, the script, and the twins of some choices.
STORIES = {
    "GAN": (["score"], "forward again, step last", GAN.replace("FUSED", "False"), GAN_TWINS),
    "fused GAN": (["score"], "forward again, step last", GAN.replace("FUSED", "True"), GAN_TWINS),
    "undetached fake": (
        ["fake"],
        "detach earlier, forward again, detach, retain graph",
        UNDETACHED_FAKE,
        dict.fromkeys(
            ["detach earlier", "forward again", "retain graph"], GAN_TWINS["forward again"]
        ),
    ),
    "advantage": (
        ["advantage"],
        "detach, forward again, step last",
        ADVANTAGE,
        dict.fromkeys(
            ["detach", "step last"], ADVANTAGE.replace("* advantage", "* advantage.data")
        ),
    ),
    "a trunk that both optimizers train": (
        ["features"],
        "forward again, detach, step last",
        SHARED_TRUNK,
        {"forward again": SHARED_TRUNK.replace("right(features)", "right(trunk(x))")},
    ),
    "a second step for the trunk alone": (
        ["features"],
        "forward again, detach, step last",
        FOOLS_A_JUDGE,
        {"forward again": FOOLS_A_JUDGE.replace("right(features)", "right(trunk(x))")},
    ),
    "a state in each layer": (
        ["net[0].level", "net[1].level"],
        "detach, one backward",
        IN_EACH_LAYER,
        {
            "detach": IN_EACH_LAYER
            + "    for layer in net: layer.level = layer.level.data\ndel layer"
        },
    ),
    "a list of LSTM states": (
        ["states"],
        "detach, one backward",
        STACKED,
        {"detach": STACKED + "    states = [(h.data, c.data) for h, c in states]\n"},
    ),
    "a dict of penalties": (
        ["worth"],
        "detach, forward again",
        PENALTY,
        {"detach": PENALTY.replace("worth[name]", "worth[name].data")},
    ),
    "made once, in __init__": (
        ["net.shares"],
        "forward again",
        MADE_ONCE,
        {"forward again": MADE_ONCE.replace("@ self.shares", "@ self.logits.softmax(0)")},
    ),
    "a PDE's residual": (
        ["u"],
        "retain graph, forward again",
        RESIDUAL,
        {"retain graph": RESIDUAL.replace("inputs=x", "inputs=x, create_graph=True")},
    ),
    "a step for each token": (
        ["h", "context"],
        "one backward, detach",
        DECODER,
        {
            "one backward": DECODER.replace("    opt.zero_grad()\n", "").replace(
                "    opt.step", "opt.step"
            )
        },
    ),
    "SAM": (
        ["loss"],
        "forward again",
        SAM,
        {
            "forward again": SAM.replace(
                "loss.backward()", "(net(x) - y).square().mean().backward()"
            )
        },
    ),
    "LSTM": (["memory"], "detach, one backward", RNN.replace("RETAIN", ""), RNN_TWINS),
    "retained LSTM": (
        ["memory"],
        "detach, one backward",
        RNN.replace("RETAIN", "retain_graph=True"),
        RNN_TWINS,
    ),
    "state through a module": (
        ["carry"],
        "detach, one backward",
        IN_A_MODULE,
        {"detach": IN_A_MODULE.replace("gru(x, h)", "gru(x, h.detach())")},
    ),
    "running total": (
        ["total"],
        "start afresh, detach, one backward",
        RUNNING_TOTAL,
        dict.fromkeys(["start afresh", "detach"], RUNNING_TOTAL.replace("+=", "=")),
    ),
    "a list that is never cleared": (
        ["taken"],
        "start afresh, detach, one backward",
        EPISODES,
        {"start afresh": EPISODES.replace("    for row", "    taken = []\n    for row")},
    ),
    **{
        f"a buffer that is filled {how}": (
            ["path"],
            "detach",
            source,
            {"detach": source.replace("    for t", "    path = torch.zeros(5, 2)\n    for t")},
        )
        for how, source in {
            "in an inner loop": BUFFER,
            "by a method": BUFFER.replace("path[t] = net(x[t])", "path[t].copy_(net(x[t]))"),
        }.items()
    },
    **{
        f"a state that is handed on {when}": (
            ["h"],
            "detach, one backward",
            source,
            {"detach": source + "    h = h.data\n"},
        )
        for when, source in {
            "in an inner loop": HANDED_ON,
            "after backward": HANDED_ON.replace("        h = new\n", "").replace(
                "    opt.step", "    h = new\n    opt.step"
            ),
        }.items()
    },
    "a state that is unpacked at the top": (
        ["h"],
        "detach, one backward",
        UNPACKED,
        {"detach": UNPACKED.replace("= [h]", "= [h.data]")},
    ),
    "a state beside a list of losses": (
        ["h", "terms"],
        "start afresh, detach, one backward",
        STATE_AND_LIST.replace("losses", "terms"),
        {"start afresh": STATE_AND_LIST + "    h, losses = h.data, []\n"},
    ),
    "a total that is divided": (
        ["total"],
        "start afresh, detach, one backward",
        RUNNING_TOTAL.replace("    opt.zero", "    total = total / 2\n    opt.zero"),
        {"start afresh": RUNNING_TOTAL.replace("+=", "= 0.5 *")},
    ),
    "a penalty that is computed once": (
        ["penalty"],
        "forward again, detach",
        ONCE,
        {"forward again": ONCE.replace("* penalty", "* net[0].weight.square().sum()")},
    ),
    "a weight that is derived once, with gradient accumulation": (
        ["unit"],
        "forward again, retain graph, detach",
        DERIVED,
        {"forward again": DERIVED.replace("@ unit.T", "@ net.weight.tanh().T")},
    ),
    "fakes that are logged too": (
        ["fake"],
        "detach earlier, forward again, detach, retain graph",
        UNDETACHED_FAKE.replace("generator(x)\n", "generator(x)\nprint(fake.std())\n"),
        {"detach earlier": GAN_TWINS["forward again"]},
    ),
    "a bank that is written after backward": (
        ["z"],
        "detach, one backward",
        BANK,
        {"detach": BANK.replace("= z\n", "= z.data\n")},
    ),
    "a running centre": (
        ["centre"],
        "detach, one backward",
        CENTRE,
        {"detach": CENTRE.replace("z.mean(0)", "z.data.mean(0)")},
    ),
    "a PDE's points, scaled once": (
        ["points"],
        "forward again, detach, retain graph",
        POINTS,
        dict.fromkeys(
            ["detach", "forward again"],
            POINTS.replace("x.requires_grad_() * 2", "(x * 2).requires_grad_()"),
        ),
    ),
    "the actor's backward first": (
        ["critic_loss"],
        "detach earlier, forward again, retain graph",
        A2C.format("actor", "critic"),
        {"detach earlier": A2C_TWIN},
    ),
    "the critic's backward first": (
        ["actor_loss"],
        "detach, forward again, retain graph",
        A2C.format("critic", "actor"),
        {"detach": A2C_TWIN},
    ),
    "the critic's step between the backwards": (
        ["actor_loss"],
        "detach, forward again, step last",
        A2C.format("critic", "actor")
        .replace("opt_c.step()\n", "")
        .replace("critic_loss.backward()", "critic_loss.backward(retain_graph=True)\nopt_c.step()"),
        {"detach": A2C_TWIN},
    ),
    "two losses, one optimizer": (
        ["critic_loss"],
        "retain graph, forward again, detach earlier",
        A2C.format("actor", "critic").replace(
            "sgd(actor), sgd(critic)", "[sgd(actor, critic)] * 2"
        ),
        {},
    ),
    "rollout in a list": (
        ["taken"],
        "detach, forward again",
        ROLLOUT,
        {"detach": ROLLOUT.replace("(0)[0]", "(0)[0].detach()")},
    ),
    "teacher": (
        ["batch['target']"],
        "detach, forward again, retain graph",
        TEACHER,
        dict.fromkeys(
            ["detach", "forward again", "retain graph"],
            TEACHER.replace("teacher(x)", "teacher(x).detach()"),
        ),
    ),
    "two heads": (
        ["features"],
        "retain graph, forward again, detach",
        TWO_HEADS,
        {
            "retain graph": SUMMED,
            "forward again": SUMMED,
            "detach": SUMMED.replace("right(features)", "right(features.detach())"),
        },
    ),
    "two losses, two steps": (
        ["second"],
        "forward again, one backward",
        TWO_STEPS,
        {"forward again": TWO_STEPS.replace("second.backward", "net(x).square().mean().backward")},
    ),
    "step before backward": (
        ["loss"],
        "forward again, step last",
        EARLY_STEP,
        {"step last": EARLY_STEP.replace("    opt.step()\n", "") + "    opt.step()\n"},
    ),
    "PPO": (["old_logp"], "detach, forward again", *case("ppo_old_log_probs", "detach")),
    "freed PPO": (["old_logp"], "detach, forward again", *case("ppo_second_backward", "detach")),
    "SAC": (
        ["policy_loss"],
        "forward again, step last",
        *case("sac_twin_critics", "forward again"),
    ),
    "KV cache": (
        ["net[1].keys", "net[1].values"],
        "detach",
        *case("kv_cache_finetune", "detach"),
    ),
}


def follow(advice, source):
    """A reader who does what the words say, and has no idea of their own."""
    lines = dict(enumerate(source.splitlines(), 1))
    added = {(side, number): [] for number in lines for side in ("before", "after")}
    at = None
    for edit in re.split(r"; (?=[a-z]+ [`l])", advice[0].lower() + advice[1:-1]):
        code = re.findall("`(.*?)`", edit)
        numbers = [int(each) for each in re.findall(r"\d+", re.sub("`.*?`", "", edit))]
        verb, at = edit.split()[0], numbers[-1] if numbers else at  # "that backward"
        beside = added["after" if "just after" in edit else "before", at]
        if verb == "write":
            lines[at] = lines[at].replace('"', "'").replace(code[1], code[0])
        elif verb == "drop":
            lines[at] = lines[at].replace(code[0], "")
        elif verb == "pass":
            lines[at] = re.sub(r"(backward|grad)\(", rf"\1({code[0]}, ", lines[at])
        elif verb == "put":
            beside.append(code[0])
        else:
            assert verb in ("run", "move")
            beside += [lines[number].strip() for number in numbers[:-1]]
            lines |= {number: "" for number in numbers[:-1] if verb == "move"}
    result = []
    for number, line in lines.items():
        indent = line[: len(line) - len(line.lstrip())]
        before, after = (
            [indent + each for each in added[side, number]] for side in ("before", "after")
        )
        result += [*before, line, *after]
    return "\n".join(result)


def add_up(source):
    """As the words say: add up the losses, and run one backward and one step after the last."""
    lines = [re.sub(r"(\S.*)\.backward\(.*", r"losses.append(\1)", x) for x in source.splitlines()]
    step = next(line.strip() for line in lines if line.endswith(".step()"))
    last = max(at for at, line in enumerate(lines) if line.endswith(step))
    indent = "    " * ("def train" in source)
    lines.insert(last + 1, f"{indent}sum(losses).backward(); {step}")
    return "\n".join(["losses = []", *(line for line in lines if line.strip() != step)])


def run(source, path):
    path.write_text(source)
    weights = []

    def program():
        nets = [
            each
            for each in runpy.run_path(str(path)).items()
            if isinstance(each[1], torch.nn.Module)
        ]
        weights.extend(weight for _, net in sorted(nets) for weight in net.parameters())

    return fusedlab.explain(program), weights


@pytest.mark.parametrize("name", STORIES)
def test_each_choice_trains_what_it_says(name, tmp_path):
    carriers, order, source, twins = STORIES[name]
    finding = run(START + source, tmp_path / "script.py")[0].findings[0]
    assert [carrier.name for carrier in finding.carriers] == carriers
    assert ", ".join(choice.action for choice in finding.choices) == order
    for carrier in finding.carriers:
        assert any(word in carrier.made_at.source for word in re.findall("[a-z_]+", carrier.name))
    for at, choice in enumerate(finding.choices):
        assert choice.do in finding.fix
        reader = add_up if choice.action == "one backward" else partial(follow, choice.do)
        report, weights = run(reader(START + source), tmp_path / f"mended_{at}.py")
        assert (report.error, report.findings, report.blind_spots) == (None, [], []), choice
        if choice.action in twins:
            twin = run(START + twins[choice.action], tmp_path / f"twin_{at}.py")[1]
            assert twin
            torch.testing.assert_close(weights, twin, msg=choice.do)


def test_a_choice_says_who_gets_no_gradient(tmp_path):
    report, _ = run(START + TEACHER, tmp_path / "script.py")
    trains = "This loss then gives `student` a gradient, and `teacher` none."
    assert report.findings[0].choices[0].trains == trains
    assert "choice 3" in str(report)


@pytest.mark.parametrize(("source", "is_stale"), [(DERIVED, True), (TWO_HEADS, False)])
def test_retaining_a_graph_past_a_step_says_that_it_goes_stale(tmp_path, source, is_stale):
    choices = run(START + source, tmp_path / "script.py")[0].findings[0].choices
    (retain,) = [choice for choice in choices if choice.action == "retain graph"]
    assert ("stale" in retain.trains) == is_stale


def test_features_are_detached_before_a_dataset_holds_them(tmp_path):
    report, _ = run(START + IN_A_DATASET, tmp_path / "script.py")
    mended = follow(report.findings[0].choices[0].do, START + IN_A_DATASET)
    twin = START + IN_A_DATASET.replace("trunk(x)", "trunk(x).data")
    weights, expected = run(mended, tmp_path / "mended.py")[1], run(twin, tmp_path / "twin.py")[1]
    assert expected
    torch.testing.assert_close(weights, expected)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (DECODER, "Later losses then give `encoder` no gradient."),
        (
            RUNNING_TOTAL.replace("total.backward()", "loss = total / 3; loss.backward()"),
            "If `total` should hold one iteration only, start it afresh",
        ),
    ],
    ids=["decoder", "total"],
)
def test_detaching_a_state_says_what_it_does_not_mend(tmp_path, source, words):
    assert words in run(START + source, tmp_path / "script.py")[0].findings[0].fix


def test_a_second_backward_names_the_old_forward_and_the_backward_that_freed_it(tmp_path):
    finding = run(START + TWO_HEADS, tmp_path / "script.py")[0].findings[0]
    lines = [place.source for place in (finding.saved_at, finding.written_at, finding.noticed_at)]
    assert (finding.kind, lines) == ("freed", TWO_HEADS.splitlines()[1:4])


@pytest.mark.parametrize(
    "source",
    [
        POINTS.replace(
            "points = x.requires_grad_() * 2", "points = x.requires_grad_()\npoints = points * 2"
        ),
        ROLLOUT.replace(
            "taken = [actor(row).log_softmax(0)[0] for row in x]",
            "taken = []\nfor row in x:\n    taken.append(actor(row).log_softmax(0)[0])",
        ),
    ],
    ids=["overwrites its input", "in a loop"],
)
def test_no_line_is_to_be_run_again_that_would_compute_something_else(tmp_path, source):
    first, again, *_ = run(START + source, tmp_path / "script.py")[0].findings[0].choices
    assert first.action == "detach"
    assert again.do.startswith("Run the old forward pass again")
