"""The differences between evowire's selection and standard NSGA-II."""

from collections import Counter

import numpy as np
import pytest

from evowire.search.objectives import DISTILLED_ERROR
from evowire.search.selection import run_tournaments, select_survivors
from evowire.search.state import Candidate

ERROR_OBJECTIVES = ("train_error", "test_error")


def select_survivor_ids(survivor_count, *score_rows):
    """Return the set of indices in `score_rows` that `select_survivors` keeps.

    Each row is (train error, test error), optionally followed by the distilled error.
    """
    candidates = []
    for index, errors in enumerate(score_rows):
        scores = dict(zip((*ERROR_OBJECTIVES, DISTILLED_ERROR), errors, strict=False))
        candidates.append(Candidate(index, 1, None, scores))
    return {
        candidate.id for candidate in select_survivors(candidates, ERROR_OBJECTIVES, survivor_count)
    }


def test_binary_tournament_selects_later_generation():
    population = [Candidate(index, index, None, {"test_error": index}) for index in range(4)]
    rng = np.random.default_rng(0)
    win_counts = Counter(winner.id for winner in run_tournaments(population, 8000, rng))
    assert [win_counts[index] / 8000 for index in range(4)] == pytest.approx(
        np.array([1, 3, 5, 7]) / 16, abs=0.02
    )


def test_alpha_domination_rejects_unbalanced_error_tradeoffs():
    """Pareto dominance with crowding distance would keep the two boundary points."""
    assert select_survivor_ids(2, (0.9, 5.0), (1.0, 1.0), (1.2, 0.85)) == {1, 2}
    assert select_survivor_ids(2, (0.2, 2.0), (1.0, 1.0), (1.2, 0.85)) == {0, 2}


def test_distilled_error_replaces_train_error_in_selection():
    assert select_survivor_ids(1, (0.01, 1.1), (1.0, 1.0)) == {0}
    assert select_survivor_ids(1, (0.01, 1.1, 1.5), (1.0, 1.0, 1.0)) == {1}


def test_duplicate_points_yield_one_survivor():
    assert select_survivor_ids(3, (1.0, 2.0), (1.0, 2.0), (1.0, 2.0), (2.0, 1.0), (3.0, 3.0)) == {
        0,
        3,
        4,
    }
