"""Rules that many exercises share: the right values, the right gradient, and no fault.

1. An incoming gradient has both signs and uneven sizes. One of ones hides most mistakes.
2. A backward of the learner's own also gets other memory layouts, and `gradcheck` if that applies.
3. A random mask is read from the output, so any way of drawing it will do.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fusedlab.faults.display.graph import draw_graph
from fusedlab.faults.display.timeline import draw_timeline
from fusedlab.faults.explain import explain
from fusedlab.lab.blocks import values
from fusedlab.lab.exercises.grading import CannotTell, Miss, require
from fusedlab.observe import graph

Layer = Callable[..., Any]
Shapes = Sequence[Sequence[int]]

LARGE = (128, 256)
CHANCE = 0.025  # over 6 standard deviations of a share, among half of LARGE's elements
_SHAPES = ((6,), (8, 16))


def close(got: Tensor | None, right: Tensor) -> bool:
    return got is not None and got.shape == right.shape and bool(_agree(got, right).all())


def require_close(got: Tensor | None, right: Tensor, hint: str) -> None:
    """The picture starts at the first value that differs."""
    if got is None or got.shape != right.shape:
        raise Miss(hint, values({"right": right}))
    if not close(got, right):
        start = int((~_agree(got, right)).flatten().nonzero()[0]) if right.numel() > 8 else 0
        raise Miss(hint, values({"yours": got.flatten()[start:], "right": right.flatten()[start:]}))


def _agree(got: Tensor, right: Tensor) -> Tensor:
    return torch.isclose(got.to(right.dtype), right, rtol=1e-4, atol=1e-5, equal_nan=True)


def require_tensor(output: object, shape: Sequence[int]) -> None:
    if not isinstance(output, Tensor):
        what = "nothing" if output is None else "another type"
        raise Miss(f"Return a tensor. It returns {what}.")
    got, right = tuple(output.shape), tuple(shape)
    require(got == right, f"The result has shape {got}, and should have shape {right}.")
    require(output.requires_grad, "The result is cut off from the graph, so no gradient flows.")


def without_faults(run: Callable[[], object]) -> None:
    report = explain(run)
    if report.findings:
        finding = report.findings[0]
        picture = (
            draw_graph(finding.graph) if finding.graph else draw_timeline(report.timeline, finding)
        )
        raise Miss(f"{report.verdict} {finding.why}", picture)
    if report.error is not None:
        raise report.error
    if report.blind_spots:
        raise CannotTell(f"The check could not see {report.blind_spots[0]}.")


def writable(x: Tensor) -> tuple[Tensor, Tensor]:
    """A leaf with x's values, and a copy with x's strides that stands for a layer's output."""
    leaf = x.detach().clone().requires_grad_()
    return leaf, leaf.new_empty_strided(x.shape, x.stride()).copy_(leaf)


def incoming_for(shape: Sequence[int]) -> Tensor:
    """Rule 1. It is the same in each call, and takes nothing from the random stream."""
    return 2 * torch.randn(tuple(shape), generator=torch.Generator().manual_seed(0))


def gradient_of(y: Tensor, leaf: Tensor, incoming: Tensor) -> Tensor | None:
    before, leaf.grad = incoming.clone(), None
    y.backward(incoming, retain_graph=True)
    hint = "Backward wrote into the incoming gradient, which another branch may share."
    require_close(incoming, before, hint)
    return leaf.grad


def in_other_layouts(check: Callable[[Tensor, Tensor], object], x: Tensor, grad: Tensor) -> None:
    """Rule 2. `check` gets an input and an incoming gradient."""

    def transposed(t: Tensor) -> Tensor:
        return t.mT.contiguous().mT if t.dim() > 1 else t

    cases = {
        "On a transposed input": (transposed(x), grad),
        "On a slice such as x[..., ::2]": (torch.stack([x, x], -1)[..., 0], grad),
        "With a transposed gradient": (x, transposed(grad)),
        "With the gradient of `sum()`, whose strides are 0": (x, grad.new_ones(()).expand_as(grad)),
    }
    for case, arguments in cases.items():
        try:
            check(*arguments)
        except Miss as miss:
            raise Miss(f"{case}: {miss}", *miss.pictures) from None
        except Exception as error:
            error.add_note(f"({case}.)")
            raise


