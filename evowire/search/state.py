"""The state of the search between two generations, which is also what a checkpoint stores."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from evowire.network.base import Network

# Selection among thousands of networks biases the test error downwards, more so for larger ones.
# These coefficients are in units of one test row's mean loss, fitted on unseen rows of 36 tables.
_LOG_BIAS_COEFFICIENT = 2.0
_SQRT_BIAS_COEFFICIENT = 4.0
# Selection needs about this many evaluations to fit one synapse to the test rows.
_EVALUATIONS_PER_SYNAPSE = 4
# A student is selected among few networks, so its bias is that of this many fitted synapses.
_FITTED_STUDENT_SYNAPSES = 50
LAW_TOLERANCE = 0.01  # A law is preferred to a network whose error is lower by up to this fraction.


@dataclass(frozen=True, eq=False)
class Candidate:
    id: int
    generation: int
    network: Network
    scores: dict[str, float]
    is_law: bool = False  # A law stays on the front, and is no parent.
    is_pinned: bool = False  # It was not selected on the test rows, and stays on the front.


@dataclass(frozen=True)
class State:
    generation: int = 0
    population: tuple[Candidate, ...] = ()
    front: tuple[Candidate, ...] = ()
    evaluations: int = 0
    failures: int = 0
    seconds: float = 0.0
    reference_point: dict[str, float] = field(default_factory=dict)  # For the hypervolume.
    history: tuple[tuple[int, int, float, float, int], ...] = ()  # Rows of HISTORY_COLUMNS.
    # (generation, synapses, test_error) of each network that joined the size and test error front.
    front_history: tuple[tuple[int, int, float], ...] = ()
    row_sensitivity: float = 0.0  # The relative change in test error from one row's mean loss.
    max_grown_synapses: int | None = None  # As in `Settings`. Larger networks count as students.
    # The generation that students joined, 0 if the teacher was not ahead, or None if undecided.
    student_generation: int | None = None
    user_error_name: str | None = None  # A user's objective that replaces test_error in picks.

    @property
    def constant_error(self) -> float:
        """The test error of a constant prediction, which is half of the reference point's."""
        return self.reference_point.get("test_error", 0.0) / 2

    def is_student_size(self, synapses: Any) -> Any:
        return np.greater(synapses, self.max_grown_synapses or np.inf)

    def compute_penalized_error(self, synapses: Any, test_error: Any) -> Any:
        """Return `test_error` multiplied by a selection bias factor that grows with `synapses`.

        The factor is at least 1. The arguments are scalars or arrays that broadcast together.
        """
        fitted_synapses = np.minimum(synapses, self.evaluations / _EVALUATIONS_PER_SYNAPSE)
        fitted_synapses = np.where(
            self.is_student_size(synapses), _FITTED_STUDENT_SYNAPSES, fitted_synapses
        )
        log_term = _LOG_BIAS_COEFFICIENT * np.log(synapses)
        sqrt_term = _SQRT_BIAS_COEFFICIENT * np.sqrt(fitted_synapses)
        return test_error * np.exp((log_term + sqrt_term) * self.row_sensitivity)

    def compute_min_penalized_error(self, candidates: Sequence[Candidate]) -> float:
        sizes, errors = np.transpose(
            [(member.scores["synapses"], member.scores["test_error"]) for member in candidates]
        )
        return float(self.compute_penalized_error(sizes, errors).min())

    def find_best_law(self, candidates: Sequence[Candidate]) -> Candidate | None:
        """Return the law among `candidates` if no other is clearly better on the test rows.

        A law was not selected on those rows, so its error has no penalty.
        """
        law = next((candidate for candidate in candidates if candidate.is_law), None)
        max_error = (1 + LAW_TOLERANCE) * self.compute_min_penalized_error(candidates) if law else 0
        return law if law and law.scores["test_error"] <= max_error else None


HISTORY_COLUMNS = ("generation", "evaluations", "seconds", "hypervolume", "failures")


def compute_size_error_front(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return the `candidates` that are non-dominated in synapses and test error, smallest first."""
    front: list[Candidate] = []
    for candidate in sorted(
        candidates,
        key=lambda candidate: (candidate.scores["synapses"], candidate.scores["test_error"]),
    ):
        if not front or candidate.scores["test_error"] < front[-1].scores["test_error"]:
            front.append(candidate)
    return front


def to_front_history_entry(candidate: Candidate) -> tuple[int, int, float]:
    return candidate.generation, int(candidate.scores["synapses"]), candidate.scores["test_error"]
