"""The exercises of lessons 00 to 09 and 11: right answers pass, and wrong ones get their hint."""

import pytest

from fusedlab.lab.exercises.tasks import CHECKS
from tests.lab.answers import count_of, edited, graded, printed_exercises, with_prints

PRINTED = {name: pair for name, pair in printed_exercises() if name in CHECKS}


def test_every_check_is_in_a_lesson():
    assert PRINTED.keys() == CHECKS.keys()


@pytest.mark.parametrize("name", CHECKS)
def test_the_draft_fails_and_the_printed_answer_passes(name):
    draft, answer = (graded(source) for source in PRINTED[name])
    assert not draft.good
    assert ") raised" not in draft.text
    assert answer.good, answer.text


@pytest.mark.parametrize("name", CHECKS)
def test_a_print_costs_nothing(name):
    verdict = graded(with_prints(PRINTED[name][1]))
    assert verdict.good, verdict.text


FUSED = "relu_dropout(x, 0.25, inplace=True)"
WRITES = "y = y + 1\n    return y.log_()"
LOOP = "rows = [x[0]]\n    for row in x[1:]:\n        rows.append(rows[-1] * row)\n    return torch.stack(rows)"
SILU = "x[:, :n] = F.silu(x[:, :n].clone())"
CLIP = "return x.tanh().clamp(-0.5, 0.5)"
BYTES = "4 * n * itemsize + 2 * n / 8"
SAVE_Y, LOAD_Y, SLOPE = "ctx.save_for_backward(y)", "(y,) = ctx.saved_tensors", "-torch.expm1(-y)"
SAVE, LOAD = "ctx.save_for_backward(keep, positive)", "keep, positive = ctx.saved_tensors"
DRAW, BACK = "torch.rand(x.shape)", "grad * torch.where(positive, 1.0, 0.1) * keep / (1 - ctx.p)"
FROM_OUTPUT = "; keep, positive = y != 0, y > 0"

