"""Loops whose memory grows, each with its holder and kind, and loops that only seem to."""

PRELUDE = """\
import collections, copy, functools, queue, random, threading
import numpy as np, torch, torch.nn.functional as F
from torch import nn
random.seed(0)
net = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))
opt = torch.optim.Adam(net.parameters())
def batch(n=64): return torch.randn(n, 64)
def fit(loss, opt): opt.zero_grad(); loss.backward(); opt.step()
"""

# fmt: off
LEAKING = {
    "running mean": ("model.running_mean", "graph", """
        class Norm(nn.Module):
            def __init__(s):
                super().__init__()
                s.l = nn.Linear(64, 64)
                s.register_buffer("running_mean", torch.zeros(64))
            def forward(s, x):
                h = s.l(x)
                s.running_mean = 0.9 * s.running_mean + 0.1 * h.square().mean(0)
                return h
        model = Norm()
        opt = torch.optim.SGD(model.parameters(), 0.1)
        for i in range(20):
            fit(model(batch()).sum(), opt)
        """),
    "cache on a method": ("Enc.encode", "tensors", """
        class Enc:
            @functools.lru_cache(maxsize=None)
            def encode(self, x):
                return net(x).detach()
        e = Enc()
        for i in range(20):
            y = e.encode(batch())
        """),
    "hidden state with retain_graph": ("h", "graph", """
        def main():
            rnn = nn.GRU(64, 64)
            h = None
            for i in range(20):
                out, h = rnn(batch().view(4, 16, 64), h)
                loss = out.sum()
                loss.backward(retain_graph=True)
        main()
        """),
    "detached mse_loss": ("losses", "view", """
        losses = []
        for i in range(20):
            x = batch(256)
            loss = F.mse_loss(net(x), x)
            fit(loss, opt)
            losses.append(loss.detach())
        """),
    "total after backward": ("total", "graph", """
        total = 0
        for i in range(20):
            loss = net(batch()).square().mean()
            fit(loss, opt)
            total += loss
        """),
    "grad hook": ("grads", "tensors", """
        grads = []
        for i in range(20):
            h = net(batch())
            h.register_hook(grads.append)
            fit(h.square().sum(), opt)
        """),
    "activations": ("trainer.probe.acts", "tensors", """
        class Probe:
            def __init__(self, m):
                self.acts = []
                m.register_forward_hook(self.hook)
            def hook(self, m, i, o):
                self.acts.append(o.detach())
        class Trainer:
            def __init__(self):
                self.probe = Probe(net[1])
            def run(self):
                for i in range(20):
                    fit(net(batch()).sum(), opt)
        def main():
            trainer = Trainer()
            trainer.run()
        main()
        """),
    "numpy view": ("rows", "view", """
        rows = []
        with torch.no_grad():
            for i in range(20):
                rows.append(net(batch(512)).numpy()[0])
        print(np.stack(rows).shape)
        """),
    "growing cat": ("bank", "tensors", """
        bank = torch.empty(0, 64)
        for i in range(20):
            y = net(batch())
            fit(y.sum(), opt)
            bank = torch.cat([bank, y.detach()])
        """),
    "validation in each epoch": ("outs", "graph", """
        def evaluate():
            outs = []
            for b in range(10):
                outs.append(net(batch()))
            return torch.cat(outs).mean().item()
        for e in range(3):
            for i in range(5):
                fit(net(batch()).sum(), opt)
            evaluate()
        """),
    "once an epoch": ("log", "graph", """
        log = {}
        for e in range(6):
            for i in range(6):
                fit(net(batch()).sum(), opt)
            log[f"epoch{e}"] = {"val": net(batch(256)).abs().mean()}
        """),
    "hook cycle": (None, "cycle", """
        def step():
            h = net(batch())
            h.register_hook(lambda g: g * (h > 0))
            fit(h.sum(), opt)
        for i in range(20):
            step()
        """),
    "identity pack hook": (None, "cycle", """
        for i in range(20):
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
                y = net(batch()).tanh()
            print(y.sum().item())
        """),
    "exceptions": ("errors", "graph", """
        errors = []
        def step():
            y = net(batch()).exp()
            raise ValueError("bad batch")
        for i in range(20):
            try:
                step()
            except ValueError as e:
                errors.append(e)
        """),
    "functional": ("seen", "tensors", """
        w = torch.randn(64, 64)
        seen = {}
        for i in range(20):
            seen[i] = batch() @ w
        """),
    "manual sgd": ("w", "graph", """
        w = torch.randn(64, 64, requires_grad=True)
        for i in range(20):
            loss = (batch() @ w).tanh().sum()
            (g,) = torch.autograd.grad(loss, w, create_graph=True)
            w = w - 0.01 * g
        """),
    "queue": ("q.queue", "tensors", """
        q = queue.Queue()
        for i in range(20):
            with torch.inference_mode():
                q.put(net(batch()))
        """),
    "replay": ("replay", "tensors", """
        T = collections.namedtuple("T", "s a")
        replay = []
        for i in range(30):
            s = batch(256)
            replay.append(T(s, s + 1))
            fit(net(random.choice(replay).s[:32]).sum(), opt)
        """),
    "average of the weights": ("ema", "graph", """
        ema = {k: p.detach().clone() for k, p in net.named_parameters()}
        for i in range(20):
            fit(net(batch()).sum(), opt)
            for k, p in net.named_parameters():
                ema[k] = 0.99 * ema[k] + 0.01 * p
        """),
    "beside an unrolled loop": ("states", "graph", """
        cell = nn.GRUCell(64, 64)
        opt = torch.optim.SGD(cell.parameters(), 0.1)
        states = []
        for i in range(12):
            h = torch.zeros(64, 64)
            for t in range(10):
                h = cell(batch(), h)
            fit(h.sum(), opt)
            states.append(cell(batch(), h))
        """),
    "param hook": ("net[0].weight._backward_hooks", "hook", """
        for i in range(20):
            m = torch.rand(256, 64)
            net[0].weight.register_hook(lambda g, m=m: g * m)
            fit(net(batch()).sum(), opt)
        """),
    "rows written with grad": ("buf", "graph", """
        buf = torch.zeros(20, 64)
        for i in range(20):
            buf[i] = net(batch()).tanh().mean(0)
        """),
    "thread": ("kept", "graph", """
        kept = []
        def work():
            for i in range(20):
                kept.append(net(batch()))
        t = threading.Thread(target=work)
        t.start()
        t.join()
        """),
    "graphs in a replay buffer": ("replay", "graph", """
        replay = collections.deque(maxlen=100_000)
        for i in range(12):
            replay.append(net(batch()).max(1).values)
        """),
    "an LSTM's state": ("state", "graph", """
        cell, state = nn.LSTMCell(64, 64), None
        for i in range(12):
            state = cell(batch(), state)
        """),
    "a hook with its own list": ("net[1]._forward_hooks", "hook", """
        def features(x):
            found = []
            net[1].register_forward_hook(lambda m, i, o: found.append(o.detach()))
            net(x)
            return found[0]
        for i in range(12):
            features(batch())
        """),
    "in-place write": (None, "cycle", """
        for i in range(12):
            y = net(batch())
            y /= y.norm()
        """),
    "gradient of an input": ("x.grad", "cycle", """
        for i in range(12):
            x = batch().requires_grad_()
            net(x).square().sum().backward(create_graph=True)
            fit(x.grad.norm(), opt)
        """),
}

