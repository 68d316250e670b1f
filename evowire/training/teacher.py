"""The teacher, an ensemble of trees and wide networks that labels synthetic rows.

This is model compression (Buciluă, Caruana and Niculescu-Mizil 2006): an ensemble generalizes
better than any one small network, and a network that trains on its predictions approaches it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from evowire.data.rows import Rows
from evowire.data.schema import Schema
from evowire.network.graph import Graph
from evowire.parallel.thread_pool import open_thread_pool
from evowire.training.compiled.engine import CompiledEngine
from evowire.training.input_profile import InputProfile
from evowire.training.linear import fit_ridge_network
from evowire.training.synthetic_rows import generate_synthetic_inputs
from evowire.training.tree_models import (
    TreeModel,
    fit_boosting,
    fit_extra_trees,
    ignore_class_count_warning,
)
from evowire.training.wide_networks import WideArchitecture, build_wide_network


class _NetworkConfig(NamedTuple):
    architecture: WideArchitecture
    epochs: int


# The networks differ in regularization, and the test rows tell which of them suit the data.
_NETWORK_CONFIGS = (
    _NetworkConfig(WideArchitecture((96, 64), "relu", 48, l2=1.0, dropout=0.2), 50),
    _NetworkConfig(WideArchitecture((48, 32), "gelu", 64, l2=1.0), 70),
    _NetworkConfig(WideArchitecture((64, 48), "gelu", 0, l2=0.5), 80),
    _NetworkConfig(WideArchitecture((48, 24), "relu", 96, "step", l2=3.0), 50),
    _NetworkConfig(WideArchitecture((48, 24), "relu", 64, "relu", l2=5.0), 40),
    _NetworkConfig(WideArchitecture((48, 24), "relu", 96, l2=10.0), 20),
)
_STEPS_PER_EPOCH_RANGE = (8, 100)
_MAX_NETWORK_WORK = 1e10  # One network's fit processes at most this many synapses × rows.
_TREE_COUNT = 32
# Boosting grows a tree for each output. With many classes it is slow, and the networks are better.
_MAX_BOOSTED_OUTPUTS = 6
# The strength of the prior that the members' weights are equal, and that they sum to 1, in nats.
_EQUAL_WEIGHTS_PENALTY = 50.0
_UNIT_SUM_PENALTY = 30.0
_MIN_MEMBER_WEIGHT = 0.05  # A member below this weight is not worth its prediction time.

_MemberModel = TreeModel | Graph
# Fits a member on rows. Boosting stops by the second argument, as in `fit_boosting`.
_MemberFitter = Callable[[Rows, Rows | int], _MemberModel]


class _Member(NamedTuple):
    fitter: _MemberFitter
    model: _MemberModel
    weight: float


@dataclass(frozen=True)
class Teacher:
    """An ensemble fitted on `rows`. Its outputs are a weighted sum of its members' outputs.

    Attributes:
        test_loss: The loss on the test rows, which set only the weights and the boosting rounds.
        jobs: The number of threads on which members are fitted and predict.
    """

    rows: Rows
    profile: InputProfile
    members: tuple[_Member, ...]
    test_loss: float
    seed: int
    jobs: int

    @classmethod
    @ignore_class_count_warning()
    def fit(cls, rows: Rows, test_rows: Rows, schema: Schema, seed: int, jobs: int) -> Teacher:
        profile = InputProfile.from_rows(rows, schema, seed)
        fitters = _list_member_fitters(rows, profile, seed)
        if schema.has_pooled_features:  # On new people, it is often the best member.
            fitters.append(lambda rows, _: fit_ridge_network(rows))
        with open_thread_pool(jobs) as parallel_map:
            models = parallel_map(lambda fitter: fitter(rows, test_rows), fitters)
        teacher = cls(rows, profile, (), np.inf, seed, jobs)
        deviations = teacher._predict_deviations(models, test_rows.x)
        finite_mask = np.isfinite(deviations).all(axis=(1, 2))
        weights = np.zeros(len(models))
        weights[finite_mask] = _fit_member_weights(deviations[finite_mask], rows, test_rows)
        members = tuple(
            _Member(fitter, model, weight)
            for fitter, model, weight in zip(fitters, models, weights, strict=True)
            if weight > 0
        )
        teacher = replace(teacher, members=members)
        return replace(teacher, test_loss=test_rows.compute_mean_loss(teacher.predict(test_rows.x)))

    @ignore_class_count_warning()
    def refit(self, rows: Rows) -> Teacher:
        """Return a teacher with the same members and weights, fitted on `rows` instead."""

        def refit_member(member: _Member) -> _Member:
            round_count = member.model.round_count if isinstance(member.model, TreeModel) else 0
            return member._replace(model=member.fitter(rows, round_count))

        with open_thread_pool(self.jobs) as parallel_map:
            return replace(self, rows=rows, members=tuple(parallel_map(refit_member, self.members)))

    def get_boosting_model(self) -> TreeModel | None:
        """Return the gradient boosting member, or None if it has no weight."""
        for member in self.members:
            if isinstance(member.model, TreeModel) and member.model.is_boosted:
                return member.model
        return None

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return scaled targets or logits for the inputs `x`, shape (rows, outputs)."""
        deviations = self._predict_deviations([member.model for member in self.members], x)
        weights = np.array([member.weight for member in self.members], np.float32)
        return np.asarray(
            _compute_constant_outputs(self.rows) + np.tensordot(weights, deviations, 1)
        )

    def augment_rows(self, row_count: int, weight_factor: float = 1.0) -> Rows:
        """Return `rows` shuffled with `row_count` synthetic rows, which this teacher labels.

        A synthetic row has `weight_factor` times the weight of the real row that it derives from.
        """
        rng = np.random.default_rng(self.seed)
        x, row_weights = generate_synthetic_inputs(self.rows, self.profile, row_count, rng)
        outputs = self.predict(x)
        loss = self.rows.loss
        y = loss.link.to_predictions(outputs)[:, -outputs.shape[1] :].astype(np.float32)
        return self.rows.merge_rows(Rows(x, y, np.float32(weight_factor) * row_weights, loss))

    def _predict_deviations(self, models: Sequence[_MemberModel], x: np.ndarray) -> np.ndarray:
        """Return the outputs of `models` minus a constant's, shape (models, rows, outputs)."""
        constant_outputs = _compute_constant_outputs(self.rows)
        y = np.zeros((len(x), len(constant_outputs)), np.float32)
        rows = Rows(x, y, np.ones(len(x), np.float32), self.rows.loss)
        deviations = np.empty((len(models), *y.shape), np.float32)

        def predict_member(index: int) -> None:
            model = models[index]
            if isinstance(model, TreeModel):
                outputs = model.predict(x)
            else:
                link = rows.loss.link
                # The round trip bounds the logits, and removes any offset that all classes share.
                predictions = link.to_predictions(CompiledEngine().predict(model, rows))
                outputs = link.to_outputs(predictions[:, link.reference_class_count :])
            deviations[index] = outputs - constant_outputs

        with open_thread_pool(self.jobs) as parallel_map:
            parallel_map(predict_member, range(len(models)))
        return deviations


