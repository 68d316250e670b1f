"""scikit-learn's tree ensembles, fitted on `Rows` and predicting the outputs of a network.

scikit-learn takes 0.6 s to import, so it is imported on first use. Boosting runs on one OpenMP
thread: a process that has started more of them can deadlock after a fork.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from evowire.data.rows import Rows
from evowire.losses import LOG_LINK, Loss

# Boosting processes at most this many values, in a few seconds. Each tree counts as its rows times
# its inputs, plus an overhead.
_BOOSTING_BUDGET = 2.5e8
_TREE_OVERHEAD = 2.5e5
_BOOSTING_ROUND_RANGE = (40, 400)
_LEARNING_RATE_RANGE = (0.1, 0.3)
_MIN_LEARNING_RATE_SUM = 12.0  # With few rounds, the learning rate rises to reach this sum.
_EARLY_STOPPING_ROUNDS = 15
_BIN_COUNT = 255
_MAX_VALUES_PER_TREE = 250_000  # Leaves times outputs. This bounds the memory of extra trees.
_MAX_INPUTS_PER_SPLIT = 32
_MIN_SHARED_INPUTS = 64
_OWN_INPUT_COUNT = 16
_MAX_RANKING_ROWS = 4000
_RANKING_TREE_COUNT = 32
_MIN_PROBABILITY = 1e-7  # The probability of a class that the training rows lack.


@dataclass(frozen=True)
class TreeModel:
    """One fitted classifier, or fitted regressors whose predictions are stacked by target."""

    estimators: tuple[Any, ...]
    loss: Loss
    output_count: int
    clips_predictions: bool = False
    bin_edges: tuple[np.ndarray, ...] = ()  # If set, the estimators read each input's bin index.
    input_indices: np.ndarray | None = None  # If set, they read only these inputs.
    inputs_by_target: tuple[np.ndarray, ...] = ()  # If set, each regressor's subset of those.

    @property
    def is_boosted(self) -> bool:
        return bool(self.bin_edges)

    @property
    def round_count(self) -> int:
        """The largest number of boosting rounds of any estimator."""
        return max(getattr(estimator, "n_iter_", 1) for estimator in self.estimators)

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return scaled targets or logits for the inputs `x`, shape (rows, outputs)."""
        if self.input_indices is not None:
            x = x[:, self.input_indices]
        if self.bin_edges:
            x = _to_bin_indices(x, self.bin_edges)
        link = self.loss.link
        with limit_openmp_threads():
            if self.loss.task != "classification":
                selections: Any = self.inputs_by_target or [slice(None)] * len(self.estimators)
                predictions = np.column_stack(
                    [
                        estimator.predict(x[:, inputs])
                        for estimator, inputs in zip(self.estimators, selections, strict=True)
                    ]
                )
            else:
                (classifier,) = self.estimators
                class_count = self.output_count + link.reference_class_count
                predictions = np.full((len(x), class_count), _MIN_PROBABILITY)
                predictions[:, classifier.classes_] += classifier.predict_proba(x)
        predictions = predictions[:, link.reference_class_count :]
        if self.clips_predictions:
            predictions = link.clip_predictions(predictions)
        return link.to_outputs(predictions)


@contextmanager
def limit_openmp_threads() -> Iterator[None]:
    """Limit OpenMP to one thread in the calling thread."""
    import sklearn.ensemble  # noqa: F401  The limit applies only to libraries that are loaded.

    with threadpool_limits(1, "openmp"):
        yield


