"""Lesson 12: each starter fails, each solution passes, and each cheat gets a hint and a picture."""

import doctest
import re

import nbformat
import pytest

from fusedlab import lab
from fusedlab.lab import exercises
from fusedlab.lab.exercises.grading import review
from fusedlab.lab.exercises.puzzles import PUZZLES
from tests.lab.answers import count_of, edited, imports, submitted, with_prints
from tests.lab.course import FOLDER, read
from tools.derive_puzzles import derive

CHECKS = {name: puzzle.check for name, puzzle in PUZZLES.items()}
POINTS = {name: puzzle.points for name, puzzle in PUZZLES.items()}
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


@pytest.mark.parametrize("name", CHECKS)
def test_the_example_in_a_task_is_what_the_solution_gives(name):
    task = next(cell.source for cell in SOURCE.cells if f"· {name} (" in cell.source.lower())
    submitted(SOLUTIONS[name], names := imports())
    text = re.search("```pycon(.*)```", task, re.S)[1]
    result = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, names, name, "", 0)
    )
    assert (result.failed, result.attempted > 0) == (0, True)


def test_the_points_agree_in_the_headings_the_grading_and_the_score():
    text = "\n".join(cell.source for cell in SOURCE.cells)
    headings = {
        name.lower(): int(n) for name, n in re.findall(r"### \d+ · (.*) \((\d) point", text)
    }
    tests = [cell for cell in SOURCE.cells if cell.metadata.nbgrader.grade]
    graded = {cell.source.split('"')[1]: cell.metadata.nbgrader.points for cell in tests}
    assert list(headings.items()) == list(graded.items()) == list(POINTS.items())
    assert (len(POINTS), sum(POINTS.values())) == (16, 40)


@pytest.fixture
def score_after(monkeypatch):
    """Run some cells in a new kernel, and then the score's."""
    shown = []
    monkeypatch.setattr(exercises, "show", lambda *things: shown.append(things))
    monkeypatch.setattr(exercises, "_is_solved", {})

    def score_after(*cells):
        for name, answer in map(submitted, cells):
            lab.exercise(name)(answer)
        lab.score()
        return shown[-1][0].text

    score_after.shown = shown
    return score_after


def test_the_score_follows_the_latest_run_of_each_puzzle(score_after):
    assert score_after(*STARTERS.values()) == "0 of 40 points. Next: no new tensor."
    assert score_after(SOLUTIONS["no clone"]) == "2 of 40 points. Next: no new tensor."
    assert score_after(STARTERS["no clone"]) == "0 of 40 points. Next: no new tensor."


def test_the_score_names_the_puzzles_that_have_not_run(score_after):
    text = score_after(SOLUTIONS["no new tensor"], STARTERS["one clone"], SOLUTIONS["no clone"])
    assert text.startswith("3 of 40 points so far.")
    assert ": 3, 4, 5, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16." in text


def test_an_answer_that_the_grader_would_not_find_earns_no_points(score_after):
    assert score_after(edited(SOLUTIONS["no clone"], "triple_relu", "mine")).startswith("0 of")
    assert "name it `triple_relu`" in score_after.shown[0][1].text
    tests = [cell.source for cell in SOURCE.cells if cell.metadata.nbgrader.grade]
    assert tests == [f'lab.assert_solved("{n}", {each.function})' for n, each in PUZZLES.items()]


