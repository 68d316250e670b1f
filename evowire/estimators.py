"""scikit-learn estimators that wrap `evolve`."""

import inspect
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, OutlierMixin, RegressorMixin
from sklearn.utils import check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from evowire.api import evolve
from evowire.data.parsed_column import ParsedColumn
from evowire.data.splits import MIN_ROWS
from evowire.data.tables.cells import ParsedCells
from evowire.data.tables.frames import Table, build_table, to_pandas
from evowire.data.tables.targets import validate_weights
from evowire.data.tables.timestamps import find_timestamps, is_sorted
from evowire.errors import InputError
from evowire.runs.model import Model
from evowire.runs.run import Run
from evowire.storage.run_directory import find_unused_directory

# With metadata routing enabled, a Pipeline forwards only requested arguments, and it cannot infer
# them from `**pick_options`.
_PICK_REQUESTS = {name: True for name in inspect.signature(Run.pick).parameters if name != "self"}


class _BaseEvoWireEstimator(BaseEstimator):
    def __init__(
        self,
        *,
        genome: str | None = None,
        engine: str | None = None,
        objectives: Any = None,
        generations: int | None = None,
        time: float | str | None = None,
        population: int | None = None,
        max_synapses: int | None = None,
        activations: Any = None,
        test: float | None = None,
        holdout: float = 0.0,
        refit: bool | None = None,
        jobs: int | None = None,
        random_state: Any = 0,
        out: Any = None,
        verbose: bool = False,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.genome = genome
        self.engine = engine
        self.objectives = objectives
        self.generations = generations
        self.time = time
        self.population = population
        self.max_synapses = max_synapses
        self.activations = activations
        self.test = test
        self.holdout = holdout
        self.refit = refit
        self.jobs = jobs
        self.random_state = random_state
        self.out = out
        self.verbose = verbose
        self.settings = settings

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        return state | {"run_": self.run_.copy_with_trimmed_dataset()} if "run_" in state else state

    def _validate_features(self, X: Any, reset: bool) -> Any:
        """Return `X` validated as an array or, if it is a DataFrame, with its dtypes unchanged.

        If `reset`, set `n_features_in_` and `feature_names_in_`. Otherwise, check `X` against them,
        and give a DataFrame the run's column names by position.
        """
        X = to_pandas(X)
        if isinstance(X, pd.DataFrame):
            validate_data(self, X, reset=reset, skip_check_array=True)
            if reset:
                return X
            return X.set_axis(self.run_.schema.table_columns[: X.shape[1]], axis="columns")
        min_row_count = MIN_ROWS if reset else 1
        return validate_data(
            self, X, reset=reset, ensure_all_finite="allow-nan", ensure_min_samples=min_row_count
        )

    def _run_search(self, X: Any, y: Any, sample_weight: Any, task: str) -> Self:
        """Call `evolve` with this estimator's parameters, set `run_` and `front_`, return self."""
        check_consistent_length(X, y)
        extra_settings = self.settings or {}
        if extra_settings.keys() & {"window", "segment", "family"}:
            raise InputError(
                "The estimators accept only tabular data. "
                "For window, segment or family, use evolve."
            )
        if sample_weight is not None:
            sample_weight = _validate_sample_weight(sample_weight, len(X))
        table = build_table(X, include_index=False)
        if _is_order_independent(table) and not extra_settings.get("ordered"):
            row_indices, sample_weight = _canonicalize_rows(X, sample_weight)
            X = X.take(row_indices, axis=0)
            y = None if y is None else y.take(row_indices, axis=0)
        arguments = self.get_params(deep=False)
        del arguments["settings"]
        seed = arguments.pop("random_state")
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        arguments |= {"seed": int(seed), "split_seed": int(seed), "task": task} | extra_settings
        keep_values: Any = extra_settings.get("keep") or ()
        if np.isscalar(keep_values):
            keep_values = [keep_values]
        arguments["keep"] = [*keep_values, *table.frame]  # No column is dropped as an identifier.
        if arguments["out"]:  # A second fit must not overwrite the first run.
            arguments["out"] = find_unused_directory(Path(arguments["out"]))
        self.run_ = evolve(X, y, sample_weight=sample_weight, **arguments)
        self.front_ = self.run_.front
        return self

    def pick(self, **pick_options: Any) -> Model:
        """Return the model that `pick_options` select from the front, or the recommended model.

        The options are those of `Run.pick`, such as `id`, `max_synapses` and `max_error`.
        """
        check_is_fitted(self)
        return self.run_.pick(**pick_options)

    def _pick_and_read(self, X: Any, pick_options: dict[str, Any]) -> tuple[Model, np.ndarray]:
        """Return the model that `pick_options` select, and `X` as its unscaled input array."""
        model = self.pick(**pick_options)
        return model, model.read(self._validate_features(X, reset=False))


class EvoWireRegressor(RegressorMixin, _BaseEvoWireEstimator):
    """A scikit-learn regressor that evolves a Pareto front of networks.

    The parameters are the settings of `evowire.evolve`, and None selects a setting's default.
    `settings` is a dictionary of further settings. `random_state` seeds the split and the search.

    After `fit`, `front_` is the front as a DataFrame, and `run_` is the `Run`. `predict` uses the
    recommended network, unless it receives options of `Run.pick`.
    """

    __metadata_request__predict = _PICK_REQUESTS

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X = self._validate_features(X, reset=True)
        y = to_pandas(y)
        target_values = check_array(_require_target(y), ensure_2d=False, input_name="y")
        self._target_shape = target_values.shape[1:]
        targets = y if isinstance(y, pd.Series | pd.DataFrame) else target_values
        return self._run_search(X, targets, sample_weight, "regression")

    def predict(self, X: Any, **pick_options: Any) -> np.ndarray:
        model, raw_inputs = self._pick_and_read(X, pick_options)
        return model.compute_outputs(raw_inputs).reshape(-1, *self._target_shape)

    def predict_interval(
        self, X: Any, level: float = 0.9, **pick_options: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bounds of the prediction intervals of `X` at coverage `level`.

        They are calibrated on the holdout rows, so `holdout` must be greater than 0. `pick_options`
        are those of `pick`.
        """
        model, raw_inputs = self._pick_and_read(X, pick_options)
        uncertainty_estimator = self.run_.get_uncertainty_estimator(id=model.id)
        lower_bounds, upper_bounds = uncertainty_estimator.predict_interval(raw_inputs, level)
        shape = (-1, *self._target_shape)
        return lower_bounds.reshape(shape), upper_bounds.reshape(shape)


class EvoWireClassifier(ClassifierMixin, _BaseEvoWireEstimator):
    """A classifier with the parameters of `EvoWireRegressor`. Its errors are log losses."""

    __metadata_request__predict = _PICK_REQUESTS
    __metadata_request__predict_proba = _PICK_REQUESTS

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X = self._validate_features(X, reset=True)
        y = to_pandas(y)
        labels = column_or_1d(_require_target(y), warn=True)
        check_classification_targets(
            check_array(labels, ensure_2d=False, dtype=None, input_name="y")
        )
        self.classes_, class_indices = np.unique(labels, return_inverse=True)
        if sample_weight is not None:
            weights = _validate_sample_weight(sample_weight, len(class_indices))
            if len(np.unique(class_indices[weights > 0])) < 2:
                raise InputError(
                    "Only one class has a positive sample_weight. At least two classes need one."
                )
        # A Categorical prevents labels from being merged or parsed as missing values.
        categories = pd.Categorical.from_codes(class_indices, self.classes_)
        targets = pd.Series(categories, name=getattr(y, "name", None))
        self._run_search(X, targets, sample_weight, "classification")
        index_by_label = {label: index for index, label in enumerate(self.classes_.tolist())}
        self._trained_class_indices = [index_by_label[label] for label in self.run_.schema.classes]
        return self

    def predict_proba(self, X: Any, **pick_options: Any) -> np.ndarray:
        model, raw_inputs = self._pick_and_read(X, pick_options)
        probabilities = np.zeros((len(raw_inputs), len(self.classes_)))
        probabilities[:, self._trained_class_indices] = model.compute_outputs(raw_inputs)
        return probabilities

    def predict(self, X: Any, **pick_options: Any) -> np.ndarray:
        model, raw_inputs = self._pick_and_read(X, pick_options)
        class_codes = model.schema.predict_class_codes(model.compute_outputs(raw_inputs))
        class_indices = np.array(self._trained_class_indices)[class_codes]
        return np.asarray(self.classes_[class_indices])


class EvoWireOutlierDetector(OutlierMixin, _BaseEvoWireEstimator):
    """An outlier detector that is fitted on normal rows, with the parameters of the regressor.

    `settings={"false_positive_rate": 0.05}` sets the fraction of normal rows that it may flag.
    As in scikit-learn, `predict` returns -1 for an anomaly, and a lower score is more anomalous.
    """

    __metadata_request__predict = _PICK_REQUESTS

    def fit(self, X: Any, y: Any = None) -> Self:
        self._run_search(self._validate_features(X, reset=True), None, None, "anomaly")
        self.offset_ = -self.run_.pick().measures["threshold"]
        return self

    def score_samples(self, X: Any, **pick_options: Any) -> np.ndarray:
        """Return the negated anomaly score of each row of `X`."""
        model, raw_inputs = self._pick_and_read(X, pick_options)
        return np.asarray(-model.compute_outputs(raw_inputs)[:, 0])

    def decision_function(self, X: Any, **pick_options: Any) -> np.ndarray:
        """Return the picked network's threshold minus the anomaly score: negative for anomalies."""
        return (
            self.score_samples(X, **pick_options) + self.pick(**pick_options).measures["threshold"]
        )

    def predict(self, X: Any, **pick_options: Any) -> np.ndarray:
        return np.where(self.decision_function(X, **pick_options) < 0, -1, 1)


def _require_target(y: Any) -> Any:
    if y is None:
        raise ValueError("This estimator requires y to be passed, but the target y is None.")
    return y


def _validate_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray:
    """Return `sample_weight` as a float array of shape (`row_count`,), broadcasting a scalar.

    Raise InputError if the shape differs, a weight is negative or not finite, or all are 0.
    """
    if np.isscalar(sample_weight):
        sample_weight = np.full(row_count, sample_weight)
    return validate_weights(sample_weight, row_count)


def _is_order_independent(table: Table) -> bool:
    """Return whether `table` is entirely numeric and has no time index or sorted timestamps."""
    if (
        not all(map(pd.api.types.is_numeric_dtype, table.frame.dtypes))
        or table.datetime_index is not None
    ):
        return False
    columns = [
        ParsedColumn(name, "number", ParsedCells.from_values(cells).values)
        for name, cells in table.frame.items()
    ]
    return not any(is_sorted(timestamps.values) for timestamps in find_timestamps(columns))


def _canonicalize_rows(X: Any, sample_weight: np.ndarray | None) -> tuple[np.ndarray, Any]:
    """Return the row indices of `X` sorted by row hash, and the `sample_weight` of those rows.

    Integer weights with a mean of at most 5 become repeated indices, and None is returned for them.
    scikit-learn requires that neither row order nor weighting versus repeating changes the model.
    """
    row_indices = np.argsort(
        pd.util.hash_pandas_object(pd.DataFrame(X, copy=False), index=False).to_numpy(),
        kind="stable",
    )
    if sample_weight is None:
        return row_indices, None
    if not (sample_weight % 1).any() and 0 < sample_weight.mean() <= 5:
        return row_indices.repeat(sample_weight[row_indices].astype(int)), None
    return row_indices, sample_weight[row_indices]
