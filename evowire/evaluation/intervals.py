"""Prediction intervals and prediction sets, by split conformal prediction.

An interval's relative width comes from an ensemble's variance (epistemic) and from a forest fitted
to the network's squared residuals (aleatoric). Its scale is calibrated on the holdout rows, which
model selection never uses.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from joblib import cpu_count

from evowire.data.dataset import Dataset
from evowire.data.drift import compute_range_excess
from evowire.data.rows import Rows
from evowire.data.schema import Schema
from evowire.errors import InputError, emit_warning
from evowire.genomes.sparse_space import generate_random_graph
from evowire.network.base import NamedArrays, Network
from evowire.network.graph import Graph
from evowire.network.neurons import ACTIVATION_CODES
from evowire.training.compiled.engine import CompiledEngine
from evowire.training.trainer import Trainer
from evowire.training.tree_models import TreeModel, fit_extra_trees

# With these three sizes, fitting takes about a second.
_ENSEMBLE_SIZE = 12
_TREE_COUNT = 40
MAX_ENSEMBLE_ROWS = 16_384
_ENSEMBLE_ACTIVATIONS = np.array(
    [ACTIVATION_CODES[name] for name in ("tanh", "gelu", "relu", "elu")], np.uint8
)
# The standard deviations added for an input that lies one range width outside the training range.
_EXTRAPOLATION_PENALTY = 5.0


class _VarianceModel(NamedTuple):
    residual_forest: TreeModel
    ensemble: list[Graph]
    ensemble_weights: np.ndarray  # Factors for the ensemble's variance, shape (outputs,).


def check_coverage_level(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(
            f"An interval's coverage level must be between 0 and 1, such as 0.9, not {level:g}."
        )


class UncertaintyEstimator:
    """Estimates the predictive uncertainty of one network."""

    def __init__(
        self,
        network: Network,
        dataset: Dataset,
        seed: int,
        jobs: int | None,
        load_or_fit: Callable[..., Any],
    ) -> None:
        """Store the arguments without fitting. `jobs` is the worker count; None uses all CPUs.

        `load_or_fit(cache_key, fit, decode)` must return `decode(fit())`, and may cache `fit()`.
        """
        if dataset.schema.has_log_link or dataset.schema.loss.tilt:
            raise InputError("--interval works with neither --error poisson nor --quantile.")
        if dataset.schema.anomaly:
            raise InputError("--interval does not work with --task anomaly.")
        self.network = network
        self.dataset = dataset
        self.schema = dataset.schema
        self.seed = seed
        self.engine = CompiledEngine(jobs or cpu_count(), requires_shared_process=True)
        self.load_or_fit = load_or_fit
        self.holdout_inputs = dataset.x[dataset.holdout_indices]

    def predict_interval(self, raw_rows: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray]:
        """Return lower and upper bounds in the targets' units, each of shape (rows, targets).

        `level` is the coverage, between 0 and 1. Raise InputError if there are fewer than `level /
        (1 - level)` holdout rows.
        """
        self._check_calibration_size(level)
        mean, std = self._predict_with_extrapolation_penalty(raw_rows)
        quantiles = [
            self._compute_conformal_quantile(scores, level)
            for scores in self._nonconformity_scores.T
        ]
        half_width = std * quantiles
        lower_bound = self.schema.decode_outputs(mean - half_width, raw_rows)
        upper_bound = self.schema.decode_outputs(mean + half_width, raw_rows)
        return lower_bound, upper_bound

    def predict_standard_deviation(self, raw_rows: np.ndarray) -> np.ndarray:
        """Return predictive standard deviations, calibrated on holdout rows, shape (rows, targets).

        They are in each target's units, or in those of its logarithm if it is log-scaled.
        """
        self._check_calibration_size(0.5)
        target_scales = [target.scale for target in self.schema.targets]
        calibration_factors = np.sqrt((self._nonconformity_scores**2).mean(axis=0))
        _, std = self._predict_with_extrapolation_penalty(raw_rows)
        return np.asarray(std * calibration_factors * target_scales)

    def predict_class_sets(self, raw_rows: np.ndarray, level: float) -> np.ndarray:
        """Return prediction sets at coverage `level`, as a mask of shape (rows, classes).

        Each set includes the most probable class.
        """
        self._check_calibration_size(level)
        y_true = self.dataset.y[self.dataset.holdout_indices, 0].astype(int)
        holdout_probabilities = self.network.predict_targets(self.holdout_inputs, self.schema)
        scores = -holdout_probabilities[range(len(y_true)), y_true]
        min_probability = -self._compute_conformal_quantile(scores, level)
        probabilities = self.network.predict_targets(raw_rows, self.schema)
        thresholds = np.minimum(min_probability, probabilities.max(axis=1, keepdims=True))
        return np.asarray(probabilities >= thresholds)

    def _check_calibration_size(self, level: float) -> None:
        check_coverage_level(level)
        min_row_count = math.ceil(level / (1 - level) - 1e-9)
        if len(self.holdout_inputs) < min_row_count:
            raise InputError(
                f"An interval of {level:g} needs {min_row_count} holdout rows for calibration, and "
                f"this run has {len(self.holdout_inputs)}. Run again with a larger --holdout."
            )

    def _compute_conformal_quantile(self, scores: np.ndarray, level: float) -> float:
        """Return the `level * (n + 1) / n` quantile of the holdout rows' nonconformity `scores`.

        n is the effective sample size, which correlation within a group or time block reduces. If
        that quantile level exceeds 1, emit a warning and return the maximum score.
        """
        cluster_ids = self.dataset.get_cluster_ids(self.dataset.holdout_indices)
        centered_ranks = (scores.argsort().argsort() + 0.5) / len(scores) - 0.5
        cluster_sums = np.bincount(cluster_ids, centered_ranks)
        cluster_count = len(cluster_sums)
        sample_size = float(len(scores))
        if cluster_count < sample_size:  # Use Kish's effective sample size.
            sum_of_squares = cluster_sums @ cluster_sums
            clustered_variance = sum_of_squares * cluster_count / max(cluster_count - 1, 1) + 1e-12
            effective_size = sample_size * (centered_ranks @ centered_ranks) / clustered_variance
            sample_size = float(np.clip(effective_size, cluster_count, sample_size))
            if cluster_count <= 1:
                sample_size = 1.0
        adjusted_level = level * (sample_size + 1) / sample_size
        if adjusted_level > 1 + 1e-9:
            emit_warning(
                f"The holdout rows have an effective sample size of {sample_size:.0f}, too few to "
                f"guarantee a coverage of {level:g}. Run again with a larger --holdout."
            )
        return float(np.quantile(scores, min(adjusted_level - 1e-9, 1), method="inverted_cdf"))

    @cached_property
    def _nonconformity_scores(self) -> np.ndarray:
        mean, std = self._predict_mean_and_std(self.holdout_inputs)
        return np.asarray(np.abs(self.dataset.holdout_rows.y - mean) / std)

    def _predict_with_extrapolation_penalty(
        self, raw_rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `_predict_mean_and_std(raw_rows)`, with a larger std for out-of-range rows.

        The increase is proportional to a row's distance from the column ranges of
        `_calibration_schema`. It is not applied if the schema has `axes`.
        """
        mean, std = self._predict_mean_and_std(raw_rows)
        if self.schema.axes:  # Some of a tensor's many values always lie just outside the range.
            return mean, std
        used_columns = self.schema.get_used_columns(self.network.used_inputs)
        excess = compute_range_excess(raw_rows, self._calibration_schema, used_columns)[:, None]
        rmse = np.sqrt(self._squared_residuals.mean(axis=0))
        return mean, std + _EXTRAPOLATION_PENALTY * excess * np.maximum(std, rmse)

    @cached_property
    def _calibration_schema(self) -> Schema:
        """Return the schema with column ranges extended to the holdout rows' central 90%.

        In a time-ordered split, the holdout rows lie beyond the training range of the time column.
        """
        lower_bounds, upper_bounds = np.quantile(
            np.nan_to_num(self.holdout_inputs), [0.05, 0.95], axis=0, method="nearest"
        )
        columns = []
        for index, column in enumerate(self.schema.columns):
            if column.kind != "category" and not np.isnan(self.holdout_inputs[:, index]).any():
                column = replace(
                    column,
                    train_min=min(column.train_min, lower_bounds[index]),
                    train_max=max(column.train_max, upper_bounds[index]),
                )
            columns.append(column)
        return replace(self.schema, columns=tuple(columns))

    def _predict_mean_and_std(self, raw_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the prediction and its uncalibrated standard deviation, in scaled units."""
        schema = self.schema
        if not schema.has_flat_inputs or not len(self.network.used_inputs) or not len(raw_rows):
            # The ensemble needs tabular inputs, so the standard deviation is constant here.
            mean = self.network.predict_scaled_outputs(raw_rows, schema)
            return mean, np.sqrt(self._squared_residuals.mean(axis=0)) * np.ones_like(mean)
        predict_block = partial(self._predict_block, self._variance_model)
        block_size = schema.block_row_count
        blocks = [
            raw_rows[start : start + block_size] for start in range(0, len(raw_rows), block_size)
        ]
        with self.engine.open_worker_pool() as parallel_map:
            block_results = parallel_map(predict_block, blocks)
        mean, std = np.concatenate(block_results, axis=1)
        return mean, std

    def _predict_block(self, variance_model: _VarianceModel, raw_rows: np.ndarray) -> np.ndarray:
        """Return the scaled prediction and its standard deviation, shape (2, rows, outputs).

        The variance is evaluated on inputs clipped to the training range. Otherwise every row after
        the training period would have a high epistemic variance.
        """
        used_inputs = self.network.used_inputs
        x = self.schema.encode_inputs(raw_rows, used_inputs)
        train_x = self._train_rows.x[:, used_inputs]
        mean = self.network.predict_scaled_outputs(raw_rows, self.schema)
        clipped_x = np.clip(x[:, used_inputs], train_x.min(axis=0), train_x.max(axis=0))
        rows = Rows(clipped_x, mean, np.ones(len(x), np.float32), self.schema.loss)
        predictions = [self.engine.predict(member, rows) for member in variance_model.ensemble]
        epistemic_variance = variance_model.ensemble_weights * np.var(predictions, axis=0)
        aleatoric_variance = variance_model.residual_forest.predict(np.hstack([clipped_x, mean]))
        min_variance = 0.1 * self._squared_residuals.mean(axis=0)
        return np.stack([mean, np.sqrt(min_variance + aleatoric_variance + epistemic_variance)])

    @cached_property
    def _train_rows(self) -> Rows:
        # Sorting gives the same rows in the same order for a trimmed dataset.
        row_indices = np.sort(self.dataset.get_seen_indices()[:MAX_ENSEMBLE_ROWS])
        return self.dataset.encode_rows(np.random.default_rng(0).permutation(row_indices))

    @cached_property
    def _squared_residuals(self) -> np.ndarray:
        rows = self._train_rows
        outputs = rows.apply_floors(self.network.predict(rows.x))
        return np.asarray((outputs - rows.y) ** 2 + 1e-12)

    @cached_property
    def _variance_model(self) -> _VarianceModel:
        self.engine.load_backend()
        rows = self._train_rows
        cache_key = (self.network.to_state_dicts(), rows.x, rows.y, rows.weights, self.seed)
        return self.load_or_fit(cache_key, self._fit_variance_model, self._decode_variance_model)

    def _fit_variance_model(self) -> NamedArrays:
        """Fit the ensemble, and return it as arrays for the cache. The forest is not cached."""
        ensemble, ensemble_weights = self._fit_ensemble()
        arrays = {"ensemble_weights": ensemble_weights}
        for index, member in enumerate(ensemble):
            _, member_arrays = member.to_state_dicts()
            arrays |= {f"{index}.{name}": array for name, array in member_arrays.items()}
        return arrays

    def _decode_variance_model(self, arrays: NamedArrays) -> _VarianceModel:
        input_count = len(self.network.used_inputs)
        _, output_count = self.schema.network_shape
        metadata = {"inputs": input_count, "outputs": output_count, "biases": 1}
        ensemble = []
        for index in range(_ENSEMBLE_SIZE):
            prefix = f"{index}."
            member_arrays = {
                name.removeprefix(prefix): array
                for name, array in arrays.items()
                if name.startswith(prefix)
            }
            ensemble.append(Graph.from_state_dicts(dict(metadata), member_arrays))
        ensemble_weights = arrays["ensemble_weights"].reshape(output_count)
        return _VarianceModel(self._fit_residual_forest(), ensemble, ensemble_weights)

    def _fit_residual_forest(self) -> TreeModel:
        """Return extra trees that predict squared residuals from the inputs and the prediction."""
        x = self._train_rows.x
        predictions = self._train_rows.apply_floors(self.network.predict(x))
        features = np.hstack([x[:, self.network.used_inputs], predictions])
        rows = Rows(features, self._squared_residuals, np.ones(len(x)), self.schema.loss)
        min_leaf_size = max(10, round(len(x) ** 0.5 / 2))
        return fit_extra_trees(rows, _TREE_COUNT, min_leaf_size, self.seed)

    def _fit_ensemble(self) -> tuple[list[Graph], np.ndarray]:
        """Train `_ENSEMBLE_SIZE` random graphs from scratch, each with one fold of rows left out.

        Return the graphs and a factor for their variance, shape (outputs,): the network's mean
        squared error divided by their out-of-fold mean squared error, capped at 1.
        """
        train_rows = self._train_rows
        x = train_rows.x[:, self.network.used_inputs]
        rows = Rows(x, train_rows.y, train_rows.weights, train_rows.loss)
        fold_ids = np.arange(len(rows)) % _ENSEMBLE_SIZE

        def fit_member(fold: int) -> Graph:
            rng = np.random.default_rng([self.seed, fold])
            member_rows = rows.select_rows(fold_ids != fold)
            shape = (rows.x.shape[1], rows.y.shape[1])
            trainer = Trainer(self.engine, member_rows, rng, float(self._squared_residuals.mean()))
            graph = generate_random_graph(shape, 16, 0.5, _ENSEMBLE_ACTIVATIONS, rng)
            return trainer.fit(trainer.fit_from_scratch(graph))

        with self.engine.open_worker_pool() as parallel_map:
            ensemble = parallel_map(fit_member, range(_ENSEMBLE_SIZE))
        out_of_fold_errors = [
            (member.predict(rows.x[fold_ids == fold]) - rows.y[fold_ids == fold]) ** 2
            for fold, member in enumerate(ensemble)
        ]
        ensemble_mse = np.concatenate(out_of_fold_errors).mean(axis=0)
        return ensemble, np.minimum(1.0, self._squared_residuals.mean(axis=0) / ensemble_mse)
