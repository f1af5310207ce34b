import re

import pytest
import torch
import torch.nn.functional as F

from fusedlab import lab
from fusedlab.functional import partial_activation, relu_dropout
from fusedlab.lab.exercises import CHECKS, grade
from tests.lab.course import LESSONS, read


def printed_exercises():
    """Each exercise's draft, and the answer that is folded away under it."""
    for cells in (read(name).cells for name in LESSONS):
        at = next(at for at, cell in enumerate(cells) if "@lab.exercise" in cell.source)
        name, draft = re.fullmatch(
            r'@lab.exercise\("(.*?)"\)\n(.*)', cells[at].source, re.S
        ).groups()
        yield name, (draft, re.search(r"```python\n(.*?)```", cells[at + 1].source, re.S)[1])


PRINTED = dict(printed_exercises())


def graded(name, source):
    namespace = {"torch": torch, "F": F, "relu_dropout": relu_dropout}
    namespace["partial_activation"] = partial_activation
    exec(source, namespace)
    return grade(name, list(namespace.values())[-1])


def test_every_check_is_in_a_lesson():
    assert PRINTED.keys() == CHECKS.keys()


@pytest.mark.parametrize("name", CHECKS)
def test_the_draft_fails_and_the_printed_answer_passes(name):
    draft, answer = (graded(name, source) for source in PRINTED[name])
    assert draft.good is False
    assert "Your code raised" not in draft.text
    assert answer.good, answer.text


# The printed answer, with one part of it replaced.
EDITS = [
    ("skip connection", "y = y + x", "y.data += x", "Silently wrong"),
    ("skip connection", "y = y + x", "y = y + x.detach()", "the gradient is wrong"),
    ("skip connection", "y = y + x", "y = y.detach()", "cut off from the graph"),
    ("skip connection", "y = y + x", "pass", "the values are wrong"),
    ("skip connection", "return y", "pass", "Return a tensor"),
    ("skip connection", "y + x", "y + z", "NameError"),
    ("skip connection", "y = y + x", "y = y.clone(); y += x", "Solved"),
    ("lean block", "relu_dropout(x, 0.25, inplace=True)", "F.dropout(x.relu(), 0.25)", "64 bits"),
    ("lean block", "relu_dropout(x, 0.25, inplace=True)", "F.dropout(x, 0.25, True, True).relu_()", "64 bits"),
    ("lean block", "0.25, ", "", "drops about 0.5"),
    ("lean block", ", inplace=True", "", "Ask for in place"),
    ("lean block", "relu_dropout", "F.dropout", "Negative inputs"),
    ("softplus", "y = y + 1\n    return y.log_()", "y += 1\n    return y.log()", "Version error"),
    ("softplus", "y = y + 1", "y.detach().add_(1)", "Version error"),
    ("softplus", "y = y + 1\n    return y.log_()", "return y.log1p()", "Solved"),
    ("running product", "rows[-1] * row", "rows[-1].detach() * row", "the gradient is wrong"),
    ("running product", "rows[-1] * row", "rows[-1].mul_(row)", "Forbidden write"),
    ("running product", "torch.stack", "torch.cat", "the values are wrong"),
    ("half silu", ".clone()", ".detach().clone()", "the gradient is wrong"),
    ("half silu", "x[:, :n].clone())", "x[:, :n]).clone()", "Version error"),
    ("half silu", "return x", "return x.clone()", "copies all of x"),
    ("half silu", "x.size(1) // 2", "2 * x.dim() - 2", "the values are wrong"),
    ("half silu", "x[:, :n] = F.silu(x[:, :n].clone())", "partial_activation(x, 'silu', n, inplace=True)", "Solved"),
    ("save less", "-torch.expm1(-y)", "torch.sigmoid(y)", "Write sigmoid(x) with y"),
    ("save less", "save_for_backward(y)", "save_for_backward(y.clone())", "holds 2 tensors"),
    ("clipped tanh", "return x.tanh().clamp(-0.5, 0.5)", "y = x.tanh().clone(); y.data.clamp_(-0.5, 0.5); return y", "the gradient is wrong"),
    ("clipped tanh", "clamp", "clamp_", "Version error"),
    ("leaky dropout", "ctx.mark_dirty(x)", "pass", "mark_dirty"),
    ("leaky dropout", "grad * torch.where(positive, 1.0, 0.1)", "grad.mul_(torch.where(positive, 1.0, 0.1))", "incoming gradient"),
    ("leaky dropout", "ctx.mark_dirty(x)", "y = x; x = x.contiguous(); x is y and ctx.mark_dirty(x)", "On a transposed input"),
    ("leaky dropout", " / (1 - ctx.p)", "", "Backward must apply"),
    ("leaky dropout", " / (1 - p)", "", "A kept value must be"),
    ("leaky dropout", ">= p", "< p", "With p = 0.25, it drops about"),
    ("leaky dropout", "(keep, positive)", "(keep.float(), positive)", "holds 5 bytes"),
    ("count the bytes", "4 * n * itemsize + 2 * n / 8", "2 * n * itemsize + n / 8", "forward alone"),
    ("count the bytes", " + 2 * n / 8", "", "The mask is written once"),
    ("count the bytes", " / 8", "", "a bit an element, not a byte"),
    ("count the bytes", "* itemsize", "* 4", "For 1024 elements of 2 bytes"),
    ("carried state", "hidden.detach()", "torch.zeros(2, 4)", "forgets everything"),
    ("carried state", "optimizer.zero_grad()", "pass", "weights end up wrong"),
    ("carried state", "hidden.detach()", "hidden", "a second time"),
]  # fmt: skip


@pytest.mark.parametrize(("name", "old", "new", "hint"), EDITS)
def test_other_answers_get_the_right_hint(name, old, new, hint):
    answer = PRINTED[name][1]
    assert old in answer
    verdict = graded(name, answer.replace(old, new))
    assert hint in verdict.text
    assert verdict.good == (hint == "Solved")


def test_an_unknown_exercise_is_named():
    with pytest.raises(ValueError, match="no exercise 'nope'"):
        lab.exercise("nope")
