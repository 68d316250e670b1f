from itertools import islice
from operator import itemgetter

import numpy as np
import pytest

import evowire
from evowire.search import front
from evowire.search.loop import EvaluationFailure, Offspring, iter_generations
from evowire.search.state import Candidate, State, compute_size_error_front


def evaluate_zdt1(specs, deadline):
    """Evaluate `specs` on ZDT1 (Zitzler, Deb and Thiele), whose Pareto front is f2 = 1 - √f1."""
    outcomes = []
    for spec in specs:
        rng = spec.rng
        x = rng.random(8)
        if spec.parents:
            x = np.where(x < 0.8, *(parent.network for parent in spec.parents))
            x = np.clip(x + rng.normal(0, 0.1, 8) * (rng.random(8) < 0.25), 0, 1)
        g = 1 + 9 * x[1:].mean()
        scores = {"f1": x[0], "f2": g * (1 - np.sqrt(x[0] / g))}
        outcomes.append(Offspring(x, scores | {"synapses": 1, "test_error": 1.0}))
    return outcomes


def run_generations(generation_count, evaluate_generation, objectives=("f1", "f2"), state=None):
    states = iter_generations(state or State(), evaluate_generation, objectives, 40, seed=0)
    *_, final_state = islice(states, generation_count)
    return final_state


def test_loop_converges_to_zdt1_front_and_covers_it():
    state = run_generations(120, evaluate_zdt1)
    f1, f2 = np.array(
        sorted((candidate.scores["f1"], candidate.scores["f2"]) for candidate in state.front)
    ).T
    assert np.abs(f2 - (1 - np.sqrt(f1))).max() < 0.01
    assert np.diff([0, *f1, 1]).max() < 0.08
    assert front.compute_hypervolume(
        state.front, ("f1", "f2"), {"f1": 1, "f2": 1}
    ) == pytest.approx(2 / 3, abs=0.015)


def test_single_objective_front_has_one_candidate():
    (best_candidate,) = run_generations(120, evaluate_zdt1, ("f2",)).front
    assert best_candidate.scores["f2"] < 0.01


def test_generation_depends_only_on_previous_state():
    uninterrupted_state = run_generations(10, evaluate_zdt1)
    resumed_state = run_generations(6, evaluate_zdt1, state=run_generations(4, evaluate_zdt1))
    assert [(candidate.id, candidate.scores) for candidate in uninterrupted_state.population] == [
        (candidate.id, candidate.scores) for candidate in resumed_state.population
    ]


def test_failures_are_counted_and_excluded_from_population():
    def evaluate_with_half_failing(specs, deadline):
        return [
            EvaluationFailure("no") if index % 2 else offspring
            for index, offspring in enumerate(evaluate_zdt1(specs, deadline))
        ]

    state = run_generations(5, evaluate_with_half_failing)
    assert (state.evaluations, state.failures) == (200, 100)
    assert all(candidate.id % 2 == 0 for candidate in state.population + state.front)


def test_first_generation_without_successes_raises_error():
    with pytest.raises(evowire.EvoWireError, match=r"All 40 networks.*boom"):
        run_generations(1, lambda specs, deadline: [EvaluationFailure("boom")] * len(specs))


def test_incomplete_generation_is_discarded_unless_first():
    def evaluate_first_three(specs, deadline):
        return [*evaluate_zdt1(specs[:3], deadline), *[None] * (len(specs) - 3)]

    assert [
        (state.generation, state.evaluations)
        for state in iter_generations(State(), evaluate_first_three, ("f1", "f2"), 40, 0)
    ] == [(1, 3)]


@pytest.mark.parametrize("seed", range(5))
def test_front_pruning_preserves_size_error_front(seed):
    rng = np.random.default_rng(seed)
    objectives = ("train_error", "test_error", "synapses")
    sizes = rng.integers(1, 40, 3000)
    error_ratios = rng.lognormal(0, 0.5, 3000)
    candidates = []
    for index, (size, ratio) in enumerate(zip(sizes, error_ratios, strict=True)):
        scores = {
            "train_error": ratio / size,
            "test_error": 1 / (ratio * size),
            "synapses": int(size),
        }
        candidates.append(Candidate(index, 1, None, scores))
    pruned_front = ()
    for start in range(0, 3000, 100):
        pruned_front = front.update_front(pruned_front, candidates[start : start + 100], objectives)
    assert compute_size_error_front(pruned_front) == compute_size_error_front(candidates)
    assert len(pruned_front) <= front.MAX_FRONT_SIZE + len(compute_size_error_front(pruned_front))
    points = np.array([itemgetter(*objectives)(candidate.scores) for candidate in pruned_front])
    assert ((points[:, None] <= points).all(axis=2).sum(axis=0) == 1).all()
