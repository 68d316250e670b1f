"""Selection of the step count, rows, optimizer and penalty for training each candidate.

Each search space names the `Trainer` subclass for its networks. Budgets count operations, never
time, so that results are reproducible.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import numpy as np

from evowire.data.rows import Rows
from evowire.network.base import Network
from evowire.network.graph import Graph
from evowire.network.monotonicity import enforce_monotonicity, is_monotonic
from evowire.training.engine import Engine, TrainingConfig
from evowire.training.input_traits import InputTraits

MAX_SECOND_ORDER_SYNAPSES = 600  # Above this, a curvature matrix costs more time than it saves.
_FIT_BUDGET = 5e7  # One fit processes this many synapses × rows, in a few milliseconds.
_MIN_ROWS_PER_SYNAPSE = 16  # With fewer real rows, a network needs the teacher's rows.
_SEPARABLE_LOG_LOSS = 0.25  # Below this log loss, a classifier needs them too.
_MIN_SAMPLE_ROWS = 1024
_MIN_LBFGS_STEPS = 20
_MAX_LBFGS_STEPS = 250
# Only a refit has this many rows. It starts near the optimum, so it needs fewer steps.
_LARGE_ROW_COUNT = 65_536
_MIN_LARGE_REFIT_STEPS = 5
# The later stages of a surrogate loss reduce the loss by at most this factor.
_MAX_LATER_STAGE_GAIN = 4.0
_KERAS_STEPS = 1500  # These steps take about as long as building the Keras model.
STUDENT_BATCH_SIZE = 128
_STUDENT_STEPS = 500
_STUDENT_LEARNING_RATE = 0.002  # For `_STUDENT_STEPS`. It grows as the square root of the steps.
_CONVERGENCE_BUDGET_MULTIPLIER = 8.0
_MAX_CONSTRAINED_FITS = 4
_SYNAPSES_COLUMN, _REAL_LOSS_COLUMN, _DISTILLATION_LOSS_COLUMN = range(3)


@dataclass
class Trainer:
    """Trains one candidate with Adam, or with L-BFGS if the engine and the network size allow it.

    Attributes:
        max_scored_rows: The maximum row count for computing train_error, or None for all rows.
        second_round_budget_multiplier: The `budget_multiplier` of a second fit for an offspring
            that could then reach the front, or 0 for no second fit.
        expected_loss: An estimate of the trained network's loss on `real_rows`, which determines
            `l2_penalty` and `loss_scale`.
        distillation_rows: The real and synthetic rows, for networks that could overfit `real_rows`.
        population_losses: Each survivor's synapse count, loss on `real_rows` and loss on
            `distillation_rows`, shape (survivors, 3).
        input_traits: What the schema says of the inputs, or None if there is no schema.
        student_rows: The real and synthetic rows for networks for which `is_student` is true.
        max_grown_synapses: The size above which a network can be a student.
        distills_all_sizes: Whether every network is a student.
    """

    max_scored_rows: ClassVar[int | None] = None
    second_round_budget_multiplier: ClassVar[float] = 0.0

    engine: Engine
    real_rows: Rows
    rng: np.random.Generator
    expected_loss: float
    distillation_rows: Rows | None = None
    population_losses: np.ndarray | None = None
    input_traits: InputTraits | None = None
    student_rows: Rows | None = None
    max_grown_synapses: int = 0
    distills_all_sizes: bool = False
    _stage_index: int = 0  # This indexes the loss's `scale_schedule`.

    def is_student(self, network: Network) -> bool:
        """Return whether `network` trains on `student_rows`, with Adam.

        That needs more than `max_grown_synapses` synapses, and too many for L-BFGS on `real_rows`.
        """
        if self.student_rows is None:
            return False
        max_real_size = min(len(self.real_rows) / _MIN_ROWS_PER_SYNAPSE, MAX_SECOND_ORDER_SYNAPSES)
        is_large = network.synapses > max(self.max_grown_synapses, max_real_size)
        return is_large or self.distills_all_sizes

    def select_rows(self, network: Network) -> Rows:
        """Return `student_rows`, `distillation_rows` or `real_rows`, whichever `network` needs.

        It needs `distillation_rows`, if they exist, with fewer than `_MIN_ROWS_PER_SYNAPSE` real
        rows per synapse, or if it is a classifier and `expected_loss` is below
        `_SEPARABLE_LOG_LOSS`.
        """
        if self.student_rows and self.is_student(network):
            return self.student_rows
        is_large = network.synapses * _MIN_ROWS_PER_SYNAPSE > len(self.real_rows)
        can_overfit = is_large or (
            self.real_rows.is_classification and self.expected_loss < _SEPARABLE_LOG_LOSS
        )
        return self.distillation_rows if self.distillation_rows and can_overfit else self.real_rows

    @property
    def l2_penalty(self) -> float:
        return self.real_rows.loss.compute_l2_penalty(self.expected_loss, self.real_rows.y)

    @property
    def loss_scale(self) -> float:
        """The loss's residual scale at `expected_loss`, times the current `scale_schedule` entry.

        If `engine.has_fast_fits` is false, the entry is the second to last, or the only one.
        """
        schedule = self.real_rows.loss.scale_schedule
        stage_index = self._stage_index if self.engine.has_fast_fits else max(len(schedule) - 2, 0)
        return schedule[stage_index] * self.real_rows.loss.compute_residual_scale(
            self.expected_loss
        )

    def generate_seed(self) -> int:
        return int(self.rng.random() * 2**31)

    def fit_from_scratch[N: Network](
        self,
        network: N,
        l1: float = 0.0,
        stochastic_budget_multiplier: float = 3.0,
        full_batch_budget_multiplier: float = 1.0,
    ) -> N:
        """Return the newly initialized `network` trained with Adam, and update `expected_loss`.

        Adam uses the L1 penalty `l1` and `stochastic_budget_multiplier` times its default steps,
        since it finds better minima from random weights. If the engine and the network size allow
        L-BFGS, `fit` follows with `full_batch_budget_multiplier`.
        """
        config = self._build_adam_config(network, stochastic_budget_multiplier, 0.02)
        network = self.update_expected_loss(self._run_engine(network, replace(config, l1=l1)))
        if not self._uses_second_order(network):
            return network
        return self.update_expected_loss(self.fit(network, full_batch_budget_multiplier))

    def fit_with_offspring_budget[N: Network](self, network: N) -> N:
        """Return `network` trained from scratch with budget multipliers 1 (Adam) and 0.5 (L-BFGS).

        This gives a random-search candidate about the training cost of one offspring.
        """
        return self.fit_from_scratch(
            network, stochastic_budget_multiplier=1.0, full_batch_budget_multiplier=0.5
        )

    def fit[N: Network](self, network: N, budget_multiplier: float = 1.0) -> N:
        """Return `network` trained from its current weights. `budget_multiplier` scales the steps.

        A surrogate loss updates `expected_loss`, and is fitted in up to one stage per entry of its
        `scale_schedule` if `budget_multiplier` is at least 1 and the engine has fast fits.
        """
        if not self.real_rows.loss.is_surrogate:
            return self._fit_stage(network, budget_multiplier)
        stage_count = len(self.real_rows.loss.scale_schedule) if budget_multiplier >= 1 else 1
        for stage_index in range(stage_count):
            self.update_expected_loss(network)  # The loss scale follows this network's error.
            self._stage_index = stage_index
            if (
                stage_index > 0
                and self.expected_loss
                > _MAX_LATER_STAGE_GAIN * self._find_best_survivor_loss(network)
            ):
                break
            network = self._fit_stage(network, budget_multiplier / stage_count**0.5)
            if not self.engine.has_fast_fits:
                break
        self._stage_index = 0
        return network

    def fit_to_convergence[N: Network](self, network: N) -> N:
        """Return `network` after `fit`, with a much larger budget if it is a student."""
        return self.fit(network, _CONVERGENCE_BUDGET_MULTIPLIER if self.is_student(network) else 1)

    def fit_on_sample[N: Network](self, network: N) -> N:
        """Return `network` after half of a fit, on a sample of the rows if that is much cheaper.

        The sample has `_MIN_ROWS_PER_SYNAPSE` rows per synapse, and at least `_MIN_SAMPLE_ROWS`. It
        suffices to tell which synapses to prune, and a fit on all rows must follow.
        """
        sample_size = max(_MIN_SAMPLE_ROWS, _MIN_ROWS_PER_SYNAPSE * network.synapses)
        is_cheaper = 1.5 * sample_size < len(self.select_rows(network))
        if self.real_rows.loss.is_surrogate or not (
            is_cheaper and self._uses_second_order(network)
        ):
            return self.fit(network, 0.5)
        config = self._build_lbfgs_config(network, 0.5)
        config = replace(config, max_rows=sample_size, early_termination_threshold=np.inf)
        return self._run_engine(network, config)

    def _fit_stage[N: Network](self, network: N, budget_multiplier: float) -> N:
        if self._uses_second_order(network):
            config = self._build_lbfgs_config(network, budget_multiplier)
        elif self.is_student(network):
            config = TrainingConfig(
                round(budget_multiplier * _STUDENT_STEPS),
                learning_rate=budget_multiplier**0.5 * _STUDENT_LEARNING_RATE,
                use_cosine_decay=True,
                batch_size=STUDENT_BATCH_SIZE,
                seed=self.generate_seed(),
            )
        else:
            config = self._build_adam_config(network, budget_multiplier, 0.005)
        return self._run_engine(network, config)

    def _build_lbfgs_config(self, network: Network, budget_multiplier: float) -> TrainingConfig:
        step_cost = len(self.select_rows(network)) * (2 * network.synapses + 20)
        is_large_refit = len(self.real_rows) > _LARGE_ROW_COUNT
        min_steps = _MIN_LARGE_REFIT_STEPS if is_large_refit else _MIN_LBFGS_STEPS
        base_steps = min(max(_FIT_BUDGET / step_cost, min_steps), _MAX_LBFGS_STEPS)
        termination_threshold = np.inf
        if not self.real_rows.loss.is_surrogate:
            termination_threshold = self._find_best_survivor_loss(network)
        return TrainingConfig(
            round(budget_multiplier * base_steps),
            "bfgs",
            l2=self.l2_penalty,
            seed=self.generate_seed(),
            loss_scale=self.loss_scale,
            early_termination_threshold=termination_threshold,
        )

    def update_expected_loss[N: Network](self, network: N) -> N:
        """Set `expected_loss` to the loss of `network` if that is finite, and return `network`."""
        loss = self.engine.compute_loss(network, self.real_rows)
        if np.isfinite(loss):
            self.expected_loss = loss
        return network

    def _find_best_survivor_loss(self, network: Network) -> float:
        """Return the lowest loss in `population_losses` with at most `network.synapses` synapses.

        The loss is that on the rows that `select_rows` returns. Return inf if there is none.
        """
        if self.population_losses is None:
            return np.inf
        uses_real_rows = self.select_rows(network) is self.real_rows
        loss_column = _REAL_LOSS_COLUMN if uses_real_rows else _DISTILLATION_LOSS_COLUMN
        size_mask = self.population_losses[:, _SYNAPSES_COLUMN] <= network.synapses
        return float(self.population_losses[:, loss_column][size_mask].min(initial=np.inf))

    def _uses_second_order(self, network: Network) -> bool:
        return (
            "bfgs" in self.engine.supported_optimizers
            and network.synapses <= MAX_SECOND_ORDER_SYNAPSES
            and not self.is_student(network)
        )

    def _build_adam_config(
        self, network: Any, budget_multiplier: float, learning_rate: float
    ) -> TrainingConfig:
        steps = _KERAS_STEPS
        if self.engine.has_fast_fits:
            base_steps = min(max(_FIT_BUDGET / (64 * network.synapses), 300), 1000)
            steps = round(budget_multiplier * base_steps)
        return TrainingConfig(
            steps,
            learning_rate=learning_rate,
            use_cosine_decay=True,
            l2=self.l2_penalty,
            seed=self.generate_seed(),
            loss_scale=self.loss_scale,
        )

    def _run_engine[N: Network](self, network: N, config: TrainingConfig) -> N:
        """Return `network` fitted with `config`, and refitted after each repair of a violation."""
        for _ in range(_MAX_CONSTRAINED_FITS if self.engine.has_fast_fits else 2):
            result = self.engine.fit(network, self.select_rows(network), config)
            network = self.enforce_constraints(cast(N, result.network))
            if network is result.network:
                break
        return network

    def enforce_constraints[N: Network](self, network: N) -> N:
        """Return `network` itself if it meets the monotonic constraints, or a repaired copy."""
        directions = self.input_traits.directions if self.input_traits else None
        graph = cast(Graph, network)
        if directions is None or is_monotonic(graph, directions):
            return network
        return cast(N, enforce_monotonicity(graph, directions, self.engine.activations, self.rng))


class StackTrainer(Trainer):
    """Trains a dense stack with Adam only, as its genes set the learning rate and penalties."""

    def _uses_second_order(self, network: Network) -> bool:
        return False

    def _build_adam_config(
        self, network: Any, budget_multiplier: float, learning_rate: float
    ) -> TrainingConfig:
        config = super()._build_adam_config(network, budget_multiplier, network.learning_rate)
        return replace(config, l2=0.0)