@contextmanager
def ignore_class_count_warning() -> Iterator[None]:
    """Silence scikit-learn's doubt that many classes of few rows are classes, in all threads."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")
        yield


def _compute_bin_edges(values: np.ndarray) -> np.ndarray:
    """Return fewer than `_BIN_COUNT` ascending edges, each halfway between two distinct `values`.

    A frequent value counts as one bin. scikit-learn's own quantiles would spend many bins on it,
    and merge the rare values between which a decisive threshold can lie.
    """
    distinct_values, counts = np.unique(values, return_counts=True)
    midpoints = (distinct_values[1:] + distinct_values[:-1]) / 2
    if len(distinct_values) <= _BIN_COUNT:
        return midpoints
    cumulative_counts = np.cumsum(np.minimum(counts, len(values) / _BIN_COUNT))[:-1]
    levels = np.linspace(0, cumulative_counts[-1], _BIN_COUNT - 1)
    return np.asarray(midpoints[np.unique(np.searchsorted(cumulative_counts, levels))])


def _to_bin_indices(x: np.ndarray, bin_edges: Sequence[np.ndarray]) -> np.ndarray:
    columns = [np.searchsorted(edges, values) for edges, values in zip(bin_edges, x.T, strict=True)]
    return np.column_stack(columns).astype(float)


def _select_inputs_by_target(rows: Rows) -> tuple[np.ndarray, ...]:
    """Return the inputs that each target's trees may read, or () if they may read all.

    Many targets with many inputs, as in a long forecast, exceed the budget even with the fewest
    rounds. Each then gets the inputs that extra trees rank highest for all targets, and those that
    orthogonal matching pursuit selects for it alone.
    """
    from sklearn.linear_model import orthogonal_mp_gram

    input_count, target_count = rows.x.shape[1], rows.y.shape[1]
    cost_per_input = _BOOSTING_ROUND_RANGE[0] * target_count * len(rows)
    shared_count = max(int(_BOOSTING_BUDGET / cost_per_input), _MIN_SHARED_INPUTS)
    if rows.is_classification or target_count == 1 or input_count <= 2 * shared_count:
        return ()
    sample = rows.select_rows(slice(None, None, ceil(len(rows) / _MAX_RANKING_ROWS)))
    (forest,) = fit_extra_trees(sample, _RANKING_TREE_COUNT, 5, 0).estimators
    shared_inputs = np.argsort(-forest.feature_importances_, stable=True)[:shared_count]
    x = rows.x - rows.x.mean(axis=0, dtype=float)
    x /= np.linalg.norm(x, axis=0) + 1e-9
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Orthogonal matching pursuit ended prematurely")
        coefficients = orthogonal_mp_gram(x.T @ x, x.T @ rows.y, n_nonzero_coefs=_OWN_INPUT_COUNT)
    return tuple(np.union1d(shared_inputs, np.flatnonzero(column)) for column in coefficients.T)


def fit_boosting(
    rows: Rows, stopping_criterion: Rows | int, seed: int, parallel_map: Callable[..., Any] = map
) -> TreeModel:
    """Return gradient-boosted trees fitted on `rows`, one ensemble for each regression target.

    `stopping_criterion` is the validation rows for early stopping, or else the number of rounds.
    """
    from sklearn.dummy import DummyClassifier
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    output_count = rows.y.shape[1]
    round_cost = output_count * (rows.x.size + _TREE_OVERHEAD)
    max_rounds = int(np.clip(_BOOSTING_BUDGET / round_cost, *_BOOSTING_ROUND_RANGE))
    parameters = {
        "max_iter": stopping_criterion if isinstance(stopping_criterion, int) else max_rounds,
        "learning_rate": np.clip(_MIN_LEARNING_RATE_SUM / max_rounds, *_LEARNING_RATE_RANGE),
        "max_leaf_nodes": int(np.clip(len(rows) // 100, 4, 31)),
        "min_samples_leaf": int(np.clip(len(rows) // 50, 2, 8)),
        "max_features": 0.4,
        "l2_regularization": 0.3,
        "n_iter_no_change": _EARLY_STOPPING_ROUNDS,
        "random_state": seed,
    }
    if rows.loss.link is LOG_LINK:
        parameters["loss"] = "poisson"
    elif rows.loss.quantile:
        parameters |= {"loss": "quantile", "quantile": rows.loss.quantile}
    if "loss" in parameters:  # A rate or a quantile needs more rows than a mean does.
        parameters["min_samples_leaf"] = int(np.clip(len(rows) // 50, 2, 50))
    bin_edges = tuple(map(_compute_bin_edges, rows.x.T))
    x = _to_bin_indices(rows.x, bin_edges)
    if isinstance(stopping_criterion, Rows):
        validation_x = _to_bin_indices(stopping_criterion.x, bin_edges)
    inputs_by_target = _select_inputs_by_target(rows)

    def fit_estimator(estimator_class: Any, target_index: int) -> Any:
        inputs = inputs_by_target[target_index] if inputs_by_target else slice(None)
        y = _get_labels(rows, target_index)
        validation_arguments = {}
        if isinstance(stopping_criterion, Rows):
            validation_y = _get_labels(stopping_criterion, target_index)
            row_mask = np.isin(validation_y, y) | (not rows.is_classification)
            if row_mask.any():
                validation_arguments = {
                    "X_val": validation_x[row_mask][:, inputs],
                    "y_val": validation_y[row_mask],
                    "sample_weight_val": stopping_criterion.weights[row_mask],
                }
        estimator = estimator_class(early_stopping=bool(validation_arguments), **parameters)
        weights = rows.weights if np.ptp(rows.weights) else None  # Without weights it is faster.
        return estimator.fit(x[:, inputs], y, weights, **validation_arguments)

    with limit_openmp_threads():
        if not rows.is_classification:
            fit_regressor = partial(fit_estimator, HistGradientBoostingRegressor)
            estimators = list(parallel_map(fit_regressor, range(output_count)))
        elif np.ptp(rows.class_codes):
            estimators = [fit_estimator(HistGradientBoostingClassifier, 0)]
        else:
            estimators = [DummyClassifier().fit(rows.x, rows.class_codes)]
    return TreeModel(
        tuple(estimators),
        rows.loss,
        output_count,
        bin_edges=bin_edges,
        inputs_by_target=inputs_by_target,
    )


def _get_labels(rows: Rows, target_index: int) -> np.ndarray:
    """Return the class codes of `rows`, or in regression the target at `target_index`."""
    return rows.class_codes if rows.is_classification else rows.y[:, target_index]


def fit_extra_trees(rows: Rows, tree_count: int, min_leaf_rows: int, seed: int) -> TreeModel:
    """Return `tree_count` extremely randomized trees fitted on `rows`.

    Each leaf has at least `min_leaf_rows` rows, and more if `rows` has very many target values.
    """
    from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor

    estimator_class = ExtraTreesClassifier if rows.is_classification else ExtraTreesRegressor
    estimator = estimator_class(
        tree_count,
        min_samples_leaf=max(min_leaf_rows, ceil(rows.y.size / _MAX_VALUES_PER_TREE)),
        max_features=min(ceil(rows.x.shape[1] / 2), _MAX_INPUTS_PER_SPLIT),
        random_state=seed,
    )
    estimator.fit(rows.x, get_forest_targets(rows), rows.weights)
    return TreeModel((estimator,), rows.loss, rows.y.shape[1], clips_predictions=True)


def get_forest_targets(rows: Rows) -> np.ndarray:
    """Return the targets of `rows` in the shape that scikit-learn's forests expect."""
    return _get_labels(rows, 0) if rows.is_classification or rows.y.shape[1] == 1 else rows.y
