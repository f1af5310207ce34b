"""The stepper against plain PyTorch, on random programs and on what learners type."""

import itertools
import linecache
import random
import textwrap

import pytest
import torch

from fusedlab.faults.display.graph import draw_graph
from fusedlab.faults.graph import SaveState
from fusedlab.lab.stepping import run as stepping
from fusedlab.lab.stepping.narration import narrate
from tests.draw.reading import texts

NEW = [
    "{a} * {b}", "{a} + {b}", "{a}.sigmoid()", "{a}.exp()", "{a}.sin()", "{a}.t()", "{a} @ {b}",
    "{a}.clone()", "{a}.detach()", "{a}[:]", "{a} * 2", "{a} * {b}.sum()", "{a}.exp().add_(1)",
]  # fmt: skip
WRITES = [
    "{a} += 1", "{a}.mul_({b})", "{a}.tanh_()", "{a}[0] = {b}[1]", "{a}[1:].relu_()",
    "{a}.detach().add_(1)", "{a}[0] = {a}[0] * {b}[1]", "{a}.data.mul_(2)",
]  # fmt: skip
FILES = itertools.count()


def define(body):
    name, source = (
        f"cell{next(FILES)}.py",
        "def program():\n" + textwrap.indent(body, "    ") + "\n",
    )
    linecache.cache[name] = (len(source), None, source.splitlines(True), name)
    namespace = {"torch": torch}
    exec(compile(source, name, "exec"), namespace)
    return namespace["program"]


def stepped(body):
    return stepping.run_in_steps(define(textwrap.dedent(body).strip()))


def random_program(seed):
    draw = random.Random(seed)
    lines, count = (
        ["w = torch.tensor([[0.5, -1.0], [0.25, 1.5]], requires_grad=True)", "v0 = w + 0"],
        1,
    )
    for _ in range(draw.randint(2, 6)):
        names = {name: f"v{draw.randrange(max(0, count - 3), count)}" for name in "ab"}
        if draw.random() < 0.35:
            lines.append(draw.choice(WRITES).format(**names))
        else:
            lines.append(f"v{count} = " + draw.choice(NEW).format(**names))
            count += 1
    return [*lines, f"loss = (v{count - 1} + v{draw.randrange(count)} + w).sum()"]


def in_pytorch(lines, hooks=None):
    """The loss's node, the leaf's gradient, and whether anything raised."""
    space = {"torch": torch}
    try:
        with hooks or torch.enable_grad():
            exec("\n".join(lines), space)
        space["loss"].backward()
    except RuntimeError:
        return getattr(space.get("loss"), "grad_fn", None), None, True
    return space["loss"].grad_fn, space["w"].grad.flatten().tolist(), False


def assert_same_edges(graph, number, node, pairs):
    assert (number is None) == (node is None)
    if node is not None:
        assert pairs.setdefault(node, number) == number
        drawn = graph.node(number)
        assert node.name().endswith(drawn.name)
        for earlier, (real, _) in zip(drawn.earlier, node.next_functions, strict=True):
            assert_same_edges(graph, earlier, real, pairs)


def test_edges_numbers_and_verdict_are_pytorchs(monkeypatch):
    monkeypatch.setattr(stepping, "MAX_NODES", 1000)
    verdicts = []
    for seed in range(120):
        lines = random_program(seed)
        run = stepped("\n".join([*lines, "loss.backward()"]))
        root, gradient, has_raised = in_pytorch(lines)
        last = run.moments[-1]
        assert last.has_raised == has_raised, lines
        if root is not None:
            assert_same_edges(last.graph, last.graph.name("loss").grad_fn, root, pairs := {})
            assert len(set(pairs.values())) == len(pairs)
        if not has_raised:
            leaf = next(node for node in last.graph.nodes if node.leaf == "w")
            assert repr(list(leaf.leaf_grad.first)) == repr(gradient), lines
            assert repr(last.flows[leaf.number].received[0]) == repr(leaf.leaf_grad)
        if run.verdict.good:
            snapshots = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: t)
            assert repr(in_pytorch(lines, snapshots)[1:]) == repr((gradient, False)), lines
        else:
            assert has_raised == (run.kind == "error"), lines
        verdicts.append(run.kind)
        for before, now in itertools.pairwise([None, *run.moments]):
            assert narrate(now, before).endswith(".")
    assert set(verdicts) == {"right", "error", "wrong"}


