"""What a reader would call a storage: the variable that holds it, wherever there is one."""

import ast
from typing import NamedTuple

from torch import Tensor, nn

from fusedlab.observe import internals
from fusedlab.observe.calls import Op
from fusedlab.observe.places import Place, attribute_name
from fusedlab.observe.syntax import assigned_name, callee_at, node_at
from fusedlab.observe.variables import variable_name

_LONGEST_EXPRESSION = 24


class Label(NamedTuple):
    text: str
    is_final: bool = True  # if not, a variable's name may replace it later


def label_for(
    tensor: Tensor, op: str, place: Place | None, made_by: tuple[str, Place | None] | None
) -> Label:
    """Choose a name for the storage of a tensor that `op` is using at `place`."""
    base = internals.base_of(tensor)
    is_parameter = isinstance(base, nn.Parameter)
    may_be_member = place and place.module and (is_parameter or not base.requires_grad)
    if place and may_be_member and (attribute := attribute_name(base)):
        return Label(f"{_short_path(place)}.{attribute}")
    # A weight is first seen as it is initialised. Its module will name it, when that runs.
    is_final = not (is_parameter and op.endswith("_") and place and not place.module)
    maker, made_at = made_by or (None, None)
    if made_at and made_at.in_optimizer:  # the line says "step", and nothing of this tensor
        made_at = None
    if made_at and (name := assigned_name(made_at, *made_at.callers)):
        is_direct = (maker or "") in (callee_at(made_at) or maker or "")
        if is_parameter or is_direct or not _is_in_submodule(made_at):
            return Label(name, is_final)
    if name := variable_name(base):
        return Label(name, is_final)
    if is_parameter:
        return Label("parameter", is_final)
    if made_at and _is_in_submodule(made_at):
        return Label(f"{_short_path(made_at)} output")
    node = node_at(made_at)
    if maker == Op.GRAD and not isinstance(node, ast.Attribute):
        return Label("a gradient", is_final=False)
    if isinstance(node, ast.expr) and len(text := ast.unparse(node)) <= _LONGEST_EXPRESSION:
        return Label(text, is_final=False)
    what = f"result of {maker.strip('_').removesuffix('.apply')}" if maker else f"operand of {op}"
    return Label(what, is_final=False)


def _is_in_submodule(place: Place) -> bool:
    return "(" in (place.module or "")


def _short_path(place: Place) -> str:
    """A module's short name, such as "features.2", or "Linear.0" if its path is only a number."""
    path = (place.module or "").partition(" ")[0]
    inner = path.partition(".")[2]
    return inner if inner[:1].isalpha() else path
