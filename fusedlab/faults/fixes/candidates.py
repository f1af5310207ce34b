"""The edits that might mend a finding, the smallest and likeliest first. None is proved yet."""

import ast
from collections.abc import Iterator

from fusedlab.faults.data import Cause, Finding
from fusedlab.faults.fixes.edits import Site
from fusedlab.faults.fixes.reading import operands
from fusedlab.faults.fixes.source import Edit
from fusedlab.observe.places import Owner, Place, SourceLine, owner_of

# Here a snapshot of the save is what the author meant. After an optimizer step it is not.
MECHANICAL = {
    Cause.ACTIVATION_THEN_DROPOUT,
    Cause.AUGMENTED_ASSIGNMENT,
    Cause.DATA,
    Cause.GRADIENT_ACCUMULATION,
    Cause.INPLACE_FLAG,
    Cause.INPLACE_METHOD,
    Cause.ITEM_ASSIGNMENT,
    Cause.OUTSIDE_PYTORCH,
    Cause.RUNNING_STATISTICS,
    Cause.SAME_CALL,
    Cause.UNSEEN_WRITE,
    Cause.WRITE,
    Cause.WRITE_IN_BACKWARD,
}
_CALLERS = 2  # how far out from a shared helper an edit is looked for


def candidates(finding: Finding, writer_built_at: Place | None) -> list[Edit]:
    """`writer_built_at` is where the module that wrote was given `inplace=True`."""
    writes, saves = _sites(finding.written_at), _sites(finding.saved_at)
    edits = [site.flag_off() for site in _sites(writer_built_at)]
    edits.sort(key=_replaces_a_setting)
    if finding.cause is Cause.AUGMENTED_ASSIGNMENT:
        edits += [site.item_out_of_place() for site in writes[:1]]
    edits += [site.out_of_place() for site in writes[:1] if not site.writes_attribute()]
    edits += _copies_at_save(saves[:1], finding)
    for alias in reversed(finding.aliases):
        method = "copy" if alias.op == "numpy" else "clone"
        edits += [site.copy_of(site.node, method) for site in _sites(alias.place)[:1]]
    # Last, since others may hold the tensor that an attribute names, as a state dict does.
    edits += [site.out_of_place() for site in writes[:1]]
    edits += _copies_at_write(writes)
    edits += _copies_at_save(saves[1:], finding)
    return [edit for edit in dict.fromkeys(edits) if edit]


def _replaces_a_setting(edit: Edit | None) -> bool:
    """An `inplace=flag` is better left alone, if a caller's `True` can be changed."""
    return edit is not None and edit.source.between(*edit.splices[0][:2]) != "True"


def _sites(place: Place | None) -> list[Site]:
    """The user's own lines that led here, innermost first. An installed package is never edited."""
    lines: tuple[SourceLine, ...] = (place, *place.callers[:_CALLERS]) if place else ()
    sites = (Site.at(line) for line in lines if owner_of(line.file) is Owner.USER)
    return [site for site in sites if site]


def _copies_at_save(sites: list[Site], finding: Finding) -> Iterator[Edit | None]:
    written = finding.written_at.source if finding.written_at else ""
    for site in sites:
        inputs = operands(site.source, site.node)
        inputs.sort(key=lambda node: ast.unparse(_whole(node)) not in written)
        is_output = (finding.slot or "").startswith(("result", "output"))
        yield from map(site.copy_of, [site.node, *inputs] if is_output else [*inputs, site.node])


def _copies_at_write(sites: list[Site]) -> Iterator[Edit | None]:
    for site in sites:
        match site.node, site.statement:
            case ast.Call() as call, ast.Expr():
                targets = [each.value for each in call.keywords if each.arg == "out"]
                targets = targets or operands(site.source, call)
                yield from (site.copy_first(_whole(target)) for target in targets)
            case ast.Call() as call, _:
                yield from map(site.copy_of, operands(site.source, call))
            case _, ast.Assign(targets=[target]) | ast.AugAssign(target=target):
                yield site.copy_first(_whole(target))


def _whole(node: ast.expr) -> ast.expr:
    """The `x` of `x[0][1]`."""
    return _whole(node.value) if isinstance(node, ast.Subscript) else node
