"""Variation, training, scoring and verification of one offspring. This runs on the workers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from evowire.errors import InputError
from evowire.genomes.hard_steps import harden_steps, has_hard_steps, soften_steps
from evowire.genomes.search_space import SearchSpace
from evowire.integer.costs import COST_NAMES
from evowire.network.base import Network
from evowire.network.graph import FeedforwardNetwork
from evowire.search.loop import EvaluationFailure, Offspring, OffspringSpec
from evowire.search.objectives import (
    DEFAULT_OBJECTIVE_NAMES,
    DISTILLED_ERROR,
    DISTILLED_LOSS,
    TEST_LOSS,
    TRAIN_LOSS,
    to_objective_points,
)
from evowire.search.scorer import Scorer
from evowire.search.state import Candidate
from evowire.training.distillation import Distillation
from evowire.training.input_traits import InputTraits
from evowire.training.linear import (
    MIN_LINEAR_SYNAPSES,
    fit_regularization_path,
    refit_linear_network,
)
from evowire.training.trainer import Trainer

UserMutation = Callable[[Any, np.random.Generator], Network]

_USER_MUTATION_PROBABILITY = 0.25  # Applies only if the user passes mutations.
_HARDENING_PROBABILITY = 0.5  # Applies only if an integer cost is an objective.
_BEST_CASE_LOSS_RATIO = 0.5  # The lowest ratio of the loss after a second round to that before.


@dataclass(frozen=True)
class OffspringEvaluator:
    """A callable that generates, trains and scores the offspring of an `OffspringSpec`."""

    search_space: SearchSpace[Any]
    distillation: Distillation
    scorer: Scorer
    objectives: Sequence[str]
    is_random_search: bool = False  # Whether random candidates replace the offspring.
    inherits_weights: bool = True
    user_mutations: Sequence[UserMutation] = ()
    # The first generation derives from these, if any. In a later one, they replace offspring.
    initial_networks: Sequence[Network] = ()
    pins_initial_networks: bool = False

    def __post_init__(self) -> None:
        distillation = self.distillation
        for rows in (distillation.real_rows, distillation.student_rows, self.scorer.test_rows):
            if rows:
                self.scorer.engine.prepare_rows(rows)

    def __call__(self, spec: OffspringSpec) -> Offspring | EvaluationFailure:
        with np.errstate(all="ignore"):  # The finiteness checks below detect divergence.
            network = self._generate_trained_network(spec)
            scores = self.scorer.compute_scores(network)
            if network.is_law and np.isfinite(list(scores.values())).all():
                return Offspring(network, scores, is_law=True)  # `predict` itself scored it.
            budget_multiplier = self.search_space.trainer_class.second_round_budget_multiplier
            if budget_multiplier and spec.parents and self._can_reach_front(spec, scores):
                retrained_network = self._create_trainer(spec.rng).fit(network, budget_multiplier)
                retrained_scores = self.scorer.compute_scores(retrained_network)
                if retrained_scores["test_error"] < scores["test_error"]:
                    network, scores = retrained_network, retrained_scores
        if not np.isfinite(list(scores.values())).all():
            return EvaluationFailure("a score is not finite")
        if not _has_finite_weights(network):
            return EvaluationFailure("a weight is not finite")
        is_pinned = self.pins_initial_networks and spec.offspring_index < len(self.initial_networks)
        if is_pinned or not self._is_dominated(spec, scores):
            verification_result = self.scorer.verify_scores(network, scores)
            if isinstance(verification_result, EvaluationFailure):
                return verification_result
            scores = verification_result
        scores |= self._compute_distilled_scores(network, scores)
        return Offspring(network, scores, is_pinned=is_pinned)

    def refit_candidate(self, seed: int, candidate: Candidate) -> Network:
        """Return a retrained copy of `candidate.network`, with a random stream from `seed`.

        Return the original network if the copy has a higher loss or fails verification.
        """
        trainer = self._create_trainer(np.random.default_rng([seed, candidate.id]), candidate)
        network = candidate.network
        refitted_network: Network
        with np.errstate(all="ignore"):
            if isinstance(network, FeedforwardNetwork) and (
                candidate.is_pinned or self._is_wide_linear(network)
            ):
                rows = trainer.real_rows
                refitted_network = refit_linear_network(network, self.scorer.train_rows, rows)
            else:
                rows = trainer.select_rows(network)
                refitted_network = trainer.fit_to_convergence(soften_steps(network))
                if has_hard_steps(network):
                    refitted_network = harden_steps(refitted_network, trainer)
            refitted_loss = trainer.engine.compute_loss(refitted_network, rows)
            original_loss = trainer.engine.compute_loss(network, rows)
            is_same_size = refitted_network.synapses == network.synapses  # A repair may prune.
            if (
                is_same_size
                and refitted_loss <= original_loss
                and not isinstance(
                    self.scorer.verify_scores(refitted_network, {}), EvaluationFailure
                )
            ):
                return refitted_network
        return network

    @cached_property
    def _linear_networks(self) -> Sequence[Any]:
        return self.search_space.build_linear_networks()

    def _is_wide_linear(self, network: FeedforwardNetwork) -> bool:
        """Return whether `network` is linear and has more than MIN_LINEAR_SYNAPSES synapses.

        The result is False for a surrogate loss, under constraints, or if the search space has no
        linear networks.
        """
        is_constrained = self._input_traits.directions is not None
        if not self._linear_networks or self.scorer.schema.loss.is_surrogate or is_constrained:
            return False
        return network.is_linear and network.synapses > MIN_LINEAR_SYNAPSES

    def _create_trainer(self, rng: np.random.Generator, parent: Candidate | None = None) -> Trainer:
        losses = [parent.scores[name] for name in (TRAIN_LOSS, TEST_LOSS)] if parent else []
        return self.distillation.create_trainer(
            self.search_space.trainer_class, self.scorer.engine, rng, self._input_traits, *losses
        )

    @cached_property
    def _input_traits(self) -> InputTraits:
        return InputTraits.from_schema(self.scorer.schema)

    def _is_dominated(self, spec: OffspringSpec, scores: dict[str, float]) -> bool:
        return bool(
            (spec.front_points <= to_objective_points([scores], self.objectives)).all(axis=1).any()
        )

    def _can_reach_front(self, spec: OffspringSpec, scores: dict[str, float]) -> bool:
        """Return whether `spec.front_points` would not dominate `scores` at a lower test loss.

        That loss is _BEST_CASE_LOSS_RATIO times the current one, the best case for a second fit.
        """
        best_case_error = self.scorer.schema.compute_error(
            _BEST_CASE_LOSS_RATIO * scores[TEST_LOSS]
        )
        best_case_scores = scores | {"test_error": best_case_error}
        return bool(np.isfinite(best_case_error)) and not self._is_dominated(spec, best_case_scores)

    def _compute_distilled_scores(
        self, network: Network, scores: dict[str, float]
    ) -> dict[str, float]:
        """Return DISTILLED_ERROR and DISTILLED_LOSS of `network` on the real and synthetic rows.

        Return {} without `augmented_rows`, if `scores[TEST_LOSS]` is at most `outperforming_loss`,
        or if the error is not finite. Selection uses this error, which is less prone to overfitting
        than train_error.
        """
        rows = self.distillation.get_distillation_rows(scores[TEST_LOSS])
        if not rows:
            return {}
        loss = max(self.scorer.engine.compute_loss(network, rows), rows.loss.noise_floor)
        error = self.scorer.schema.compute_error(loss)
        return {DISTILLED_ERROR: error, DISTILLED_LOSS: loss} if np.isfinite(error) else {}

    def _generate_trained_network(self, spec: OffspringSpec) -> Any:
        """Return a trained offspring of `spec.parents`, or an initial network if there are none.

        If `is_random_search`, return a trained random network instead.
        """
        search_space = self.search_space
        rng = spec.rng
        if self.is_random_search:
            trainer = self._create_trainer(rng)
            return trainer.fit_with_offspring_budget(search_space.create_random_network(trainer))
        if not spec.parents:
            trainer = self._create_trainer(rng)
            network = self._generate_initial_network(spec.offspring_index, trainer)
            repaired_network = trainer.enforce_constraints(network)
            return network if repaired_network is network else trainer.fit(repaired_network)
        if spec.offspring_index < len(self.initial_networks):
            return self.initial_networks[spec.offspring_index]
        trainer = self._create_trainer(rng, spec.parents[0])
        parent, mate = (soften_steps(candidate.network) for candidate in spec.parents)
        # Training may terminate early only under these objectives. Under any other, an offspring
        # can reach the front even though a smaller network has a lower loss.
        if set(self.objectives) <= DEFAULT_OBJECTIVE_NAMES:
            trainer.population_losses = spec.population_losses
        if self.user_mutations and rng.random() < _USER_MUTATION_PROBABILITY:
            offspring = self._apply_user_mutation(parent, trainer)
        else:
            offspring = search_space.create_offspring(parent, mate, trainer)
        if self.inherits_weights:
            offspring = trainer.fit(offspring)
        else:
            offspring = search_space.reinitialize_weights(offspring, trainer)
            offspring = trainer.fit_from_scratch(offspring)
        if set(self.objectives) & set(COST_NAMES) and rng.random() < _HARDENING_PROBABILITY:
            return harden_steps(offspring, trainer)
        return offspring

    def _generate_initial_network(self, offspring_index: int, trainer: Trainer) -> Any:
        """Return the trained network at `offspring_index` of the first generation."""
        if self.initial_networks:
            network = self.initial_networks[offspring_index % len(self.initial_networks)]
            if offspring_index < len(self.initial_networks):
                return self.search_space.enforce_limits(
                    trainer.update_expected_loss(network), trainer
                )
            return self.search_space.shrink_network(soften_steps(network), trainer)
        if offspring_index < len(self._linear_networks):
            linear_network = self._linear_networks[offspring_index]
            return fit_regularization_path(linear_network, trainer.real_rows, self.scorer.test_rows)
        return self.search_space.create_initial_network(trainer)

    def _apply_user_mutation(self, parent: Network, trainer: Trainer) -> Any:
        """Return a copy of `parent` changed by a random one of `user_mutations`, within limits.

        The limits are those of `search_space`. Raise InputError if the mutated network is invalid.
        """
        mutation = self.user_mutations[int(trainer.rng.integers(len(self.user_mutations)))]
        # The function receives a copy, since it may modify its argument in place.
        genes, arrays = parent.to_state_dicts()
        copied_arrays = {name: array.copy() for name, array in arrays.items()}
        offspring = mutation(parent.from_state_dicts(genes, copied_arrays), trainer.rng)
        try:
            if not isinstance(offspring, type(parent)) or offspring.shape != parent.shape:
                raise ValueError(f"it must be a {type(parent).__name__} of shape {parent.shape}")
            offspring.from_state_dicts(*offspring.to_state_dicts())
        except ValueError as error:
            raise InputError(
                f"The mutation {mutation.__name__} returned an invalid network: {error}."
            ) from None
        return self.search_space.enforce_limits(offspring, trainer)


def _has_finite_weights(network: Network) -> bool:
    _, arrays = network.to_state_dicts()
    return all(np.isfinite(array).all() for array in arrays.values())
