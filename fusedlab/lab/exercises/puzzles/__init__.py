"""The checks of lesson 12, with their points. The puzzles' text is in the assignment."""

from fusedlab.lab.exercises.grading import Check
from fusedlab.lab.exercises.puzzles import holding, predicting, writing

_PUZZLES: dict[str, tuple[int, Check]] = {
    "no new tensor": (1, writing.no_new_tensor),
    "one clone": (1, writing.one_clone),
    "the diagonal": (1, writing.the_diagonal),
    "a step by hand": (1, writing.a_step_by_hand),
    "predict the version": (2, predicting.the_version),
    "predict the error": (2, predicting.the_error),
    "no clone": (2, writing.no_clone),
    "sum and difference": (2, writing.sum_and_difference),
    "the smallest copy": (3, writing.the_smallest_copy),
    "the silent fault": (3, writing.the_silent_fault),
    "two losses": (3, writing.two_losses),
    "only the output": (3, holding.only_the_output),
    "one bit": (4, holding.one_bit),
    "no bit": (4, holding.no_bit),
    "eight sines": (4, holding.eight_sines),
    "run it backwards": (4, holding.run_it_backwards),
}
POINTS = {name: points for name, (points, _) in _PUZZLES.items()}
CHECKS = {name: check for name, (_, check) in _PUZZLES.items()}