X = "x = torch.tensor([1.0, 2.0], requires_grad=True)\n"
PROGRAMS = {
    "x = torch.ones(2, 2)\ns = torch.tensor(2.0, requires_grad=True)\nx[0] = x[0] * s": "Version",
    X + "y = x.exp().add_(1)": "Version",
    "x = torch.tensor(1.0, requires_grad=True)\ny = x.exp()\ny += 1": "Version",
    X + "y = x + 0\ny[:1].sigmoid_()\ny[1] = 0": "Version",
    "x = torch.ones(99, requires_grad=True)\ny = x.exp()\ny.data[-1] = 0": "Silently",
    X + "y = x.exp()\ny.detach().numpy()[0] = 0": "Silently",
    X + "x += 1": "Forbidden",
    X + "(x * x).sum().backward()\nwith torch.no_grad():\n    x -= x.grad": "Works",
    X + "y = x.exp()\ny.sum().backward()\ny += 1": "Works",
    X + "unused = x.exp()\nunused += 1\nx.sin().sum().backward()": "Works",
    X + "unused = x.exp()\nunused += 1\nreturn x.sin()": "Works",
    X + "torch.autograd.grad(x.exp().sum(), x)": "Works",
    X + "y = x.exq()": "Error on cell",
    X + "x.exp().backward()": "Error on cell",
    "x = torch.ones(2)": "It ran, but never",
    "pass": "It ran, but never",
}


@pytest.mark.parametrize(("body", "start"), PROGRAMS.items())
def test_verdict(body, start):
    run = stepped(body)
    assert run.verdict.text.startswith(start)
    assert narrate(run.moments[-1], None)


def test_a_statement_over_several_lines_is_one_step_and_a_loop_repeats_its_own():
    run = stepped("""
        x = torch.tensor(
            [1.0, 2.0],
        )
        for _ in range(2):
            x += 1
    """)
    assert [moment.lines for moment in run.moments] == [range(2, 5), range(6, 7), range(6, 7)]
    assert [moment.graph.storages[0].version for moment in run.moments] == [0, 1, 2]


def test_a_save_is_the_storage_itself_and_a_write_moves_the_counter_and_grad_fn():
    run = stepped(X + "y = x.exp()\ny.mul_(2)")
    _, saved, written, *_, failed = run.moments
    exp = saved.graph.node(saved.graph.name("y").grad_fn)
    assert len(saved.graph.storages) == 2
    assert exp.saves[0].storage == saved.graph.name("y").storage
    assert narrate(written, saved) == (
        "The write takes `y` to version 1. `y.grad_fn` moves to MulBackward0. "
        "ExpBackward0 saved `y` at version 0, and can no longer read it."
    )
    drawn = texts(draw_graph(written.graph, saved.graph))
    assert drawn["MulBackward0"].y < drawn["▸ y.grad_fn moved here"].y
    assert {"version 1, was 0", "5.437", "saved result at v0 ✗ overwritten"} <= drawn.keys()
    assert narrate(failed, written) == "ExpBackward0 needs version 0, finds 1, and raises."


@pytest.mark.parametrize("retains", [False, True])
def test_backward_frees_a_storage_that_only_its_node_held(retains):
    run = stepped(X + f"loss = x.exp().sum()\nloss.backward(retain_graph={retains})")
    first, last = run.moments[1].graph, run.moments[-1].graph
    assert (
        len({s.number for s in first.storages} - {s.number for s in last.storages}) == 1 - retains
    )
    states = [saved.state for node in last.nodes for saved in node.saves]
    assert states == [SaveState.HELD if retains else SaveState.FREED]


def test_a_closure_keeps_its_variables_and_a_lambda_is_refused():
    factor = 3.0

    def program(start=1.0):
        x = torch.tensor([start], requires_grad=True)
        return x * factor

    assert stepping.run_in_steps(program).moments[-1].graph.nodes[0].leaf_grad.first == (3.0,)
    with pytest.raises(TypeError, match="written with `def`"):
        stepping.run_in_steps(lambda: None)