def _compute_constant_outputs(rows: Rows) -> np.ndarray:
    """Return the outputs that predict the mean target or the class prior, shape (outputs,)."""
    return rows.loss.link.to_outputs(np.average(rows.y, axis=0, weights=rows.weights))


def _list_member_fitters(rows: Rows, profile: InputProfile, seed: int) -> list[_MemberFitter]:
    def select_primary_inputs(rows: Rows) -> Rows:
        return replace(rows, x=rows.x[:, profile.primary_inputs])

    def fit_boosting_member(rows: Rows, stopping_criterion: Rows | int) -> TreeModel:
        if isinstance(stopping_criterion, Rows):
            stopping_criterion = select_primary_inputs(stopping_criterion)
        model = fit_boosting(select_primary_inputs(rows), stopping_criterion, seed)
        return replace(model, input_indices=profile.primary_inputs)

    def fit_forest_member(rows: Rows, stopping_criterion: Rows | int) -> TreeModel:
        model = fit_extra_trees(select_primary_inputs(rows), _TREE_COUNT, 1, seed)
        return replace(model, input_indices=profile.primary_inputs)

    def fit_network_member(index: int, rows: Rows, stopping_criterion: Rows | int) -> Graph:
        architecture, epochs = _NETWORK_CONFIGS[index]
        rng = np.random.default_rng([seed, index])
        network = build_wide_network(architecture, rows, profile, rng)
        batch_size = int(np.clip(len(rows) // 512 * 32, 32, 128))
        steps = epochs * np.clip(len(rows) / batch_size, *_STEPS_PER_EPOCH_RANGE)
        steps = min(steps, _MAX_NETWORK_WORK / (network.synapses * batch_size))
        return network.fit(rows, round(steps), batch_size, rng)

    fitters: list[_MemberFitter] = [fit_forest_member]
    if rows.y.shape[1] <= _MAX_BOOSTED_OUTPUTS:
        fitters.insert(0, fit_boosting_member)
    return fitters + [partial(fit_network_member, index) for index in range(len(_NETWORK_CONFIGS))]


def _fit_member_weights(deviations: np.ndarray, train_rows: Rows, test_rows: Rows) -> np.ndarray:
    """Return the non-negative member weights of highest posterior probability on `test_rows`.

    `deviations`, shape (members, test rows, outputs), are the members' outputs minus those of a
    constant model of `train_rows`. A weight is either 0 or at least `_MIN_MEMBER_WEIGHT`.
    """
    constant_outputs = _compute_constant_outputs(train_rows)
    link = test_rows.loss.link
    row_weights = test_rows.weights[:, None] / test_rows.weights.sum(dtype=float)
    # The derivative of the loss by an output is its residual times this factor.
    residual_factor = 1.0 if test_rows.is_classification else 2.0 / test_rows.y.shape[1]
    half_row_count = len(test_rows) / 2

    def compute_objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        outputs = constant_outputs + np.tensordot(weights, deviations, 1)
        loss = test_rows.compute_mean_loss(outputs) + test_rows.loss.noise_floor
        residuals = link.to_predictions(outputs)[:, link.reference_class_count :] - test_rows.y
        loss_gradient = residual_factor * np.tensordot(deviations, residuals * row_weights, 2)
        spreads = weights - weights.mean()
        excess = weights.sum() - 1
        penalty = _EQUAL_WEIGHTS_PENALTY * spreads @ spreads + _UNIT_SUM_PENALTY * excess**2
        penalty_gradient = 2 * (_EQUAL_WEIGHTS_PENALTY * spreads + _UNIT_SUM_PENALTY * excess)
        return (
            half_row_count * np.log(loss) + penalty,
            half_row_count * loss_gradient / loss + penalty_gradient,
        )

    member_count = len(deviations)
    initial_weights = np.full(member_count, 1 / member_count)
    bounds = [(0, None)] * member_count
    # L-BFGS-B stalls at the bounds, because the members' outputs are nearly collinear.
    result = minimize(compute_objective, initial_weights, method="SLSQP", jac=True, bounds=bounds)
    weights = result.x
    kept_weights = np.where(weights >= _MIN_MEMBER_WEIGHT, weights, 0.0)
    return np.asarray(kept_weights * weights.sum() / (kept_weights.sum() or 1))