HEALTHY = {
    "losses summed for one backward": """
        loss = 0
        for i in range(46):
            loss = loss + net(batch()).sum()
            if i % 10 == 9:
                fit(loss, opt)
                loss = 0
        """,
    "reinforce": """
        for ep in range(12):
            logps, extra = [], []
            for t in range(5 + 3 * ep):
                d = torch.distributions.Categorical(logits=net(batch(8)))
                a = d.sample()
                logps.append(d.log_prob(a))
                extra.append(d.entropy())
            fit(-torch.stack(logps).sum(), opt)
        """,
    "dataset": """
        data = []
        for i in range(40):
            data.append((batch(), batch()))
        more = [torch.from_numpy(np.ones((64, 64), "f")) for _ in range(40)]
        for (x, y), z in zip(data, more):
            fit(F.l1_loss(net(x + z), y), opt)
        """,
    "features": """
        feats = []
        with torch.no_grad():
            for i in range(20):
                feats.append(net(batch()))
        head = nn.Linear(64, 2)
        opt = torch.optim.Adam(head.parameters())
        for f in feats:
            fit(head(f).sum(), opt)
        """,
    "predictions": """
        m = nn.Sequential(net, nn.Linear(64, 10))
        preds, labels = [], []
        with torch.no_grad():
            for i in range(20):
                preds.append(m(batch()).softmax(1))
                labels.append(torch.randint(10, (64,)))
        print((torch.cat(preds).argmax(1) == torch.cat(labels)).sum())
        """,
    "predictions in NumPy": """
        m, whole, rows = nn.Sequential(net, nn.Linear(64, 10)), [], []
        with torch.no_grad():
            for i in range(12):
                whole.append(m(batch()).numpy())
                rows.extend(np.asarray(m(batch()).numpy()))
        print(np.concatenate(whole).mean(), np.mean(rows))
        """,
    "every row of the predictions": """
        m, rows = nn.Sequential(net, nn.Linear(64, 10)), []
        with torch.no_grad():
            for i in range(12):
                rows.extend(m(batch()))
        print(torch.stack(rows).mean())
        """,
    "the latest losses": """
        latest = collections.deque(maxlen=100)
        for i in range(12):
            latest.append(net(batch()).sum())
            fit(latest[-1], opt)
        """,
    "key cache": """
        k = torch.empty(8, 0, 64)
        x = batch(8)
        with torch.no_grad():
            for i in range(30):
                q = net(x)[:, None]
                k = torch.cat([k, q], 1)
                x = F.scaled_dot_product_attention(q, k, k)[:, 0]
        """,
    "best weights": """
        best = None
        for i in range(20):
            fit(net(batch()).sum(), opt)
            best = copy.deepcopy(net.state_dict())
        final = {}
        for k, v in net.state_dict().items():
            final[k] = v.clone()
        """,
    "curriculum": """
        for i in range(20):
            x = batch(16 * (i + 1))
            y = net(x)
            fit(y.sum(), opt)
        """,
    "gradual unfreezing": """
        m = nn.Sequential(*[nn.Linear(64, 64) for _ in range(12)]).requires_grad_(False)
        opt = torch.optim.Adam(m.parameters())
        for i in range(24):
            m[11 - i // 2].requires_grad_(True)
            fit(m(batch()).sum(), opt)
        """,
    "trimmed list": """
        ring = []
        for i in range(30):
            ring.append(batch(256))
            ring = ring[-20:]
            fit(net(ring[-1]).sum(), opt)
        """,
    "deque unfilled": """
        d = collections.deque(maxlen=1000)
        for i in range(20):
            d.append(batch(256))
            fit(net(d[0]).sum(), opt)
        """,
    "window": """
        w = []
        for i in range(40):
            y = net(batch())
            fit(y.sum(), opt)
            w.append(y.detach())
            if len(w) == 10:
                print(torch.stack(w).mean())
                w.clear()
        """,
    "gan": """
        D = nn.Linear(64, 1)
        od = torch.optim.Adam(D.parameters())
        for i in range(20):
            fake = net(batch())
            x = batch().requires_grad_()
            (g,) = torch.autograd.grad(D(x).tanh().sum(), x, create_graph=True)
            fit(D(fake.detach()).mean() + g.norm(), od)
            fit(-D(fake).mean(), opt)
        """,
    "truncated backward": """
        cell = nn.LSTMCell(64, 64)
        opt = torch.optim.SGD(cell.parameters(), 0.1)
        s = None
        for i in range(10):
            outs = []
            for t in range(12):
                s = cell(batch(), s)
                outs.append(s[0])
            fit(torch.stack(outs).sum(), opt)
            s = tuple(v.detach() for v in s)
        """,
    "bucket cache": """
        cache = {}
        for i in range(30):
            n = random.choice([64, 80, 96, 112, 128, 144])
            if n not in cache:
                cache[n] = torch.ones(n, n)
            fit((cache[n] @ net(batch(n))).sum(), opt)
        """,
    "own profiler": """
        from torch.utils.checkpoint import checkpoint
        with torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=1, warmup=1, active=1, repeat=1)
        ) as p:
            for i in range(10):
                with torch.autocast("cpu"):
                    y = checkpoint(net, batch(), use_reentrant=False)
                fit(y.float().sum(), opt)
                p.step()
        assert p.key_averages()
        """,
    "layers loop": """
        layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(12))
        opt = torch.optim.SGD(layers.parameters(), 0.1)
        def fwd(x):
            for l in layers:
                x = l(x).relu()
            return x
        for i in range(8):
            fit(fwd(batch()).sum(), opt)
        print(fwd(batch()).sum())
        """,
    "lean and vmap": """
        import fusedlab
        for i in range(10):
            with fusedlab.lean():
                y = F.dropout(net(batch()))
            fit(y.sum(), opt)
            g = torch.func.vmap(torch.func.grad(lambda v: net(v).sum()))(batch(4)).detach()
        """,
    "folds": """
        scores = []
        for fold in range(5):
            m = nn.Linear(64, 64)
            opt = torch.optim.Adam(m.parameters())
            for i in range(6):
                fit(m(batch()).sum(), opt)
            scores.append(m(batch()).sum().item())
        """,
}
