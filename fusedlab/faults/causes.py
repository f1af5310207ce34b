"""The cause of a fault, where the write itself shows it."""

import ast
import re

from fusedlab.faults.data import Alias, Cause, Finding, Kind
from fusedlab.observe.calls import Op
from fusedlab.observe.graph import CTX
from fusedlab.observe.syntax import node_at

_BY_OP: dict[str, Cause] = {
    Op.BACKWARD: Cause.GRADIENT_ACCUMULATION,
    Op.BROADCAST: Cause.BUFFER_BROADCAST,
    Op.OUTSIDE: Cause.OUTSIDE_PYTORCH,
    Op.UNSEEN: Cause.UNSEEN_WRITE,
    "batch_norm": Cause.RUNNING_STATISTICS,
}
_DROPOUTS = ("dropout", "dropout_", "dropout1d", "dropout2d", "dropout3d")
_FUSABLE_NODE = re.compile(r"(Relu|LeakyRelu|Elu|Sigmoid|Tanh)Backward")
_TAKES_INPLACE = re.compile(r"elu|dropout|silu|mish|hard|threshold")


def cause_of_write(finding: Finding, aliases: tuple[Alias, ...]) -> Cause:
    """`aliases` made the tensor that was written."""
    op, place = finding.written_by or "", finding.written_at and finding.written_at.innermost
    if op in _BY_OP:
        return _BY_OP[op]
    through_data = op == Op.SET_DATA or any(alias.op == Op.DATA for alias in finding.aliases)
    if through_data and finding.kind is Kind.SILENT:
        return Cause.DATA
    if (finding.slot or "").startswith(CTX):
        return Cause.CTX_ATTRIBUTE
    if place and place.function == "backward":
        return Cause.WRITE_IN_BACKWARD
    if op in _DROPOUTS and _FUSABLE_NODE.match(finding.node or ""):
        return Cause.ACTIVATION_THEN_DROPOUT
    if op == Op.SET_ITEM:
        return Cause.ITEM_ASSIGNMENT
    match node_at(place):
        case ast.AugAssign(target=ast.Subscript() as target):
            made = (node_at(alias.place and alias.place.innermost) for alias in aliases)
            is_slice = any(node and ast.dump(node) == ast.dump(target) for node in made)
            return Cause.ITEM_ASSIGNMENT if is_slice else Cause.AUGMENTED_ASSIGNMENT  # in a list
        case ast.AugAssign():
            return Cause.AUGMENTED_ASSIGNMENT
        case ast.Call(func=ast.Attribute(attr=method)) if method == op and op.endswith("_"):
            return Cause.INPLACE_METHOD
    return Cause.INPLACE_FLAG if _TAKES_INPLACE.search(op) else Cause.WRITE
