"""Scripts with a mechanical fault. Each row: the script, and what to replace to make its twin.

The twins are model-written, and on purpose seldom the edit that `--fix` would make.
"""

SCRIPTS = {
    "a helper's write that no value shows": (
        """
def limit(t):
    t.clamp_(-50, 50)
w = torch.randn(5, requires_grad=True)
y = w.exp()
limit(y)
y.sum().backward()
print(w.grad)
""",
        {"limit(y)\n": "y = y.clamp(-50, 50)\n"},
    ),
    "a second name that sees the write": (
        """
w = torch.randn(5, requires_grad=True)
y = w.tanh()
skip = y
y += 2
(y * skip).sum().backward()
print(w.grad)
""",
        {"skip = y\ny += 2": "skip = y = y + 2"},
    ),
    "the type of the target": (
        """
w = torch.randn(5, requires_grad=True)
y = w.sigmoid()
y += torch.rand(5, dtype=torch.float64)
y.square().sum().backward()
print(w.grad, y.dtype)
""",
        {
            "y += torch.rand(5, dtype=torch.float64)": "y = (y + torch.rand(5, dtype=torch.float64)).float()"
        },
    ),
    "one of several in-place layers": (
        """
net = nn.Sequential(
    nn.Linear(3, 4), nn.ReLU(True), nn.Linear(4, 4), nn.Sigmoid(), nn.LeakyReLU(0.1, True),
    nn.Linear(4, 4), nn.ReLU(True), nn.Dropout(0.3, inplace=True), nn.Linear(4, 1),
)
opt = torch.optim.Adam(net.parameters())
for _ in range(3):
    opt.zero_grad()
    net(torch.randn(6, 3)).square().mean().backward()
    opt.step()
print(net[0].weight)
""",
        {"0.1, True": "0.1", ", inplace=True": ""},
    ),
    "copies of one layer": (
        """
import copy
block = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.ELU(inplace=True))
net = nn.Sequential(*(copy.deepcopy(block) for _ in range(3)))
net(torch.randn(2, 3)).sum().backward()
print(net[0][0].weight.grad)
""",
        {"inplace=True": ""},
    ),
    "a functional call made for its effect": (
        """
w = torch.randn(6, requires_grad=True)
y = w.tanh()
F.relu(y, inplace=True)
z = y.exp()
torch.relu_(z)
z.sum().backward()
print(w.grad)
""",
        {"F.relu(y, inplace=True)": "y = y.relu()", "torch.relu_(z)": "z = z.relu()"},
    ),
    "a chain of in-place methods": (
        """
w = torch.randn(6, requires_grad=True)
y = w.softmax(0)
y.sub_(0.5).div_(0.2).clamp_(-2, 2)
y.pow(2).sum().backward()
print(w.grad)
""",
        {"y.sub_(0.5).div_(0.2).clamp_(-2, 2)": "y = ((y - 0.5) / 0.2).clamp(-2, 2)"},
    ),
    "a masked attention map": (
        """
q, k = torch.randn(2, 4, 3, requires_grad=True)
weights = (q @ k.T).softmax(-1)
weights[torch.eye(4, dtype=torch.bool)] = 0
print(torch.autograd.grad((weights @ k).sum(), q))
""",
        {"weights[torch.eye(4, dtype=torch.bool)] = 0": "weights = weights * (1 - torch.eye(4))"},
    ),
    "a box decoder that writes slices": (
        """
head = nn.Linear(3, 4)
def decode(p):
    p[..., :2] = p[..., :2] * p[..., 2:]
    p[..., 2:] = p[..., 2:] ** 2
    return p
decode(head(torch.randn(2, 5, 3))).sum().backward()
print(head.weight.grad)
""",
        {
            "    p[..., :2] = p": "    return torch.cat([p[..., :2] * p[..., 2:], p[..., 2:] ** 2], -1)\n    p"
        },
    ),
    "a recurrence kept in one tensor": (
        """
cell = nn.GRUCell(2, 3)
opt = torch.optim.SGD(cell.parameters(), 0.1)
for xs in torch.randn(4, 5, 6, 2):
    h = torch.zeros(5, 7, 3)
    for t in range(6):
        h[:, t + 1] = cell(xs[:, t], h[:, t])
    opt.zero_grad()
    h.square().mean().backward()
    opt.step()
print(cell.weight_hh)
""",
        {"h[:, t])": "h[:, t] + 0)"},
    ),
    "a memory that a module keeps": (
        """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)
        self.register_buffer("scale", torch.ones(3))
    def forward(self, x):
        y = self.fc(x) / self.scale
        self.scale.mul_(0.9).add_(y.detach().abs().mean(0), alpha=0.1)
        return y
def main():
    net = Net()
    for _ in range(3):
        net(torch.randn(4, 3)).sum().backward()
    print(net.fc.weight.grad, net.scale)
if __name__ == "__main__":
    main()
""",
        {"/ self.scale": "/ (self.scale + 0)"},
    ),
    "labels shifted after the loss": (
        """
fc, labels = nn.Linear(3, 4), torch.tensor([0, 2, 1])
logits = fc(torch.randn(3, 3))
loss = F.cross_entropy(logits, labels)
labels += 1
loss = loss + 0.5 * F.cross_entropy(logits, labels)
loss.backward()
print(fc.bias.grad, labels)
""",
        {"labels += 1": "labels = 1 + labels"},
    ),
    "a position that is counted up": (
        """
table, position, total = nn.Embedding(5, 2), torch.zeros(1, dtype=torch.long), 0
for _ in range(4):
    total += table(position).square().sum()
    position.add_(1)
total.backward()
print(table.weight.grad)
""",
        {"position.add_(1)": "position = position + 1"},
    ),
    "a fault in a later phase": (
        """
fc = nn.Linear(3, 3)
opt = torch.optim.SGD(fc.parameters(), 0.1)
for step in range(6):
    y = fc(torch.randn(2, 3)).relu()
    y -= 1 - 0.1 * step
    if step > 3:
        y = y.exp()
        y **= -(2 if step % 2 else 1)
    opt.zero_grad()
    y.mean().backward()
    opt.step()
print(fc.weight)
""",
        {"y -= 1 - 0.1 * step": "y = y - (1 - 0.1 * step)", "y **= ": "y = y ** "},
    ),
    "a gradient penalty": (
        """
critic = nn.Sequential(nn.Linear(3, 4), nn.Softplus(), nn.Linear(4, 1))
x = torch.randn(5, 3, requires_grad=True)
(slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
length = slope.norm(dim=1)
length -= 1
length.square().mean().backward()
print(critic[0].weight.grad)
""",
        {"length -= 1": "length = length.sub(1)"},
    ),
    "a checkpoint with running statistics": (
        """
from torch.utils.checkpoint import checkpoint
fc, norm = nn.Linear(3, 3), nn.BatchNorm1d(3)
def block(x):
    y = norm(fc(x)).tanh()
    y *= 3
    return y.sin()
checkpoint(block, torch.randn(4, 3), use_reentrant=False).sum().backward()
print(fc.weight.grad, norm.running_mean)
""",
        {"y *= 3": "y = 3 * y"},
    ),
    "a batch that NumPy refills": (
        """
import numpy as np
rng, batch, fc, loss = np.random.default_rng(0), np.zeros((2, 3), "float32"), nn.Linear(3, 1), 0
for _ in range(3):
    batch[:] = rng.normal(size=(2, 3))
    loss = loss + fc(torch.from_numpy(batch)).square().sum()
loss.backward()
print(fc.weight.grad)
""",
        {"from_numpy(": "tensor("},
    ),
    "a running product": (
        """
alpha = torch.rand(4, 3, requires_grad=True)
light, colour = torch.ones(3), torch.zeros(3)
for a in alpha:
    colour += light * a
    light *= 1 - a
colour.sum().backward()
print(alpha.grad)
""",
        {"light *= 1 - a": "light = light - light * a"},
    ),
    "a value over several lines": (
        """
w = torch.randn(3, requires_grad=True)
größe = w.exp(); größe *= (  # größer
    w
    + 1
)
if True: größe = größe.sqrt().nan_to_num().exp(); größe/=w[0]-2
größe.sum().backward()
print(w.grad)
""",
        {"größe *= ": "größe = größe * ", "größe/=w[0]-2": "größe = größe / (w[0] - 2)"},
    ),
    "a graph's messages": (
        """
fc, edges = nn.Linear(3, 3), torch.tensor([[0, 1, 2, 2], [1, 2, 0, 1]])
h = torch.randn(3, 3)
for _ in range(2):
    h = fc(h).relu()
    h.index_add_(0, edges[1], h[edges[0]])
h.sum().backward()
print(fc.weight.grad)
""",
        {"h.index_add_(": "h = torch.index_add(h, "},
    ),
    "a diagonal that has no out-of-place call": (
        """
z = torch.randn(4, 2, requires_grad=True)
similarity = (z @ z.T).exp()
similarity.fill_diagonal_(0)
similarity.sum(1).log().sum().backward()
print(z.grad)
""",
        {"similarity.fill_diagonal_(0)": "similarity = similarity * (1 - torch.eye(4))"},
    ),
    "mixed precision and a loader's workers": (
        """
from torch.utils.data import DataLoader
fc = nn.Linear(3, 3)
opt = torch.optim.AdamW(fc.parameters())
for x in DataLoader(torch.randn(6, 3), 2, shuffle=True, num_workers=1, multiprocessing_context="fork"):
    with torch.autocast("cpu"):
        y = fc(x).sigmoid()
        y += x
    y.float().square().mean().backward()
    nn.utils.clip_grad_norm_(fc.parameters(), 1.0)
    opt.step()
print(fc.weight)
""",
        {"y += x": "y = (y + x).bfloat16()"},
    ),
    "a sparse gradient": (
        """
table = nn.Embedding(6, 2, sparse=True)
rows = table(torch.tensor([1, 4]))
rows /= rows.norm(dim=1, keepdim=True)
rows[:, 0].sum().backward()
print(table.weight.grad.to_dense())
""",
        {"rows /= rows.norm(dim=1, keepdim=True)": "rows = F.normalize(rows)"},
    ),
    "a write inside another call": (
        """
w, outputs = torch.randn(3, requires_grad=True), []
y = w.sigmoid()
outputs.append(y.mul_(2))
torch.stack(outputs).sum().backward()
print(w.grad, y.shape)
""",
        {"y.mul_(2)": "y + y"},
    ),
    "slices that are activated in place": (
        """
w = torch.randn(2, 4, requires_grad=True)
def decode(p):
    p[:, :2].sigmoid_()
    p[:, 2:].exp_()
    return p
decode(w * 2).sum().backward()
print(w.grad)
""",
        {
            "    p[:, :2].sigmoid_()": "    return torch.cat([p[:, :2].sigmoid(), p[:, 2:].exp()], 1)"
        },
    ),
    "an embedding that renormalises itself": (
        """
table = nn.Embedding(4, 3, max_norm=1.0)
scores = table.weight @ torch.randn(3, requires_grad=True)
(scores.sum() * table(torch.tensor([1, 2])).sum()).backward()
print(table.weight.grad)
""",
        {"table.weight @": "(table.weight + 0) @"},
    ),
    "two slices of one state in one call": (
        """
cells, h = [nn.GRUCell(3, 3), nn.GRUCell(3, 3)], torch.zeros(2, 4, 3)
for x in torch.randn(2, 4, 3):
    for at, cell in enumerate(cells):
        h[at] = cell(x, h[at])
        x = h[at]
x.sum().backward()
print(cells[0].bias_hh.grad)
""",
        {"torch.zeros(2, 4, 3)": "list(torch.zeros(2, 4, 3))"},
    ),
    "a flag that is passed on": (
        """
def block(inplace=True):
    return nn.Sequential(nn.Linear(3, 3), nn.ReLU(inplace), nn.Dropout(0.2, inplace=inplace))
net = block()
net(torch.randn(4, 3)).sum().backward()
print(net[0].weight.grad)
""",
        {"block()": "block(False)"},
    ),
    "an item of a list": (
        """
w = torch.randn(3, requires_grad=True)
levels = list(map(torch.sigmoid, [w, 2 * w]))
levels[0] += levels[1]
levels[0].sum().backward()
print(w.grad)
""",
        {"levels[0] += levels[1]": "levels[0] = sum(levels)"},
    ),
    "a closure that the optimizer calls": (
        """
w = torch.randn(3, requires_grad=True)
opt = torch.optim.LBFGS([w], max_iter=3)
def closure():
    opt.zero_grad()
    y = w.tanh()
    y -= 0.5
    loss = y.square().sum()
    loss.backward()
    return loss
opt.step(closure)
print(w)
""",
        {"y -= 0.5": "y = y.sub(0.5)"},
    ),
    "a shape changed in place": (
        """
w = torch.randn(3, requires_grad=True)
y = w.sigmoid()
y.unsqueeze_(0)
(y.T @ y).sum().backward()
print(w.grad)
""",
        {"y.unsqueeze_(0)": "y = y[None]"},
    ),
}
