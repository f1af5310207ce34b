"""Lesson 12: each starter fails, each solution passes, and each cheat gets a hint and a picture."""

import re

import nbformat
import pytest

from fusedlab import lab
from fusedlab.lab import exercises
from fusedlab.lab.exercises.grading import review
from fusedlab.lab.exercises.puzzles import CHECKS, POINTS
from tests.lab.answers import edited, submitted
from tests.lab.course import FOLDER, read
from tools.derive_puzzles import derive

SOURCE = nbformat.read(FOLDER.parent / "assignment/source/puzzles/puzzles.ipynb", as_version=4)
PARTS = re.compile(r'(@lab.exercise\("(.*?)"\).*)# BEGIN SOLUTION(.*)# END SOLUTION', re.S)
FOUND = [found for cell in SOURCE.cells if (found := PARTS.fullmatch(cell.source))]
STARTERS, SOLUTIONS = ({found[2]: found[part] for found in FOUND} for part in (1, 3))


def reviewed(source):
    name, answer = submitted(source)
    return review(CHECKS[name], answer)


def test_the_lesson_is_the_assignment_without_its_solutions():
    lesson = [cell.source for cell in read("12_puzzles.ipynb").cells]
    assert lesson == [cell.source for cell in derive().cells], "run tools/derive_puzzles.py"
    assert [cell for cell in lesson if "@lab.exercise" in cell] == [
        *map(str.strip, STARTERS.values())
    ]


def test_the_points_agree_in_the_headings_the_grading_and_the_score():
    text = "\n".join(cell.source for cell in SOURCE.cells)
    headings = {
        name.lower(): int(n) for name, n in re.findall(r"### \d+ · (.*) \((\d) point", text)
    }
    tests = [cell for cell in SOURCE.cells if cell.metadata.nbgrader.grade]
    graded = {cell.source.split('"')[1]: cell.metadata.nbgrader.points for cell in tests}
    assert list(headings.items()) == list(graded.items()) == list(POINTS.items())
    assert (len(POINTS), sum(POINTS.values())) == (16, 40)


def test_the_score_follows_the_latest_run_of_each_puzzle(monkeypatch):
    shown = []
    monkeypatch.setattr(exercises, "show", lambda verdict, *_: shown.append(verdict.text))
    for source, points in ((SOLUTIONS["no clone"], 2), (STARTERS["no clone"], 0)):
        name, answer = submitted(source)
        lab.exercise(name)(answer)
        lab.score()
        assert shown[-1] == f"{points} of 40 points. Next: no new tensor."


@pytest.mark.parametrize("name", CHECKS)
def test_the_starter_fails_and_the_solution_passes(name):
    starter, solution = reviewed(STARTERS[name]), reviewed(SOLUTIONS[name])
    if "NotImplementedError" in STARTERS[name]:
        assert starter.verdict.text.startswith("Your turn")
    else:
        assert starter.verdict.good is False
        assert starter.pictures
        assert ("values are wrong" in starter.verdict.text) == (name == "sum and difference")
    assert solution.verdict.good, solution.verdict.text


AFFINE, CLONE, DIAGONAL = "x.mul_(2).add_(1)", "x = x.clone()", "x.diagonal().zero_()"
SWAP, ROWS = "x[0], x[1] = x[0] + x[1], x[0] - x[1]", "x[0] = x[0].clone() * x[1].clone()"
PREVIEW, NO_GRAD = (
    "preview = preview / preview.max()",
    "with torch.no_grad():\n        w -= rate * w.grad",
)
CRITIC, ACTOR = (
    "inputs=list(critic.parameters()), ",
    "actor_loss.backward(inputs=list(actor.parameters()))",
)
PACK, UNPACK = (
    "ctx.bits = np.packbits((x < 0).numpy())",
    "np.unpackbits(ctx.bits, count=grad.numel())",
)
SEED, SIGNS = "int(torch.randint(2**62, ()))", "signs(grad.shape, ctx.seed)"

