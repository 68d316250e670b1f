"""The generation loop: parent selection, variation, evaluation and survivor selection."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from evowire.errors import EvoWireError
from evowire.network.base import Network
from evowire.search import front
from evowire.search.objectives import DISTILLED_LOSS, TRAIN_LOSS, to_objective_points
from evowire.search.selection import build_mating_pool, run_tournaments, select_survivors
from evowire.search.state import Candidate, State, compute_size_error_front, to_front_history_entry


@dataclass(frozen=True)
class OffspringSpec:
    """The inputs for generating one offspring.

    Its random stream depends only on the seed, the generation and `offspring_index`.
    """

    offspring_index: int
    seed_prefix: tuple[int, int]  # The seed and the generation.
    parents: tuple[Candidate, ...]  # Empty in the first generation.
    front_points: np.ndarray  # Shape (front size, objectives), for dominance checks.
    population_losses: np.ndarray  # Shape (population, 3): synapses, train loss, distilled loss.

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng([*self.seed_prefix, self.offspring_index])


@dataclass(frozen=True)
class Offspring:
    network: Network
    scores: dict[str, float]
    is_law: bool = False
    is_pinned: bool = False


@dataclass(frozen=True)
class EvaluationFailure:
    reason: str


# Returns an outcome for each spec, or None if it was not started by the deadline (Unix time).
EvaluateGeneration = Callable[
    [Sequence[OffspringSpec], float], Sequence[Offspring | EvaluationFailure | None]
]


def iter_generations(
    state: State,
    evaluate_generation: EvaluateGeneration,
    objectives: Sequence[str],
    population_size: int,
    seed: int,
    time_limit_seconds: float = np.inf,
) -> Iterator[State]:
    """Yield the state after each generation, from `state` until `time_limit_seconds` elapse.

    An incomplete generation is discarded, unless the front is still empty.
    """
    deadline = time.time() + time_limit_seconds
    start_time = time.perf_counter() - state.seconds
    while True:
        specs = _build_offspring_specs(state, objectives, population_size, seed)
        outcomes = evaluate_generation(specs, deadline)
        if None in outcomes and state.front:
            return
        state = _advance_generation(state, outcomes, objectives, population_size)
        state = _record_history(state, objectives, time.perf_counter() - start_time)
        yield state


def _build_offspring_specs(
    state: State, objectives: Sequence[str], population_size: int, seed: int
) -> list[OffspringSpec]:
    """Select the parents of the next generation, and return `population_size` specs."""
    front_points = to_objective_points((candidate.scores for candidate in state.front), objectives)
    population_losses = np.array(
        [_get_size_and_losses(candidate) for candidate in state.population]
    )
    seed_prefix = (seed, state.generation)
    parent_pairs: list[tuple[Candidate, ...]] = [()] * population_size
    if mating_pool := build_mating_pool(state, objectives):
        rng = np.random.default_rng([*seed_prefix, population_size])
        parents = run_tournaments(mating_pool, population_size, rng)
        mates = run_tournaments(mating_pool, population_size, rng)
        parent_pairs = list(zip(parents, mates, strict=True))
        # The largest parents come first, so that the slowest evaluation does not start last.
        parent_pairs.sort(key=lambda pair: -pair[0].scores["synapses"])
    return [
        OffspringSpec(offspring_index, seed_prefix, pair, front_points, population_losses)
        for offspring_index, pair in enumerate(parent_pairs)
    ]


def _get_size_and_losses(candidate: Candidate) -> list[float]:
    return [candidate.scores.get(name, np.inf) for name in ("synapses", TRAIN_LOSS, DISTILLED_LOSS)]


def _advance_generation(
    state: State,
    outcomes: Sequence[Offspring | EvaluationFailure | None],
    objectives: Sequence[str],
    population_size: int,
) -> State:
    """Return the next state, with the offspring in `outcomes` merged into population and front.

    Raise EvoWireError if `outcomes` contains no offspring and the front is empty.
    """
    generation = state.generation + 1
    failures = [outcome for outcome in outcomes if isinstance(outcome, EvaluationFailure)]
    offspring = [
        Candidate(
            state.generation * population_size + offspring_index,
            generation,
            outcome.network,
            outcome.scores,
            outcome.is_law,
            outcome.is_pinned,
        )
        for offspring_index, outcome in enumerate(outcomes)
        if isinstance(outcome, Offspring)
    ]
    if not offspring and not state.front:
        raise EvoWireError(
            f"All {len(failures)} networks of the first generation failed ({failures[0].reason}). "
            "Try other activations, a lower learning rate, or a larger population."
        )
    # Variation would only undo a law's snapping, so it joins the front alone.
    trainable_offspring = [child for child in offspring if not child.is_law]
    return replace(
        state,
        generation=generation,
        population=select_survivors(
            [*state.population, *trainable_offspring], objectives, population_size
        ),
        front=front.update_front(state.front, offspring, objectives),
        evaluations=state.evaluations + len(offspring) + len(failures),
        failures=state.failures + len(failures),
    )


def _record_history(state: State, objectives: Sequence[str], seconds: float) -> State:
    """Return a copy of `state` with its generation appended to `history` and `front_history`.

    `seconds` is the total search time. Missing `objectives` are added to `reference_point`.
    """
    reference_point = dict(state.reference_point)
    for name in objectives:
        if name not in reference_point:
            # A user-defined objective's reference is 10% past the first generation's worst score.
            worst_score = max(candidate.scores[name] for candidate in state.population)
            reference_point[name] = worst_score + (abs(worst_score) or 1.0) / 10
    new_entries = [
        to_front_history_entry(candidate)
        for candidate in compute_size_error_front(state.front)
        if candidate.generation == state.generation
    ]
    hypervolume = front.compute_hypervolume(state.front, objectives, reference_point)
    history = (
        *state.history,
        (state.generation, state.evaluations, seconds, hypervolume, state.failures),
    )
    return replace(
        state,
        seconds=seconds,
        reference_point=reference_point,
        front_history=(*state.front_history, *new_entries),
        history=history,
    )