def same_function(
    answer: Layer, reference: Layer, shapes: Shapes = _SHAPES, wrong_gradient: str | None = None
) -> None:
    """Require the reference's values and gradient on `torch.randn` inputs, and no in-place fault.

    An answer that calls a custom Function is also tried on other layouts, and with `gradcheck`.

    Args:
        answer: The learner's function of one tensor. It may overwrite that, and draws no numbers.
        reference: A function that is known to be right.
        shapes: The shapes of the inputs.
        wrong_gradient: The hint for a wrong gradient, in place of the usual one.

    Raises:
        Miss: At the first difference. `exercise` shows it as "Not yet".

    Example:
        >>> lab.same_function(lambda x: x * x, torch.square)
    """

    def compare(inputs: Tensor, incoming: Tensor | None = None) -> tuple[Tensor, list[str]]:
        right_leaf, right_x = writable(inputs.contiguous())
        right = reference(right_x)
        got: list[Any] = []
        incoming = incoming_for(right.shape) if incoming is None else incoming
        (right_grad,) = torch.autograd.grad(right, right_leaf, incoming)

        def run() -> None:
            leaf, x = writable(inputs)
            require_tensor(y := answer(x), right.shape)
            got.extend([_functions_behind(y), y.detach().clone(), gradient_of(y, leaf, incoming)])

        without_faults(run)
        functions, output, grad = got
        hint = f"For an input of shape {tuple(inputs.shape)}, the values are wrong."
        require_close(output, right, hint)
        require_close(grad, right_grad, wrong_gradient or _gradient_hint(functions))
        return incoming, functions

    for shape in shapes:
        incoming, functions = compare(x := torch.randn(tuple(shape)))
        if incoming.numel() < 3:  # too few to have both signs
            compare(x, -incoming)
        if functions:
            in_other_layouts(compare, x, incoming)
            hint = wrong_gradient or _gradient_hint(functions)
            require(_passes_gradcheck(answer, reference, x), f"`gradcheck` fails. {hint}")


def _functions_behind(y: Tensor) -> list[str]:
    nodes = graph.behind(graph.roots_of((y,)))
    return [graph.node_name(node) for node in nodes if isinstance(node, BackwardCFunction)]


def _gradient_hint(functions: list[str]) -> str:
    why = "Autograd does not see what is done through `.data` or `detach`, or under `no_grad`."
    if functions:
        name = functions[0].removesuffix("Backward")
        why = f"`{name}.backward` must return the incoming gradient times the derivative."
    return f"The values are right and nothing is raised, but the gradient is wrong. {why}"


def _passes_gradcheck(answer: Layer, reference: Layer, x: Tensor) -> bool:
    """It applies if the answer computes in float64, and the reference passes it."""
    leaf = x.double().requires_grad_()

    def passes(layer: Layer) -> bool:
        is_small = leaf.numel() <= 8  # each element in turn, which also sends zeros back
        check = partial(torch.autograd.gradcheck, fast_mode=not is_small, raise_exception=False)
        return check(lambda leaf: layer(leaf.clone()), leaf)

    with contextlib.suppress(Exception):  # no exercise asks for float64
        if torch.allclose(answer(leaf.clone()), reference(leaf.clone()), 1e-12, 1e-12):
            return passes(answer) or not passes(reference)
    return True


def leaves_input_alone(answer: Layer) -> None:
    leaf, x = writable(torch.randn(8, 16))
    answer(x)
    require_close(x, leaf, "It is right, but it overwrites x, which the caller may still need.")