# The puzzle, the hint, and parts of its solution, each with what takes its place.
EDITS = [
    ("no new tensor", "Solved", "return " + AFFINE, "x += x; x += torch.tensor(1.0); return x"),
    ("no new tensor", "is a copy", AFFINE, "2 * x + 1"),
    ("no new tensor", "a new tensor on the way", AFFINE, "x.copy_(2 * x + 1)"),
    ("no new tensor", "gradient is wrong", "return " + AFFINE, "x.data.mul_(2).add_(1); return x"),
    ("one clone", "Solved", CLONE, "x = torch.clone(x)"),
    ("one clone", "Solved", "x.mul_(2)", "x *= 2", "x.sub_(1)", "x -= 1"),
    ("one clone", "Version error", CLONE, "pass", "x.sigmoid_()", "x = x.clone(); x.sigmoid_()"),
    ("one clone", "one `clone`", CLONE, "x = x.clone().clone()"),
    ("one clone", "all four writes", CLONE, "return 2 * x - 1"),
    ("one clone", "all four writes", "def tanh(x):", "def tanh(x):\n    return x.tanh()"),
    ("the diagonal", "Solved", DIAGONAL, "x.fill_diagonal_(0)"),
    ("the diagonal", "Solved", DIAGONAL, "x.view(-1)[:: len(x) + 1] = 0"),
    ("the diagonal", "Solved", DIAGONAL, "for i in range(len(x)): x[i, i] = 0"),
    ("the diagonal", "A view would do", DIAGONAL, "x.mul_(1 - torch.eye(len(x)))"),
    ("the diagonal", "A view would do", DIAGONAL, "i = torch.arange(len(x)); x[i, i] = 0"),
    ("the diagonal", "A view would do", DIAGONAL, "i = range(len(x)); x[i, i] = 0"),
    ("the diagonal", "values are wrong", DIAGONAL, "x.diag().zero_()"),
    ("the diagonal", "gradient is wrong", DIAGONAL, "x.detach().diagonal().zero_()"),
    ("a step by hand", "Solved", NO_GRAD, "w.detach().sub_(w.grad, alpha=rate)"),
    ("a step by hand", "Solved", NO_GRAD, "torch.optim.SGD([w], rate).step()"),
    ("a step by hand", "version did not move", NO_GRAD, "w.data -= rate * w.grad"),
    ("a step by hand", "must change", "w -= ", "w = w - "),
    ("a step by hand", "must change", "rate * ", "0.1 * "),
    ("a step by hand", "stay a leaf", NO_GRAD, "w.requires_grad_(False).sub_(rate * w.grad)"),
    ("predict the version", "you predict", '"y.detach().neg_()"', '"y.data.neg_()"'),
    ("predict the version", "you predict", '"y = y.clone()"', '"y = y.clone()", "y = y.float()"'),
    ("predict the version", "you predict", "version = 0\n        elif", "pass\n        elif"),
    ("predict the version", "may not run PyTorch", "return version", "s = {'y': torch.zeros(3)}; exec(';'.join(lines), s); return s['y']._version"),
    ("predict the error", "1 of the 10", '"sqrt", ', ""),
    ("predict the error", "of the 10", "operation in saves[overwritten]", "True"),
    ("predict the error", "may not run PyTorch", "return", "torch.ones(1).exp(); return"),
    ("no clone", "Solved", "(x * 3).relu_()", "x.clamp(min=0).mul_(3)"),
    ("no clone", "more than one", "(x * 3).relu_()", "x.relu() * 3"),
    ("no clone", "overwrites x", "(x * 3)", "x.mul_(3)"),
    ("sum and difference", "Solved", SWAP, "a, b = x[0], x[1]; a += b; b *= -2; b += a"),
    ("sum and difference", "Solved", SWAP, "a = x[0].clone(); x[0] += x[1]; x[1] = a - x[1]"),
    ("sum and difference", "more than two", SWAP, "a, b = x.clone(); x[0], x[1] = a + b, a - b"),
    ("sum and difference", "is a copy", SWAP, "x = torch.stack([x[0] + x[1], x[0] - x[1]])"),
    ("the smallest copy", "Solved", ROWS, "x[0] *= x[1].clone()"),
    ("the smallest copy", "Solved", ROWS, "x[0] = x[:2].clone().prod(0)"),
    ("the smallest copy", "Version error", "x[1].clone()", "x[1]"),
    ("the smallest copy", "more than three", ROWS, "y = x.clone(); x[0] = y[0] * y[1]"),
    ("the smallest copy", "gradient is wrong", "x[1].clone()", "x[1].detach().clone()"),
    ("the silent fault", "Solved", PREVIEW, "preview = preview.copy(); preview /= preview.max()"),
    ("the silent fault", "Solved", "weights.detach().numpy()", "weights.detach()"),
    ("the silent fault", "one preview", PREVIEW, "pass"),
    ("the silent fault", "one preview", "log.append(preview)", "pass"),
    ("the silent fault", "the gradient is wrong", PREVIEW, "preview /= preview.max()", "scores.data.zero_()", "pass"),
    ("two losses", "Solved", CRITIC, "", ACTOR, "actor.zero_grad(); " + ACTOR),
    ("two losses", "the actor must step on its own loss", CRITIC, ""),
    ("two losses", "the critic must step on its own loss", ACTOR, "actor_loss.backward()"),
    ("two losses", "the actor must step", ACTOR, "pass"),
    ("two losses", "just once", "-score.mean()", "-critic(actor(x)).mean()"),
    ("only the output", "Solved", "x.copy_(torch.where(x > 0, x, x.expm1()))", "F.elu_(x)"),
    ("only the output", "holds 32 bits", "save_for_backward(x)", "save_for_backward(x.clone())"),
    ("only the output", "wrong gradient", "y + 1", "y.exp()"),
    ("only the output", "mark_dirty", "ctx.mark_dirty(x)", "pass"),
    ("only the output", "is a copy", "ctx.mark_dirty(x)", "x = x.clone()"),
    ("one bit", "Solved", PACK, "ctx.bits = np.packbits((x < 0).numpy()).tobytes()", "(ctx.bits,", "(np.frombuffer(ctx.bits, np.uint8),"),
    ("one bit", "holds 8 bits", "np.packbits((x < 0).numpy())", "(x < 0).numpy()", UNPACK, "ctx.bits"),
    ("one bit", "holds 8 bits", "np.packbits((x < 0).numpy())", "x < 0", UNPACK, "ctx.bits.numpy()"),
    ("one bit", "A later call", "ctx.bits", "Abs.bits"),
    ("one bit", "wrong gradient", "torch.where(negative, -grad, grad)", "grad"),
    ("no bit", "a new mask", SEED, "1"),
    ("no bit", "random stream", "torch.Generator().manual_seed(seed)", "torch.manual_seed(seed)"),
    ("no bit", "On a transposed input", "signs(x.shape, ctx.seed)", "signs((x.numel(),), ctx.seed).as_strided(x.shape, x.stride())"),
    ("no bit", "same signs", SIGNS, "signs(grad.shape, 1)"),
    ("no bit", "holds 8 bits", "return x.mul_", "ctx.signs = signs(x.shape, ctx.seed).char(); return x.mul_", SIGNS, "ctx.signs"),
    ("no bit", "flip half", "torch.randint(2,", "torch.randint(1,"),
    ("no bit", "A later call", "ctx.seed", "RandomSigns.seed"),
    ("eight sines", "Solved", "return Sines.apply(x)", "return torch.utils.checkpoint.checkpoint(lambda x: x.sin().sin().sin().sin().sin().sin().sin().sin(), x, use_reentrant=False)"),
    ("eight sines", "holds 64 bits", "ctx.save_for_backward(x)", "ctx.save_for_backward(x); ctx.spare = x.sin().numpy()"),
    ("eight sines", "wrong gradient", "grad * x.cos(), x.sin()", "grad * x.cos(), x"),
    ("run it backwards", "holds 16 bits", "a += b.sin()", "ctx.b = b.clone(); a += b.sin()", "b - a.sin()", "ctx.b"),
    ("run it backwards", "wrong gradient", "b - a.sin()", "b"),
    ("run it backwards", "A second backward", "b - a.sin()", "b.sub_(a.sin())"),
    ("run it backwards", "incoming gradient", "grad_a = grad_a +", "grad_a +="),
]  # fmt: skip


@pytest.mark.parametrize("row", EDITS, ids=lambda row: f"{row[0]}: {row[3]}")
def test_other_answers_get_the_right_hint_and_a_picture(row):
    name, hint, *edits = row
    verdict, pictures = reviewed(edited(SOLUTIONS[name], *edits))
    assert hint in verdict.text
    assert verdict.good == (hint == "Solved")
    assert verdict.good or pictures
