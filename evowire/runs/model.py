"""`Model`: one network of a front, with prediction, inspection and export on raw data."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any

import numpy as np

from evowire.data.anomaly_spec import DECISION_NAME, SCORE_NAME
from evowire.data.dataset import Dataset
from evowire.data.drift import generate_drift_warnings
from evowire.data.schema import Schema
from evowire.data.schema_fields import ClassLabel, Column, InputFeature, Target
from evowire.errors import InputError, emit_warning
from evowire.evaluation.anomalies import evaluate_scores
from evowire.evaluation.feature_effects import FeatureEffect, FeatureEffectAnalyzer
from evowire.evaluation.formatting import format_metrics
from evowire.evaluation.metrics import HoldoutEvaluator, compute_confusion_matrix
from evowire.evaluation.positive_class import find_class_code
from evowire.evaluation.thresholds import check_two_classes, compute_decision_threshold
from evowire.integer.calibration import CalibrationSet
from evowire.integer.compilation import compile_network
from evowire.integer.fixed_point import FixedPoint
from evowire.network.base import Network
from evowire.network.graph import FeedforwardNetwork, get_feedforward_network
from evowire.search.objectives import INTERNAL_SCORE_NAMES, ObjectiveContext, complete_scores
from evowire.search.state import Candidate
from evowire.settings import Settings
from evowire.storage.embedded_network import MEMBER_NAME, encode_embedded_network
from evowire.storage.run_directory import check_replaceable

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MAX_GENERATED_ROWS = 10_000_000  # This is also the row limit of an input table.
_NOISE_CLIP = 6.0  # A generator's input noise is clipped at this many standard deviations.
_MAX_DRIFT_WARNINGS = 10  # A wide table in different units would warn for every column.


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained network with the schema that encodes its inputs and decodes its outputs."""

    candidate: Candidate  # The network and scores from the search, before any refit.
    network: Network  # The final network: the refitted copy, if there is one.
    measures: dict[str, float]  # The holdout metrics of `network`.
    recommended: bool
    schema: Schema
    source_name: str  # The name of the run's data file, which an export must not overwrite.
    get_dataset: Callable[[], Dataset | None] = NoneType  # Returns None if it is unavailable.
    settings: Settings = field(default_factory=Settings)  # The run's.

    def __getstate__(self) -> dict[str, Any]:
        """Return the state to pickle, without the dataset."""
        return vars(self) | {"get_dataset": NoneType}

    def __repr__(self) -> str:
        return (
            f"<evowire.Model {self.id}: {self.synapses} synapses, test_error {self.test_error:.4g}>"
        )

    @property
    def id(self) -> int:
        return self.candidate.id

    @property
    def synapses(self) -> int:
        return self.network.synapses

    @property
    def train_error(self) -> float:
        return self.candidate.scores["train_error"]

    @property
    def test_error(self) -> float:
        return self.candidate.scores["test_error"]

    @property
    def holdout_error(self) -> float | None:
        return self.measures.get("holdout_error")

    @property
    def column_indices(self) -> list[int]:
        """Return the indices in `schema.columns` of the columns that the network uses."""
        return self.schema.get_used_columns(self.network.used_inputs)

    @property
    def columns(self) -> list[str]:
        """Return the names of the columns that the network uses."""
        return [self.schema.columns[index].name for index in self.column_indices]

    @property
    def input_names(self) -> list[str]:
        """Return the names of the used window features, or `columns` if the schema has none."""
        if not self.schema.has_window_features:
            return self.columns
        features = [self.schema.inputs[index] for index in self.network.used_inputs]
        names = [
            feature.get_source_name(self.schema.columns[feature.column_index])
            for feature in features
        ]
        return list(dict.fromkeys(names))

    @property
    def front_row(self) -> dict[str, Any]:
        """Return this model's row of front.csv, by column name."""
        leading_columns = {
            "id": self.id,
            "synapses": self.synapses,
            "train_error": self.train_error,
            "test_error": self.test_error,
            "holdout_error": self.holdout_error,
            "recommended": self.recommended,
        }
        scores = {
            name: value
            for name, value in self.candidate.scores.items()
            if name not in INTERNAL_SCORE_NAMES and name not in self.measures
        }
        return leading_columns | self.measures | scores | {"generation": self.candidate.generation}

    def read(self, data: Any, **layout: Any) -> np.ndarray:
        """Return `data` (a path, DataFrame or array) as raw rows, as exported models take them.

        Raw rows are the numeric values of `schema.columns`, before scaling and feature encoding.
        `layout` holds keyword arguments for `load_prediction_rows`.
        """
        raw_rows, _ = self.read_with_index_columns(data, **layout)
        return raw_rows

    def read_with_index_columns(
        self, data: Any, **layout: Any
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Return the raw rows of `data`, and the columns (such as file or date) that identify them.

        Emit up to `_MAX_DRIFT_WARNINGS` drift warnings. Raise InputError for a generator.
        """
        from evowire.data.loading import load_prediction_rows  # pandas is slow to import.

        if self.schema.is_generator:
            raise InputError("A generator takes no input rows. Sample it with: evowire sample DIR")
        raw_rows, index_columns = load_prediction_rows(
            data, self.schema, self.column_indices, **layout
        )
        # A column whose change is predicted may have a trend, so it is exempt from drift checks.
        trending_columns = {
            target.base_feature.column_index
            for target in self.schema.targets
            if target.base_feature
        }
        checked_columns = [index for index in self.column_indices if index not in trending_columns]
        if self.schema.anomaly:  # Unusual rows are what it is meant for.
            checked_columns = []
        drift_warnings = generate_drift_warnings(raw_rows, self.schema, checked_columns)
        for message in islice(drift_warnings, _MAX_DRIFT_WARNINGS):
            emit_warning(message)
        return raw_rows, index_columns

    def compute_outputs(self, raw_rows: np.ndarray) -> np.ndarray:
        """Return unscaled targets or probabilities, shape (rows, targets or classes).

        `raw_rows` is a result of `read`, with the shape (rows, *axes, columns).
        """
        return self.network.predict_targets(raw_rows, self.schema)

    def align_to_input_rows(self, values: np.ndarray, raw_rows: np.ndarray) -> np.ndarray:
        """Pad a forecast's `values`, one per window of `raw_rows`, to one per input row.

        The `warmup_row_count` leading rows, and the windows that `find_predictable_rows` rejects,
        get NaN. If the layout has no warm-up rows, return `values` unchanged.
        """
        warmup_row_count = self.schema.layout.warmup_row_count
        if not warmup_row_count:
            return values
        padding = np.full((warmup_row_count, *values.shape[1:]), np.nan)
        dtype = float if values.dtype == float else object
        aligned_values = np.concatenate([padding, values], dtype=dtype)
        aligned_values[warmup_row_count:][~self.schema.find_predictable_rows(raw_rows)] = np.nan
        return aligned_values

    def to_predictions(self, outputs: np.ndarray) -> np.ndarray:
        """Return class labels if classifying, else `outputs` without a last axis of size 1."""
        if self.schema.classes:
            class_codes = self.schema.predict_class_codes(outputs)
            return np.asarray(np.array(self.schema.classes)[class_codes])
        return outputs[..., 0] if outputs.shape[-1] == 1 else outputs

    def predict(self, data: Any) -> Any:
        """Return target values or class labels for `data`: a path, DataFrame or array.

        An anomaly network returns a DataFrame of `anomaly_score` and `is_anomaly` instead.
        """
        raw_rows = self.read(data)
        return self._postprocess_outputs(self.compute_outputs(raw_rows), raw_rows)

    def _postprocess_outputs(self, outputs: np.ndarray, raw_rows: np.ndarray) -> Any:
        if self.schema.anomaly:
            import pandas as pd

            return pd.DataFrame(self.to_anomaly_columns(outputs))
        return self.align_to_input_rows(self.to_predictions(outputs), raw_rows)

    def to_anomaly_columns(self, outputs: np.ndarray) -> dict[str, np.ndarray]:
        scores, decisions = self.schema.to_export_outputs(outputs[:, :1]).T
        return {SCORE_NAME: scores, DECISION_NAME: decisions > 0}

    def predict_proba(self, data: Any) -> np.ndarray:
        """Return probabilities for `data`, shape (rows, classes), ordered as `schema.classes`."""
        if not self.schema.classes:
            raise InputError(f"This is a {self.schema.task}, which has no probabilities.")
        raw_rows = self.read(data)
        return self.align_to_input_rows(self.compute_outputs(raw_rows), raw_rows)

    def retrain(self, data: Any, y: Any = None) -> Model:
        """Return a model with the same wiring, columns and integer units, trained on `data`.

        `data` is a table, or a directory of recordings. Without `y`, it includes the target. The
        weights are pulled towards the present ones, so a dozen rows can suffice. The result's
        `measures` have its `cross_validated_error`, and this model's as `previous_error`.
        """
        # These modules import pandas and Numba, which are slow.
        from evowire.data.labeled_rows import load_labeled_rows
        from evowire.data.loading import get_source_name
        from evowire.runs.retraining import retrain_network

        schema = self.schema
        if schema.task not in ("regression", "classification"):
            raise InputError(f"retrain needs a regression or classification, not {schema.task}.")
        if not (isinstance(self.network, FeedforwardNetwork) and schema.layout.is_read_from_table):
            raise InputError("retrain needs a feedforward or signal network that reads tables.")
        examples = load_labeled_rows(data, y, schema, self.settings, self.column_indices)
        old_dataset = self.get_dataset()
        result = retrain_network(self.network, schema, examples, get_source_name(data), old_dataset)
        errors = {
            "train_error": result.train_error,
            "test_error": result.metrics["cross_validated_error"],
        }
        context = ObjectiveContext.from_saved_network(
            result.network, schema, lambda: result.dataset
        )
        scores = complete_scores(errors, context, include_losses=False)
        model = replace(
            self,
            candidate=Candidate(self.id, 1, result.evaluation_network, scores, self.network.is_law),
            network=result.network,
            measures=result.metrics,
            recommended=True,
            source_name=result.dataset.source_name,
            # Without the old rows, only synthetic ones give the same integer units.
            get_dataset=(lambda: result.dataset) if old_dataset else NoneType,
        )
        with suppress(InputError):  # The network may have no integer form.
            model.measures.update(model.fixed_point().costs)
        return model

    @property
    def encoder(self) -> Model:
        """Return an autoencoder's encoder, as a model that predicts and exports the latent code."""
        network = self.network.encoder
        if not network:
            raise InputError("Only a network of --family autoencoder has an encoder.")
        targets = tuple(Target(f"code_{index + 1}") for index in range(network.shape[1]))
        schema = replace(self.schema, targets=targets, goal="targets")
        return replace(self, network=network, schema=schema)

    def sample(self, rows: int, seed: int = 0) -> pd.DataFrame:
        """Return `rows` samples from a generator, with input noise drawn from `seed`."""
        import pandas as pd

        if not self.schema.is_generator:
            raise InputError("Only a network of --family adversarial can generate rows.")
        if not 0 < rows <= _MAX_GENERATED_ROWS or seed < 0:
            raise InputError(
                f"rows must be from 1 to {_MAX_GENERATED_ROWS:,} and seed at least 0, "
                f"not rows={rows} and seed={seed}."
            )
        network, schema = self._prepare_export()
        noise = np.random.default_rng(seed).normal(size=(rows, network.shape[0]))
        samples = schema.decode_outputs(network.predict(schema.encode_inputs(noise)))
        return pd.DataFrame(samples, columns=schema.output_names)

    def _prepare_export(self) -> tuple[Network, Schema]:
        """Return the network and the schema to export. A generator's inputs are noise columns.

        A network of only dense layers is converted by `to_single_neurons`, so that every format
        supports it.
        """
        network = self.network.to_single_neurons()
        schema = self.schema
        if schema.is_generator:
            names = tuple(f"noise_{index + 1}" for index in range(network.shape[0]))
            columns = tuple(Column(name, "number", (), -_NOISE_CLIP, _NOISE_CLIP) for name in names)
            features = tuple(
                InputFeature(name, index, clip_min=-_NOISE_CLIP, clip_max=_NOISE_CLIP)
                for index, name in enumerate(names)
            )
            schema = Schema(columns, features, schema.targets, names)
        elif schema.is_autoencoder and not schema.axes:
            schema = replace(schema, goal="targets")
        return network, schema

    def _require_dataset(self) -> Dataset:
        dataset = self.get_dataset()
        if dataset is None:
            raise InputError("This needs the run's dataset, which a pickled model does not store.")
        return dataset

    def get_evaluation_network(self, dataset: Dataset | None = None) -> Network:
        """Return a network that has not trained on `dataset.get_evaluation_split()`.

        This is the final network if there are holdout rows, else the one from before the refit.
        `dataset` defaults to the run's.
        """
        if len((dataset or self._require_dataset()).holdout_indices):
            return self.network
        return self.candidate.network

    def confusion(self, dataset: Dataset | None = None) -> np.ndarray:
        """Return the holdout confusion matrix, shape (actual classes, predicted classes).

        Without holdout rows, use the test rows and the network from before the refit. `dataset`
        defaults to the run's.
        """
        if not self.schema.classes:
            raise InputError(f"A confusion matrix needs a classification, not {self.schema.task}.")
        dataset = dataset or self._require_dataset()
        _, row_indices = dataset.get_evaluation_split()
        network = self.get_evaluation_network(dataset)
        probabilities = network.predict_targets(dataset.x[row_indices], self.schema)
        return compute_confusion_matrix(probabilities, dataset.y[row_indices, 0], self.schema)

    def with_positive_class(self, label: ClassLabel) -> Model:
        """Return a copy without a threshold, whose metrics refer to the class `label`."""
        class_code = find_class_code(self.schema, label)
        return self._replace_schema(replace(self.schema, positive_class=class_code, threshold=None))

    def with_threshold(self, recall: float | None, precision: float | None) -> Model:
        """Return a copy with a decision threshold for the positive class, and recomputed metrics.

        The threshold reaches `recall`, or else `precision`, on the test rows. Raise InputError
        unless there are two classes.
        """
        check_two_classes(self.schema)
        dataset = self._require_dataset()
        networks = (self.candidate.network, self.network)
        class_code = dataset.get_positive_class(self.schema)
        threshold = compute_decision_threshold(networks, dataset, class_code, recall, precision)
        return self._replace_schema(replace(self.schema, threshold=threshold))

    def _replace_schema(self, schema: Schema) -> Model:
        """Return a copy with `schema` and with recomputed holdout metrics."""
        dataset = self._require_dataset()
        outputs = self.network.predict_scaled_outputs(dataset.x[dataset.holdout_indices], schema)
        metrics = self.measures | HoldoutEvaluator(dataset, schema).compute_metrics(outputs)
        return replace(self, schema=schema, measures=metrics)

    @property
    def threshold(self) -> float | None:
        if self.schema.anomaly:
            return self.schema.anomaly.threshold
        if not self.schema.threshold:
            return None
        _, probability = self.schema.threshold
        return probability

    def compute_feature_effects(self) -> list[FeatureEffect]:
        analyzer = FeatureEffectAnalyzer(self._require_dataset())
        return analyzer.compute_effects(self.get_evaluation_network())

    def importance(self) -> pd.Series:
        """Return each used input's permutation importance, by name, in descending order.

        It is the increase in error when the input is permuted among the holdout rows, or among the
        test rows if there are none.
        """
        import pandas as pd

        if self.schema.anomaly:
            raise InputError("--task anomaly has no target whose error would rank the inputs.")
        analyzer = FeatureEffectAnalyzer(self._require_dataset())
        effects = analyzer.compute_effects(self.get_evaluation_network(), max_curve_count=0)
        importances = {effect.name: effect.importance for effect in effects}
        return pd.Series(importances, name="importance", dtype=float)

    def effects(self) -> dict[str, pd.DataFrame]:
        """Return partial dependence by input name, shape (grid values, targets or classes)."""
        import pandas as pd

        output_names = [*self.schema.classes] or self.schema.output_names
        tables = {}
        for effect in self.compute_feature_effects():
            if effect.grid_values:
                index = pd.Index(effect.grid_values, name=effect.name)
                tables[effect.name] = pd.DataFrame(effect.partial_dependence, index, output_names)
        return tables

    def _repr_html_(self) -> str:
        from evowire.plots.style import render_notebook_html

        lines = [f"Network {self.id}: {self.synapses} synapses, test_error {self.test_error:.4g}"]
        lines += [f"{label} {text}" for label, (text, _) in format_metrics(self.measures).items()]
        return render_notebook_html(lines, self.draw)

    def equations(self) -> str:
        from evowire.export.equations import format_equations

        return format_equations(*self._prepare_feedforward_export())

    def to_sympy(self) -> Any:
        """Return a SymPy expression in the columns' names and units, one per target or class."""
        from evowire.export.symbolic import to_sympy

        return to_sympy(*self._prepare_feedforward_export())

    def fixed_point(self) -> FixedPoint:
        """Return the integer-only form of the model, which `--format c-fixed` exports."""
        network, schema = self._prepare_feedforward_export()
        calibration_set = CalibrationSet.from_dataset(schema, self.get_dataset())
        program = compile_network(network, calibration_set)
        return FixedPoint(program, calibration_set, self.read, self._postprocess_outputs)

    def compute_fixed_point_metrics(self) -> dict[str, float]:
        """Return the fixed-point model's costs (such as flash bytes) and holdout metrics.

        The metrics are omitted without a dataset or holdout rows, or if the exported targets differ
        from the dataset's, as for an encoder.
        """
        fixed_point = self.fixed_point()
        dataset = self.get_dataset()
        if dataset is None or dataset.schema.targets != fixed_point.calibration_set.schema.targets:
            return dict(fixed_point.costs)
        if spec := self.schema.anomaly:
            metrics = evaluate_scores(fixed_point.compute_outputs, spec.threshold, dataset)
            return metrics | fixed_point.costs
        outputs = fixed_point.compute_scaled_outputs(dataset.x[dataset.holdout_indices])
        return HoldoutEvaluator(dataset, self.schema).compute_metrics(outputs) | fixed_point.costs

    def _prepare_feedforward_export(self) -> tuple[FeedforwardNetwork, Schema]:
        network, schema = self._prepare_export()
        feedforward_network = get_feedforward_network(network)
        if not feedforward_network:
            raise InputError(
                "Only dense layers can be converted to equations or integer arithmetic. "
                "Export this network with --format keras."
            )
        return feedforward_network, schema

    def draw(self, ax: Axes | None = None) -> Axes:
        from evowire.plots.wiring import draw

        return draw(self.network, ax, self.schema.input_group_names, self.schema.output_labels)

    def to_keras(self) -> Any:
        """Return a Keras model of built-in layers, from raw rows to targets or probabilities."""
        from evowire.export.keras_file import build_end_to_end_model

        return build_end_to_end_model(*self._prepare_export())

    def export(self, format: str, path: str | Path, prefix: str = "evowire") -> list[Path]:
        """Write the model to `path` in `format`, and return the paths of the written files.

        `format` is a `--format` value of `evowire export`. `prefix` starts the names of generated C
        symbols. Raise InputError if `path` would overwrite the run's data or a file of any run.
        """
        check_replaceable(Path(path), self.source_name)
        return self.write_export(format, Path(path), prefix)

    def write_export(self, format: str, path: Path, prefix: str = "evowire") -> list[Path]:
        """Write the model and return the paths as `export` does, without its check of `path`."""
        from evowire.export import export_network
        from evowire.export.request import ExportRequest

        request = ExportRequest(path, prefix, self.fixed_point)
        is_table_network = self.settings.family == "feedforward" and not self.schema.anomaly
        if format == "keras" and is_table_network and isinstance(self.network, FeedforwardNetwork):
            request.archive_members[MEMBER_NAME] = encode_embedded_network(
                self.network, self.schema
            )
        return export_network(*self._prepare_export(), format, request)
