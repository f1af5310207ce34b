"""Which repairs suit a loss that leads into an old graph. Only its author knows which is meant."""

from fusedlab.faults.data import Carrier, Choice, Kind
from fusedlab.faults.repairs import MAX_NAMED, Repairs, is_a_cache
from fusedlab.faults.stale import Survey, line_to_repeat
from fusedlab.observe.places import Place


def carriers_of(survey: Survey) -> tuple[Carrier, ...]:
    found: dict[object, Carrier] = {}
    for made, used, variable, *_ in survey.links[:MAX_NAMED]:
        name, made_at = variable and variable.name, made.place
        if variable and (line := line_to_repeat(made_at, variable.line)):
            made_at = Place.of(line)
        used_at = used and (Place.of(variable.line) if variable else used.place)
        found.setdefault(name or made_at, Carrier(name, made_at, used_at))
    return tuple(found.values())


def choices_for(survey: Survey, kind: Kind) -> tuple[Choice, ...]:
    """The likeliest first."""
    repairs = Repairs(survey)
    if any(link.is_recurrent for link in survey.links):
        return _for_a_state(survey, repairs)
    fork = survey.fork or survey  # a detach can go where the losses part
    at_fork, choices = Repairs(fork), [repairs.forward_again()]
    is_detach_first = _wants_a_detach(fork, at_fork)
    if fork.afresh:  # or a detached loss would train nothing
        choices.insert(0 if is_detach_first else 1, at_fork.detach())
    if kind is Kind.FREED and not survey.old.keys() & survey.steps.keys():
        # Where each loss has a network of its own to train, their gradients should not add up.
        is_divided = not repairs.repeats and fork.shares_a_whole_network
        reached = fork.earlier_weights
        has_others = reached > fork.old.keys() and reached >= fork.afresh.keys()
        earlier = at_fork.detach_earlier() if fork.steps or has_others else []
        retain = repairs.retain_graph()
        if earlier and (fork.steps or is_divided):
            return *earlier, *choices, retain
        if survey.steps or (is_divided and is_detach_first):
            return *choices, retain, *earlier
        choices.insert(1 if repairs.outlasts_a_step else 0, retain)
        choices += earlier
    elif not repairs.repeats and (steps := repairs.movable_steps()):
        if survey.follows_a_backward and not repairs.unstepped:
            choices.append(repairs.one_backward())
        elif kind is not Kind.FREED:
            choices.append(repairs.step_last(steps))
    return tuple(choices)


def _for_a_state(survey: Survey, repairs: Repairs) -> tuple[Choice, ...]:
    if any(map(is_a_cache, survey.links)):
        return (repairs.detach(),)  # its next write would spoil a backward that waits
    # As an encoder's output does, beside a decoder's state.
    is_needed = not all(link.is_recurrent for link in survey.links)
    if is_needed and survey.lost.keys() & survey.steps.keys():
        return repairs.one_backward(), repairs.detach()
    return *repairs.start_afresh(), repairs.detach(), repairs.one_backward()


def _wants_a_detach(survey: Survey, repairs: Repairs) -> bool:
    repeats = repairs.repeats
    if not survey.afresh or all(link.is_a_term for link in survey.links):
        return False
    if survey.comes_from_inputs and repairs.lines_to_run_again():
        return False
    # A loop has stepped, and left these weights alone: nobody trains them.
    is_target = repeats and not survey.lost.keys() & survey.steps.keys()
    if (survey.steps and (not survey.lost or is_target)) or survey.is_for_another_network:
        return True
    # The earlier loss trained that network alone, as a critic's does, and this one has its own.
    is_a_critic = not repeats and survey.earlier_weights == survey.old.keys() == survey.lost.keys()
    return is_a_critic and survey.shares_a_whole_network
