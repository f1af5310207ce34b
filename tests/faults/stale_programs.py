"""Programs with a stale graph, each with the variables that carry it and some of its fixes."""

from pathlib import Path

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
GAN_FIXED = """\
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
GAN_FIXES = {
    "forward again": GAN_FIXED.replace("THROUGH", "through_new"),
    "step last": GAN_FIXED.replace("THROUGH", "through_old"),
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
RNN_FIXES = {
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
TRUNK_STEPS_ALONE = SHARED_TRUNK.replace("sgd(trunk, right)", "sgd(trunk)")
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
A2C_FIXED = A2C.format("actor", "critic").replace("* advantage", "* advantage.data")


def case(name, *actions):
    source, fixed = (
        (Path(__file__).parent / "fix_cases" / f"{name}{end}.py").read_text()
        for end in ("", ".fixed")
    )
    return source, dict.fromkeys(actions, fixed)


# Each has the carriers, the script, and the fixes of some choices.
STORIES = {
    "GAN": (["score"], GAN.replace("FUSED", "False"), GAN_FIXES),
    "fused GAN": (["score"], GAN.replace("FUSED", "True"), GAN_FIXES),
    "undetached fake": (
        ["fake"],
        UNDETACHED_FAKE,
        dict.fromkeys(
            ["detach earlier", "forward again", "retain graph"], GAN_FIXES["forward again"]
        ),
    ),
    "advantage": (
        ["advantage"],
        ADVANTAGE,
        dict.fromkeys(
            ["detach", "step last"], ADVANTAGE.replace("* advantage", "* advantage.data")
        ),
    ),
    "a trunk that both optimizers train": (
        ["features"],
        SHARED_TRUNK,
        {"forward again": SHARED_TRUNK.replace("right(features)", "right(trunk(x))")},
    ),
    "a second step for the trunk alone": (
        ["features"],
        TRUNK_STEPS_ALONE,
        {"forward again": TRUNK_STEPS_ALONE.replace("right(features)", "right(trunk(x))")},
    ),
    "a state in each layer": (
        ["net[0].level", "net[1].level"],
        IN_EACH_LAYER,
        {
            "detach": IN_EACH_LAYER
            + "    for layer in net: layer.level = layer.level.data\ndel layer"
        },
    ),
    "a list of LSTM states": (
        ["states"],
        STACKED,
        {"detach": STACKED + "    states = [(h.data, c.data) for h, c in states]\n"},
    ),
    "a dict of penalties": (
        ["worth"],
        PENALTY,
        {"detach": PENALTY.replace("worth[name]", "worth[name].data")},
    ),
    "made once, in __init__": (
        ["net.shares"],
        MADE_ONCE,
        {"forward again": MADE_ONCE.replace("@ self.shares", "@ self.logits.softmax(0)")},
    ),
    "a PDE's residual": (
        ["u"],
        RESIDUAL,
        {"retain graph": RESIDUAL.replace("inputs=x", "inputs=x, create_graph=True")},
    ),
    "a step for each token": (
        ["h", "context"],
        DECODER,
        {
            "one backward": DECODER.replace("    opt.zero_grad()\n", "").replace(
                "    opt.step", "opt.step"
            )
        },
    ),
    "SAM": (
        ["loss"],
        SAM,
        {
            "forward again": SAM.replace(
                "loss.backward()", "(net(x) - y).square().mean().backward()"
            )
        },
    ),
    "LSTM": (["memory"], RNN.replace("RETAIN", ""), RNN_FIXES),
    "retained LSTM": (
        ["memory"],
        RNN.replace("RETAIN", "retain_graph=True"),
        RNN_FIXES,
    ),
    "state through a module": (
        ["carry"],
        IN_A_MODULE,
        {"detach": IN_A_MODULE.replace("gru(x, h)", "gru(x, h.detach())")},
    ),
    "running total": (
        ["total"],
        RUNNING_TOTAL,
        dict.fromkeys(["start afresh", "detach"], RUNNING_TOTAL.replace("+=", "=")),
    ),
    "a list that is never cleared": (
        ["taken"],
        EPISODES,
        {"start afresh": EPISODES.replace("    for row", "    taken = []\n    for row")},
    ),
    **{
        f"a buffer that is filled {how}": (
            ["path"],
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
        UNPACKED,
        {"detach": UNPACKED.replace("= [h]", "= [h.data]")},
    ),
    "a state beside a list of losses": (
        ["h", "terms"],
        STATE_AND_LIST.replace("losses", "terms"),
        {"start afresh": STATE_AND_LIST + "    h, losses = h.data, []\n"},
    ),
    "a total that is divided": (
        ["total"],
        RUNNING_TOTAL.replace("    opt.zero", "    total = total / 2\n    opt.zero"),
        {"start afresh": RUNNING_TOTAL.replace("+=", "= 0.5 *")},
    ),
    "a penalty that is computed once": (
        ["penalty"],
        ONCE,
        {"forward again": ONCE.replace("* penalty", "* net[0].weight.square().sum()")},
    ),
    "a weight that is derived once, with gradient accumulation": (
        ["unit"],
        DERIVED,
        {"forward again": DERIVED.replace("@ unit.T", "@ net.weight.tanh().T")},
    ),
    "fakes that are logged too": (
        ["fake"],
        UNDETACHED_FAKE.replace("generator(x)\n", "generator(x)\nprint(fake.std())\n"),
        {"detach earlier": GAN_FIXES["forward again"]},
    ),
    "a bank that is written after backward": (
        ["z"],
        BANK,
        {"detach": BANK.replace("= z\n", "= z.data\n")},
    ),
    "a running centre": (
        ["centre"],
        CENTRE,
        {"detach": CENTRE.replace("z.mean(0)", "z.data.mean(0)")},
    ),
    "a PDE's points, scaled once": (
        ["points"],
        POINTS,
        dict.fromkeys(
            ["detach", "forward again"],
            POINTS.replace("x.requires_grad_() * 2", "(x * 2).requires_grad_()"),
        ),
    ),
    "the actor's backward first": (
        ["critic_loss"],
        A2C.format("actor", "critic"),
        {"detach earlier": A2C_FIXED},
    ),
    "the critic's backward first": (
        ["actor_loss"],
        A2C.format("critic", "actor"),
        {"detach": A2C_FIXED},
    ),
    "the critic's step between the backwards": (
        ["actor_loss"],
        A2C.format("critic", "actor")
        .replace("opt_c.step()\n", "")
        .replace("critic_loss.backward()", "critic_loss.backward(retain_graph=True)\nopt_c.step()"),
        {"detach": A2C_FIXED},
    ),
    "two losses, one optimizer": (
        ["critic_loss"],
        A2C.format("actor", "critic").replace(
            "sgd(actor), sgd(critic)", "[sgd(actor, critic)] * 2"
        ),
        {},
    ),
    "rollout in a list": (
        ["taken"],
        ROLLOUT,
        {"detach": ROLLOUT.replace("(0)[0]", "(0)[0].detach()")},
    ),
    "teacher": (
        ["batch['target']"],
        TEACHER,
        dict.fromkeys(
            ["detach", "forward again", "retain graph"],
            TEACHER.replace("teacher(x)", "teacher(x).detach()"),
        ),
    ),
    "two heads": (
        ["features"],
        TWO_HEADS,
        {
            "retain graph": SUMMED,
            "forward again": SUMMED,
            "detach": SUMMED.replace("right(features)", "right(features.detach())"),
        },
    ),
    "two losses, two steps": (
        ["second"],
        TWO_STEPS,
        {"forward again": TWO_STEPS.replace("second.backward", "net(x).square().mean().backward")},
    ),
    "step before backward": (
        ["loss"],
        EARLY_STEP,
        {"step last": EARLY_STEP.replace("    opt.step()\n", "") + "    opt.step()\n"},
    ),
    "PPO": (["old_logp"], *case("ppo_old_log_probs", "detach")),
    "freed PPO": (["old_logp"], *case("ppo_second_backward", "detach")),
    "SAC": (
        ["policy_loss"],
        *case("sac_twin_critics", "forward again"),
    ),
    "KV cache": (
        ["net[1].keys", "net[1].values"],
        *case("kv_cache_finetune", "detach"),
    ),
}