# The exercise, the hint, and parts of the printed answer, each with what takes its place.
EDITS = [
    ("skip connection", "Solved", "y = y + x", "y = y.clone(); y += x"),
    ("skip connection", "Solved", "y = y + x", "y = torch.where(x > 0, 2 * x, x)"),
    ("skip connection", "Solved", "y = y + x", "y = x.clone().add_(y)"),
    ("skip connection", "overwrites x", "y = y + x", "x += y; y = x"),
    ("skip connection", "Silently wrong", "y = y + x", "y.data += x"),
    ("skip connection", "the gradient is wrong", "y = y + x", "y = y + x.detach()"),
    ("skip connection", "cut off from the graph", "y = y + x", "y = y.detach()"),
    ("skip connection", "the values are wrong", "y = y + x", "pass"),
    ("skip connection", "the values are wrong", "torch.relu(x)", "x.relu_()"),
    ("skip connection", "has shape (), and should have shape (6,)", "return y", "return y.sum()"),
    ("skip connection", "returns nothing", "return y", "pass"),
    ("skip connection", ":4) raised NameError", "y + x", "y + z"),
    ("skip connection", "`y = y + z`", "y + x", "y + z"),
    ("transformer bytes", "Solved", "14 * unit", "14 * unit + 16 * batch * length"),
    ("transformer bytes", "weights are missing", " + weights", ""),
    ("transformer bytes", "one block", "blocks * (", "("),
    ("transformer bytes", "Each takes 4 bytes", " * 4", ""),
    ("transformer bytes", "20.1% too few", "14 * unit", "10 * unit"),
    ("transformer bytes", "no tensors", "    unit =", "    torch.ones(1) + 1; unit ="),
    ("lean block", "Solved", FUSED, "fusedlab.nn.ReLUDropout(0.25, inplace=True)(x)"),
    ("lean block", "Solved", FUSED, "fusedlab.functional.act_dropout(x, 'relu', 0.25, inplace=True)"),
    ("lean block", "Version error", FUSED, "F.dropout(x.relu_(), 0.25, inplace=True)"),
    ("lean block", "64 bits", FUSED, "F.dropout(x.relu(), 0.25)"),
    ("lean block", "32 bits", FUSED, "F.dropout(x, 0.25, True, True).relu_()"),
    ("lean block", "8 bits", FUSED, "x.masked_fill_((x < 0) | (torch.rand_like(x) < 0.25), 0).div_(0.75)"),
    ("lean block", "drops about 50%", "0.25, ", ""),
    ("lean block", "drops about 0%", "0.25, ", "0.25, training=False, "),
    ("lean block", "Ask for in place", ", inplace=True", ""),
    ("lean block", "Negative inputs", "relu_dropout", "F.dropout"),
    ("lean block", "a new mask", "return", "torch.manual_seed(1); return"),
    ("lean block", "Backward must apply", FUSED, "relu_dropout(x.data, 0.25, inplace=True); return x", "return relu", "relu"),
    ("softplus", "Solved", WRITES, "return y.log1p()"),
    ("softplus", "Solved", WRITES, "return torch.log_(torch.add(y, torch.tensor(1.0)))"),
    ("softplus", "Solved", "y = y + 1", "y = y.clone(); y += 1"),
    ("softplus", "makes 3 new tensors", "log_()", "log()"),
    ("softplus", "overwrites x", "x.exp()", "x.exp_()"),
    ("softplus", "from `exp` and `log`", WRITES, "return F.softplus(x)"),
    ("softplus", "from `exp` and `log`", WRITES, "return torch.logaddexp(x, torch.tensor(0.0))"),
    ("softplus", "from `exp` and `log`", WRITES, "return -F.logsigmoid(-x)"),
    ("softplus", "from `exp` and `log`", WRITES, "return F.softplus(y.log())"),
    ("softplus", "Version error", WRITES, "y += 1; return y.log()"),
    ("softplus", "Version error", "y = y + 1", "y.detach().add_(1)"),
    ("softplus", "Silently wrong", WRITES, "y.data += 1; return y.log()"),
    ("strides", "Solved", "x.as_strided(", "torch.as_strided(x, "),
    ("strides", "Solved", "(across, down)", "x.stride()[::-1]", "down + across", "sum(x.stride())"),
    ("strides", "For a plain matrix, the strides (8, 1)", "(across, down)", "(down, across)"),
    ("strides", "For a transposed x", "(across, down)", "(1, columns)"),
    ("strides", "For a plain matrix, the offset 8", "down + across", "down"),
    ("strides", "For a slice", "x.storage_offset() + ", ""),
    ("strides", "It is a copy", "offset)\n", "offset).clone()\n"),
    ("strides", "no other view", "return x.as", "return x[1:, 1:].t(); x.as"),
    ("running product", "Solved", LOOP, "for i in range(1, len(x)): x[i] = x[i - 1].clone() * x[i].clone()\n    return x"),
    ("running product", "Solved", LOOP, "return torch.stack(list(itertools.accumulate(x, torch.mul)))"),
    ("running product", "Solved", LOOP, "y = x[:1]\n    for row in x[1:]: y = torch.cat([y, y[-1:] * row])\n    return y"),
    ("running product", "Version error", LOOP, "for i in range(1, len(x)): x[i] = x[i - 1].clone() * x[i]\n    return x"),
    ("running product", "no `cumprod`", LOOP, "return x.cumprod(0)"),
    ("running product", "no `cumprod`", LOOP, "return torch.ops.aten.cumprod.default(x, 0)"),
    ("running product", "no `prod`", LOOP, "return torch.stack([x[: i + 1].prod(0) for i in range(len(x))])"),
    ("running product", "the values are wrong", LOOP, "return x.log().cumsum(0).exp()"),
    ("running product", "the gradient is wrong", "rows[-1] * row", "rows[-1].detach() * row"),
    ("running product", "Forbidden write", "rows[-1] * row", "rows[-1].mul_(row)"),
    ("running product", "has shape (8,), and should have shape (4, 2)", "torch.stack", "torch.cat"),
    ("running product", "another type", "torch.stack(rows)", "rows"),
    ("half silu", "Solved", SILU, "partial_activation(x, 'silu', n, inplace=True)"),
    ("half silu", "Solved", SILU, "F.silu(x[:, :n], inplace=True)"),
    ("half silu", "Solved", SILU, "x.narrow(1, 0, n).copy_(F.silu(x.clone()[:, :n]))"),
    ("half silu", "Version error", ".clone()", ""),
    ("half silu", "Version error", "x[:, :n].clone())", "x[:, :n]).clone()"),
    ("half silu", "the gradient is wrong", ".clone()", ".detach().clone()"),
    ("half silu", "the gradient is wrong", "x[:, :n] =", "x.data[:, :n] ="),
    ("half silu", "is a copy", "return x", "return x.clone()"),
    ("half silu", "is a copy", SILU, "x = torch.cat([F.silu(x[:, :n]), x[:, n:]], 1)"),
    ("half silu", "is a copy", SILU, "y = x.clone(); F.silu(y[:, :n], True); x.data = y.data; x = y"),
    ("half silu", "the values are wrong", "x.size(1) // 2", "2"),
    ("half silu", "the values are wrong", "x.size(1) // 2", "(x.size(1) + 1) // 2"),
    ("half silu", "the values are wrong", SILU, "F.silu(x[..., :n], inplace=True)"),
    ("save less", "Solved", SLOPE, "(1 - torch.exp(-y))"),
    ("save less", "Solved", "F.softplus(x)", "x.exp().log1p_()"),
    ("save less", "Solved", "F.softplus(x)", "x.exp_().log1p_(); ctx.mark_dirty(x)"),
    ("save less", "Write sigmoid(x) with y", SLOPE, "torch.sigmoid(y)"),
    ("save less", "Write sigmoid(x) with y", "grad * ", ""),
    ("save less", "holds 32 bits", SAVE_Y, "ctx.save_for_backward(y.clone())"),
    ("save less", "holds 32 bits", SAVE_Y, "ctx.save_for_backward(x)", SLOPE, "y.sigmoid()"),
    ("save less", "holds 32 bits", SAVE_Y, "ctx.x = x.detach().numpy()", LOAD_Y, "y = torch.from_numpy(ctx.x)", SLOPE, "y.sigmoid()"),
    ("save less", "holds 32 bits", SAVE_Y, "ctx.y = y.numpy().copy()", LOAD_Y, "y = torch.from_numpy(ctx.y)"),
    ("save less", "holds 32 bits", SAVE_Y, "ctx.y = y.numpy().tobytes()", LOAD_Y, "y = torch.frombuffer(bytearray(ctx.y), dtype=grad.dtype).view_as(grad)"),
    ("save less", "holds 32 bits", SAVE_Y, "ctx.slope = lambda: x.sigmoid()", LOAD_Y, "pass", SLOPE, "ctx.slope()"),
    ("save less", "A later write", SAVE_Y, "ctx.y = y.numpy()", LOAD_Y, "y = torch.from_numpy(ctx.y)"),
    ("save less", "A later call", SAVE_Y, "Softplus.y = y", LOAD_Y, "y = Softplus.y"),
    ("save less", "A second backward", SLOPE, "y.neg_().expm1_().neg_()"),
    ("save less", "incoming gradient", "grad * " + SLOPE, "grad.mul_(-torch.expm1(-y))"),
    ("save less", "derives from", "(torch.autograd.Function)", ""),
    ("clipped tanh", "Solved", "tanh().clamp", "tanh().clone().clamp_"),
    ("clipped tanh", "Solved", CLIP, "return F.hardtanh(torch.tanh(x), -0.5, 0.5)"),
    ("clipped tanh", "Version error", "clamp", "clamp_"),
    ("clipped tanh", "overwrites x", "tanh()", "tanh_()"),
    ("clipped tanh", "the gradient is wrong", CLIP, "y = x.tanh().clone(); y.data.clamp_(-0.5, 0.5); return y"),
    ("clipped tanh", "the gradient is wrong", CLIP, "y = x.tanh(); return y + (y.clamp(-0.5, 0.5) - y).detach()"),
    ("clipped tanh", "the values are wrong", ".clamp(-0.5, 0.5)", ""),
    ("leaky dropout", "Solved", SAVE, "ctx.save_for_backward(x)", LOAD, LOAD_Y + FROM_OUTPUT),
    ("leaky dropout", "Solved", SAVE, "ctx.save_for_backward(keep, x)", LOAD, "keep, y = ctx.saved_tensors; positive = y > 0"),
    ("leaky dropout", "Solved", SAVE, "ctx.masks = keep, positive", LOAD, "keep, positive = ctx.masks"),
    ("leaky dropout", "Solved", DRAW + " >= p", "torch.empty_like(x).bernoulli_(1 - p).bool()"),
    ("leaky dropout", "Solved", DRAW, "torch.from_numpy(np.random.default_rng().random(x.shape))"),
    ("leaky dropout", "a new mask", DRAW, "torch.rand(x.shape, generator=torch.Generator().manual_seed(1))"),
    ("leaky dropout", "a new mask", DRAW, "torch.arange(x.numel()).view(x.shape) % 20 / 20"),
    ("leaky dropout", "each element alone", DRAW, "torch.rand(x.size(0), 1)"),
    ("leaky dropout", "each element alone", DRAW, "torch.rand(x.size(0) // 2, x.size(1)).repeat_interleave(2, 0)"),
    ("leaky dropout", "A later call", SAVE, "LeakyDropout.masks = keep, positive", LOAD, "keep, positive = LeakyDropout.masks"),
    ("leaky dropout", "A later call", "ctx.p = p", "LeakyDropout.p = p", "ctx.p)", "LeakyDropout.p)"),
    ("leaky dropout", "A second backward", BACK, "(" + BACK + ", keep.logical_not_())[0]"),
    ("leaky dropout", "A second backward", BACK, "(" + BACK + ", keep.data.logical_not_())[0]"),
    ("leaky dropout", "A later write", SAVE, "ctx.y = x.detach()", LOAD, "y = ctx.y" + FROM_OUTPUT),
    ("leaky dropout", "mark_dirty", "ctx.mark_dirty(x)", "pass"),
    ("leaky dropout", "new memory", "ctx.mark_dirty(x)", "x = x.clone()"),
    ("leaky dropout", "On a transposed input", "ctx.mark_dirty(x)", "y = x; x = x.contiguous(); x is y and ctx.mark_dirty(x)"),
    ("leaky dropout", "incoming gradient", "grad * torch.where(positive, 1.0, 0.1)", "grad.mul_(torch.where(positive, 1.0, 0.1))"),
    ("leaky dropout", "Backward must apply", " / (1 - ctx.p)", ""),
    ("leaky dropout", "incorrect number of gradients", ", None", ""),
    ("leaky dropout", "A kept value must be", " / (1 - p)", ""),
    ("leaky dropout", "A kept value must be", "0.1", "0.01"),
    ("leaky dropout", "100% of the negative values", "0.1", "0.0"),
    ("leaky dropout", "With p = 0.25, it drops about 75%", ">= p", "< p"),
    ("leaky dropout", "With p = 0.0", ">= p", ">= 0.25"),
    ("leaky dropout", "holds 40 bits", "(keep, positive)", "(keep.float(), positive)"),
    ("count the bytes", "Solved", BYTES, "n * (4 * itemsize + 0.25)"),
    ("count the bytes", "Solved", "2 * n / 8", "2 * np.int64((n + 7) // 8)"),
    ("count the bytes", "forward alone", BYTES, "2 * n * itemsize + n / 8"),
    ("count the bytes", "The mask is written once", " + 2 * n / 8", ""),
    ("count the bytes", "backward reads it", "2 * n / 8", "n / 8"),
    ("count the bytes", "a bit per element, not a byte", " / 8", ""),
    ("count the bytes", "For 1024 elements of 2 bytes", "* itemsize", "* 4"),
    ("count the bytes", "For 1024 elements of 2 bytes", BYTES, "66560"),
    ("count the bytes", "you count nan", BYTES, "float('nan')"),
    ("count the bytes", "Return a number", "return ", ""),
    ("validation", "Solved", "output[:, 0].clone()", "output[:, 0].tolist()"),
    ("validation", "Solved", "@torch.no_grad()\n", "", "net(batch)", "net(batch).detach()"),
    ("validation", "`firsts` keeps tensors that cover a small part", ".clone()", ""),
    ("validation", "`firsts` keeps a tensor with a `grad_fn`", "@torch.no_grad()\n", "", ".mean()", ".mean().item()"),
    ("validation", "`total` keeps a tensor with a `grad_fn`", "@torch.no_grad()\n", "", ".clone()", ".detach().clone()"),
    ("validation", "The mean loss is wrong", "total +=", "total ="),
    ("validation", "first column", "[:, 0]", "[0]"),
    ("carried state", "Solved", "hidden.detach()", "hidden.data"),
    ("carried state", "Solved", "hidden.detach()", "hidden", "optimizer.step()", "optimizer.step(); hidden.detach_()"),
    ("carried state", "Solved", "backward()", "backward(retain_graph=True)"),
    ("carried state", "Solved", "optimizer.zero_grad()", "pass", "optimizer.step()", "optimizer.step(); cell.zero_grad()"),
    ("carried state", "forgets everything", "hidden.detach()", "torch.zeros(2, 4)"),
    ("carried state", "weights end up wrong", "optimizer.zero_grad()", "pass"),
    ("carried state", "weights end up wrong", "        optimizer.step()", "    optimizer.step()"),
    ("carried state", "Second backward", "hidden.detach()", "hidden"),
    ("carried state", "weights end up wrong", "hidden.square()", "hidden.abs()"),
    ("transformer bytes", "Solved", "blocks * (6 * unit + weights + 14 * unit)", "4 * blocks * batch * length * (20 * width + length)"),
    ("transformer bytes", "weights of its own", "batch * length * length", "length * length"),
    ("transformer bytes", "% too few", "14 * unit", "13 * unit"),
    ("transformer bytes", "% too many", "14 * unit", "15 * unit"),
    ("transformer bytes", "% too many", "length * length", "length * width"),
    ("save less", "Write sigmoid(x) with y", SLOPE, "torch.expm1(-y)"),
    ("save less", "Write sigmoid(x) with y", "grad * " + SLOPE, "(grad * -torch.expm1(-y)).clamp(min=0)"),
    ("save less", "Write sigmoid(x) with y", "grad * ", "grad.abs() * "),
    ("save less", "Write sigmoid(x) with y", "grad * ", "grad.clamp(-2, 2) * "),
    ("save less", "`gradcheck` fails", "grad * ", "grad * grad / grad * "),
    ("save less", "(On a transposed input.)", "F.softplus(x)", "F.softplus(x.view(-1)).view(x.shape)"),
    ("save less", "(With a transposed gradient.)", "grad * ", "grad.view(-1).view(grad.shape) * "),
    ("leaky dropout", "whatever its sign", "return grad *", "return grad.abs() *"),
    ("leaky dropout", "whatever its sign", "return grad *", "return -grad *"),
    ("leaky dropout", "whatever its sign", "return grad *", "return grad.relu() *"),
    ("leaky dropout", "raised RuntimeError", DRAW, "torch.rand(128, 256)"),
    ("leaky dropout", "drops about 0%", "x.mul_(torch.where(positive, 1.0, 0.1) * keep / (1 - p))", "x"),
    ("save less", "Solved", "F.softplus(x)", "torch.from_numpy(np.log1p(np.exp(x.detach().numpy())))"),
    ("clipped tanh", "the values are wrong", "-0.5, 0.5", "-0.5, 0.6"),
    ("lean block", "A kept value must be", FUSED, FUSED + ".mul_(0.75)"),
]  # fmt: skip


@pytest.mark.parametrize("row", EDITS, ids=lambda row: f"{row[0]}: {row[3]}")
def test_other_answers_get_the_right_hint(row):
    name, hint, *edits = row
    verdict = graded(edited(PRINTED[name][1], *edits))
    assert hint in verdict.text
    assert verdict.good == (hint == "Solved")


@pytest.mark.parametrize("name", CHECKS)
def test_each_has_three_right_answers_and_three_wrong_ones(name):
    assert 1 + count_of(EDITS, name, right=True) >= 3  # with the printed one
    assert count_of(EDITS, name, right=False) >= 3