def in_place(
    layer: Layer, hint: str = "The result is a copy. Write into x, and return x."
) -> Layer:
    """The layer, with this rule at each call. It gives x, since the caller may go on with that."""

    def checked(x: Tensor) -> Tensor:
        memory = x.untyped_storage()
        require_tensor(y := layer(x), x.shape)
        pictures = {"the result": y, "x afterwards": x}
        if y.untyped_storage() is not memory or not y.is_set_to(x):
            raise Miss(hint, values(pictures))
        if y is not x and _functions_behind(y) != _functions_behind(x):
            hint_dirty = "Autograd does not know of the write. Call `ctx.mark_dirty(x)`."
            raise Miss(hint_dirty, values(pictures))
        return x

    return checked


def same_function_in_place(answer: Layer, reference: Layer, shapes: Shapes = _SHAPES) -> None:
    """The result is checked first, since wrong values matter more than a copy."""
    same_function(answer, reference, shapes)
    same_function(in_place(answer), reference, shapes[-1:])


def apply_of(answer: Any) -> Layer:
    is_function = isinstance(answer, type) and issubclass(answer, torch.autograd.Function)
    require(is_function, "Write a class that derives from `torch.autograd.Function`.")
    return lambda *args: answer.apply(*args)  # looked up at each call, so that `explain` sees it


def activation_then_dropout(
    layer: Layer, activation: Layer, p: float, inputs: Tensor, incoming: Tensor
) -> None:
    leaf, x = writable(inputs)
    require_tensor(y := layer(x), inputs.shape)
    right_leaf = inputs.clone().requires_grad_()
    activated, kept = activation(right_leaf), y.detach() != 0
    require(not kept[activated == 0].any(), "Negative inputs must come out as 0.")
    for sign, side in {"positive": activated > 0, "negative": activated < 0}.items():
        dropped = share(~kept[side]) if side.any() else p
        hint = f"With p = {p}, it drops about {dropped:.0%} of the {sign} values."
        require(abs(dropped - p) < CHANCE, hint)
    right = activated * kept / (1 - p)
    require_close(y, right, "A kept value must be the activation's result, times 1 / (1 − p).")
    (right_grad,) = torch.autograd.grad(right, right_leaf, incoming)
    hint = "Backward must apply forward's factors to the gradient, whatever its sign."
    require_close(gradient_of(y, leaf, incoming), right_grad, hint)


def draws_anew(layer: Layer, p: float) -> None:
    """A hit, with chance p, leaves a positive input at 0 or below. Two draws both hit with p²."""
    first, *later = (layer(writable(torch.rand(LARGE) + 1)[1]) <= 0 for _ in range(3))
    neighbours = [first.roll(step, dim) for dim in (0, 1) for step in (1, 2, 4)]
    rules = {"Draw a new mask in each call.": later, "Draw for each element alone.": neighbours}
    for hint, others in rules.items():
        for other in others:
            picture = values({"one draw": first, "another": other})
            require(abs(share(first & other) - p * p) < CHANCE, hint, picture)


def behaves_like_a_builtin(layer: Layer, other: Layer | None = None) -> None:
    """What a larger graph asks of a backward that is right alone. `other` has other settings."""
    leaf, x = writable(inputs := torch.randn(LARGE))
    backward = partial(gradient_of, y := layer(x), leaf)
    right: Any = backward(incoming_for(LARGE))

    def still_right(hint: str, may_refuse: bool = False) -> None:
        try:
            require_close(backward(incoming_for(LARGE)), right, hint)
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            require(may_refuse, hint, "PyTorch's version check raised.")

    still_right("A second backward fails or differs. Leave what forward saved as it is.")
    (other or layer)(writable(-inputs)[1])
    still_right("A later call changes this call's backward. Keep each call's state on its `ctx`.")
    y.detach().neg_()
    still_right(
        "A later write to the output makes the gradient wrong, with no error. "
        "Keep tensors with `ctx.save_for_backward`, which checks their versions.",
        may_refuse=True,
    )
    leaf, x = writable(inputs)
    without_faults(lambda: torch.autograd.grad(layer(x), leaf, incoming_for(LARGE)))


def share(mask: Tensor) -> float:
    return float(mask.float().mean())