@pytest.mark.parametrize("name", CHECKS)
def test_a_print_costs_nothing(name):
    result = reviewed(with_prints(SOLUTIONS[name]))
    assert result.verdict.good, result.verdict.text
    assert 0 < len(result.printed) < 1100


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
SAVES = "return operation in saves[overwritten]"
ELU, OLD_B = "grad * torch.where(y > 0, 1, y + 1)", "old_b = b - a.sin()"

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
    ("only the output", "gradient is wrong", "y + 1", "y.exp()"),
    ("only the output", "mark_dirty", "ctx.mark_dirty(x)", "pass"),
    ("only the output", "is a copy", "ctx.mark_dirty(x)", "x = x.clone()"),
    ("one bit", "Solved", PACK, "ctx.bits = np.packbits((x < 0).numpy()).tobytes()", "(ctx.bits,", "(np.frombuffer(ctx.bits, np.uint8),"),
    ("one bit", "holds 8 bits", "np.packbits((x < 0).numpy())", "(x < 0).numpy()", UNPACK, "ctx.bits"),
    ("one bit", "holds 8 bits", "np.packbits((x < 0).numpy())", "x < 0", UNPACK, "ctx.bits.numpy()"),
    ("one bit", "A later call", "ctx.bits", "Abs.bits"),
    ("one bit", "gradient is wrong", "torch.where(negative, -grad, grad)", "grad"),
    ("no bit", "a new mask", SEED, "1"),
    ("no bit", "random stream", "torch.Generator().manual_seed(seed)", "torch.manual_seed(seed)"),
    ("no bit", "On a transposed input", "signs(x.shape, ctx.seed)", "signs((x.numel(),), ctx.seed).as_strided(x.shape, x.stride())"),
    ("no bit", "same signs", SIGNS, "signs(grad.shape, 1)"),
    ("no bit", "holds 8 bits", "return x.mul_", "ctx.signs = signs(x.shape, ctx.seed).char(); return x.mul_", SIGNS, "ctx.signs"),
    ("no bit", "flip half", "torch.randint(2,", "torch.randint(1,"),
    ("no bit", "A later call", "ctx.seed", "RandomSigns.seed"),
    ("eight sines", "Solved", "return Sines.apply(x)", "return torch.utils.checkpoint.checkpoint(lambda x: x.sin().sin().sin().sin().sin().sin().sin().sin(), x, use_reentrant=False)"),
    ("eight sines", "holds 64 bits", "ctx.save_for_backward(x)", "ctx.save_for_backward(x); ctx.spare = x.sin().numpy()"),
    ("eight sines", "gradient is wrong", "grad * x.cos(), x.sin()", "grad * x.cos(), x"),
    ("run it backwards", "holds 16 bits", "a += b.sin()", "ctx.b = b.clone(); a += b.sin()", "b - a.sin()", "ctx.b"),
    ("run it backwards", "gradient is wrong", "b - a.sin()", "b"),
    ("run it backwards", "A second backward", "b - a.sin()", "b.sub_(a.sin())"),
    ("run it backwards", "incoming gradient", "grad_a = grad_a +", "grad_a +="),
    ("no new tensor", "Solved", AFFINE, "x.add_(0.5).mul_(2)"),
    ("no new tensor", "values are wrong", "add_(1)", "sub_(1)"),
    ("no new tensor", "values are wrong", "add_(1)", "add(1) - 1"),
    ("no new tensor", "is a copy", "add_(1)", "add(1)"),
    ("no new tensor", "a new tensor on the way", "return " + AFFINE, "flat = x.view(-1)\n    for i in range(len(flat)): flat[i] = 2 * flat[i] + 1\n    return x"),
    ("no new tensor", "loops over the elements", "return " + AFFINE, "for i in range(len(x)): x[i].mul_(2).add_(1)\n    return x"),
    ("no new tensor", "a new tensor on the way", "return ", "spare = x.clone(); return "),
    ("no new tensor", "a new tensor on the way", "add_(1)", "add_(torch.from_numpy(np.ones(x.shape, 'f4')))"),
    ("one clone", "Solved", CLONE, "print(x, x.data_ptr(), x.mean()); x = x.clone(); print(x[0])"),
    ("one clone", "values are wrong", "x.sub_(1)", "pass"),
    ("the diagonal", "A view would do", DIAGONAL, "x[np.eye(len(x), dtype=bool)] = 0"),
    ("the diagonal", "A view would do", DIAGONAL, "x.masked_fill_(torch.from_numpy(np.eye(len(x), dtype=bool)), 0)"),
    ("the diagonal", "A view would do", DIAGONAL, "i = tuple(range(len(x))); x[i, i] = 0"),
    ("the diagonal", "A view would do", DIAGONAL, "x[np.diag_indices(len(x))] = 0"),
    ("a step by hand", "must change", "w -= ", "w += "),
    ("predict the version", "Solved", "version += 1", "version = version + 1", "for line in lines", "for line in map(str, lines)"),
    ("predict the version", "Solved", "    version = 0\n    for", "    last = max([-1] + [i for i, line in enumerate(lines) if line in ('y = y + 1', 'y = y.clone()')])\n    return sum(line[:3] in ('y +', 'y[0') or 'detach' in line for line in lines[last + 1 :])\n    for"),
    ("predict the error", "Solved", SAVES, "return operation not in ('neg', 'round') and (overwritten == 'input') == (operation in saves['input'])"),
    ("predict the error", "Solved", SAVES, "return {name: at for at in saves for name in saves[at]}.get(operation) == overwritten"),
    ("no clone", "Solved", "(x * 3).relu_()", "F.relu(torch.mul(3, x), inplace=True)"),
    ("no clone", "values are wrong", "x * 3", "x * -3"),
    ("sum and difference", "values are wrong", "x[0] - x[1]", "x[1] - x[0]"),
    ("the silent fault", "one preview", "preview.max()", "preview.min()"),
    ("two losses", "Solved", "critic_loss.backward(" + CRITIC + "retain_graph=True)", "for w in critic.parameters(): (w.grad,) = torch.autograd.grad(critic_loss, w, retain_graph=True)"),
    ("two losses", "Solved", "critic(actor(x))", "critic.forward(actor.forward(x)); print(critic(actor(x)))"),
    ("two losses", "just once", "-score.mean()", "-critic.forward(actor.forward(x)).mean()"),
    ("two losses", "just once", "-score.mean()", "-(actor(x) @ critic.weight.T).mean()"),
    ("two losses", "just once", "critic_loss = (score - 1)", "critic_loss = (F.linear(F.linear(x, actor.weight, actor.bias), critic.weight, critic.bias) - 1)"),
    ("two losses", "the actor must step", "-score.mean()", "score.mean()"),
    ("only the output", "Solved", ELU, "grad * (y.clamp(max=0) + 1)"),
    ("only the output", "gradient is wrong", "grad * ", "grad.abs() * "),
    ("only the output", "On a transposed input", "ctx.mark_dirty(x)", "y = x; x = x.contiguous(); x is y and ctx.mark_dirty(x)"),
    ("one bit", "Solved", "(x < 0)", "(x > 0)", "-grad, grad", "grad, -grad"),
    ("one bit", "(On a transposed input.)", "(x < 0)", "(x.view(-1) < 0)"),
    ("one bit", "On a transposed input: The values are right", "(x < 0).numpy()", "(x < 0).numpy().ravel('K')"),
    ("one bit", "gradient is wrong", "-grad, grad", "grad, -grad"),
    ("no bit", "Solved", "2 * torch.randint(2, shape, generator=generator) - 1", "torch.from_numpy(np.random.default_rng(seed).choice([-1, 1], tuple(shape)))"),
    ("no bit", "Solved", "2 * torch.randint(2, shape, generator=generator) - 1", "torch.where(torch.rand(shape, generator=generator) < 0.5, -1.0, 1.0)"),
    ("no bit", "same signs", "grad * ", "grad.abs() * "),
    ("no bit", "mark_dirty", "ctx.mark_dirty(x)", "pass"),
    ("eight sines", "Solved", "return grad\n", "return grad * factor\n", "(x,) = ctx.saved_tensors", "(x,), factor = ctx.saved_tensors, 1", "grad, x = grad * x.cos()", "factor, x = factor * x.cos()"),
    ("eight sines", "gradient is wrong", "grad * x.cos()", "grad.abs() * x.cos()"),
    ("run it backwards", "Solved", OLD_B, "old_b = torch.sub(b, torch.sin(a))", "a += b.sin()", "x[: len(a)].add_(b.sin())"),
    ("run it backwards", "Solved", "return torch.cat([grad_a, grad_b + grad_a * old_b.cos()])", "out = grad.clone(); out[: len(a)] = grad_a; out[len(a) :] += grad_a * old_b.cos(); return out"),
    ("run it backwards", "gradient is wrong", OLD_B, "old_b = b + a.sin()"),
]  # fmt: skip


@pytest.mark.parametrize("row", EDITS, ids=lambda row: f"{row[0]}: {row[3]}")
def test_other_answers_get_the_right_hint_and_a_picture(row):
    name, hint, *edits = row
    result = reviewed(edited(SOLUTIONS[name], *edits))
    verdict, pictures = result.verdict, result.pictures
    assert hint in verdict.text
    assert verdict.good == (hint == "Solved")
    assert verdict.good or pictures or ") raised" in verdict.text


@pytest.mark.parametrize("name", CHECKS)
def test_each_has_three_right_answers_and_three_wrong_ones(name):
    assert 1 + count_of(EDITS, name, right=True) >= 3  # with the printed one
    assert count_of(EDITS, name, right=False) >= 3
