"""Parent selection, and survivor selection with DEAP's NSGA-II (Deb et al. 2002)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from deap import base, tools

from evowire.search.objectives import DEFAULT_OBJECTIVE_NAMES, DISTILLED_ERROR, to_objective_points
from evowire.search.state import Candidate, State

# The α of α-domination. A trade-off is non-dominated only if one error decreases by at least a
# third of the increase of the other.
_DOMINATION_ALPHA = 0.25
# A survivor that is much larger than the one with the lowest penalized error only overfits. Those
# within this size ratio and margin (in synapses) get this weight in the mating pool instead of 1.
_MAX_SIZE_RATIO = 1.5
_SIZE_MARGIN = 8
_GENERALIZING_WEIGHT = 4
# In this range of synapses, evaluation is cheap and topology matters most, so the weight doubles.
_SMALL_SIZE_RANGE = (5, 40)
# The weight is multiplied by this if no survivor of at most the same size has a lower product of
# train and test error. Other survivors' offspring improve the front less than half as often.
_NONDOMINATED_WEIGHT = 3


@dataclass
class _Individual:
    candidate: Candidate
    fitness: Any


@cache
def _create_fitness_class(objective_count: int) -> Any:
    return type("Fitness", (base.Fitness,), {"weights": (-1.0,) * objective_count})


def _blend_errors(points: np.ndarray, objectives: Sequence[str]) -> np.ndarray:
    """Replace each error in `points` by a weighted mean of the train and test errors.

    `points` has shape (candidates, objectives), and is modified in place and returned. It is
    unchanged unless `objectives` has both errors. This α-domination (Ikeda et al. 2001) removes
    networks that overfit the train rows, or have a low test error by chance.
    """
    if {"train_error", "test_error"} <= set(objectives):
        error_indices = [objectives.index("train_error"), objectives.index("test_error")]
        points[:, error_indices] += _DOMINATION_ALPHA * (
            points[:, error_indices[::-1]] - points[:, error_indices]
        )
    return points


def select_survivors(
    candidates: Sequence[Candidate], objectives: Sequence[str], count: int
) -> tuple[Candidate, ...]:
    """Return the best `count` of `candidates`, by non-domination rank and crowding distance.

    Of candidates with equal `objectives`, only the first is kept, so fewer may be returned.
    """
    scores = [candidate.scores for candidate in candidates]
    if {"train_error", "test_error"} <= set(objectives):
        scores = [
            candidate_scores
            | {
                "train_error": candidate_scores.get(
                    DISTILLED_ERROR, candidate_scores["train_error"]
                )
            }
            for candidate_scores in scores
        ]
    points = _blend_errors(to_objective_points(scores, objectives), objectives)
    # Each duplicate of a boundary point would get an infinite crowding distance. Keep the oldest.
    candidates_by_point: dict[tuple[float, ...], Candidate] = {}
    for point, candidate in zip(points.tolist(), candidates, strict=True):
        candidates_by_point.setdefault(tuple(point), candidate)
    if len(objectives) == 1:
        return tuple(candidates_by_point[point] for point in sorted(candidates_by_point)[:count])
    fitness_class = _create_fitness_class(len(objectives))
    individuals = [
        _Individual(candidate, fitness_class(point))
        for point, candidate in candidates_by_point.items()
    ]
    return tuple(survivor.candidate for survivor in tools.selNSGA2(individuals, count, nd="log"))


def build_mating_pool(state: State, objectives: Sequence[str]) -> list[Candidate]:
    """Return the population of `state`, with each candidate repeated by its selection weight."""
    sizes = np.array([candidate.scores["synapses"] for candidate in state.population])
    errors = np.array([candidate.scores["test_error"] for candidate in state.population])
    if not len(sizes):
        return []
    best_size = sizes[state.compute_penalized_error(sizes, errors).argmin()]
    max_size = _MAX_SIZE_RATIO * best_size + _SIZE_MARGIN
    weights = np.where(sizes <= max_size, _GENERALIZING_WEIGHT, 1)
    min_small_size, max_small_size = _SMALL_SIZE_RANGE
    weights[(sizes > min_small_size) & (sizes <= max_small_size)] *= 2
    if set(objectives) == DEFAULT_OBJECTIVE_NAMES:
        products = errors * [candidate.scores["train_error"] for candidate in state.population]
        dominance_matrix = (sizes <= sizes[:, None]) & (products < products[:, None])
        weights[~dominance_matrix.any(axis=1)] *= _NONDOMINATED_WEIGHT
    weights[state.is_student_size(sizes)] = 1  # One student's offspring costs as much as dozens.
    mating_pool = []
    for candidate, weight in zip(state.population, weights.tolist(), strict=True):
        mating_pool.extend([candidate] * weight)
    return mating_pool


def run_tournaments(
    mating_pool: Sequence[Candidate], count: int, rng: np.random.Generator
) -> list[Candidate]:
    """Return the winners of `count` binary tournaments in `mating_pool`, sampled with `rng`.

    The candidate of the later generation wins, since an older one has already been mutated often.
    Non-domination rank is not used, since nearly all survivors have rank 1. Crowding distance is
    not used, since it favours the smallest networks, which converge early.
    """
    index_pairs = rng.integers(len(mating_pool), size=(count, 2)).tolist()
    return [
        max(mating_pool[i], mating_pool[j], key=lambda candidate: candidate.generation)
        for i, j in index_pairs
    ]
