"""The encoding of a table's columns as network inputs, and of network outputs as predictions.

`predict` and every export read only these dataclasses. A *raw* row has one float for each column:
a category code, or else a number, a time in seconds or a date in days since 1970, minus the
column's origin. NaN is a missing value. An image, a sequence or a graph has such floats at each
position. In a graph they are followed by the node's row of the adjacency matrix.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from evowire.data.anomaly_spec import DECISION_NAME, AnomalySpec
from evowire.data.layouts import ForecastLayout, Layout, TableLayout
from evowire.data.schema_fields import ClassLabel, Column, InputFeature, Target
from evowire.data.transforms import NumPyOutputAlgebra, decode_output
from evowire.data.window_features import compute_window_features
from evowire.losses import LOG_LINK, Loss, get_default_loss, get_loss

Goal = Literal["targets", "reconstruction", "generation"]
IntegerObjective = Literal["flash", "instructions"]
DecimalSeparator = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first", "year-first"]


@dataclass(frozen=True)
class Schema:
    columns: tuple[Column, ...]
    inputs: tuple[InputFeature, ...]
    targets: tuple[Target, ...]
    table_columns: tuple[str, ...]  # all of the table's names, to match a file without a header
    missing_markers: tuple[str, ...] = ()
    decimal_separator: DecimalSeparator | None = None
    date_order: DateOrder | None = None
    layout: Layout = field(default_factory=TableLayout)
    goal: Goal = "targets"  # with any other goal, the targets are the inputs
    loss_name: str | None = None  # None for the task's default loss
    channel_fill_values: tuple[float, ...] = ()  # by column, if the inputs are window features
    class_weights: tuple[float, ...] = ()  # the loss weight of each class's rows
    threshold: tuple[int, float] | None = None  # a class code and its decision threshold
    positive_class: int | None = None  # a code in a binary task; None for the minority class
    integer_objective: IntegerObjective = "flash"  # the cost that integer C is compiled for
    anomaly: AnomalySpec | None = None  # if set, the one target is an anomaly score

    @property
    def axes(self) -> tuple[int, ...]:
        """The sizes of an example's axes, before that of its columns."""
        return self.layout.axes

    @property
    def has_targets(self) -> bool:
        return self.goal == "targets"

    @property
    def is_autoencoder(self) -> bool:
        return self.goal == "reconstruction"

    @property
    def is_generator(self) -> bool:
        return self.goal == "generation"

    @property
    def has_window_features(self) -> bool:
        return bool(self.channel_fill_values)

    @property
    def has_pooled_features(self) -> bool:
        """Whether the inputs are window features of recordings or sequences, not of a forecast."""
        return self.has_window_features and self.layout.name == "sequence"

    @property
    def input_directions(self) -> np.ndarray | None:
        """Each input's `direction`, or None if there is no monotonic constraint."""
        directions = np.array([feature.direction for feature in self.inputs])
        return directions if directions.any() else None

    @property
    def has_flat_inputs(self) -> bool:
        """Whether the network's input is a vector, without spatial or time axes."""
        return self.has_window_features or not self.axes

    @property
    def classes(self) -> tuple[ClassLabel, ...]:
        return self.targets[0].classes if self.targets else ()

    @property
    def task(self) -> str:
        if not self.has_targets:
            return self.goal
        if self.anomaly:
            return "anomaly detection"
        return "classification" if self.classes else "regression"

    @property
    def output_description(self) -> str:
        """A short description of the network's outputs."""
        if not self.has_targets:
            return f"{self.layout.name}s" if self.axes else f"{len(self.targets):,} columns"
        names = [target.name for target in self.targets]
        if (horizon := self.layout.steps_per_target) > 2:
            step_ranges = zip(names[::horizon], names[horizon - 1 :: horizon], strict=True)
            names = [f"{first_name} to {last_name}" for first_name, last_name in step_ranges]
        return ", ".join(names)

    @property
    def loss(self) -> Loss:
        default_loss = get_default_loss(len(self.classes), self.is_generator)
        return get_loss(self.loss_name) if self.loss_name else default_loss

    @property
    def has_log_link(self) -> bool:
        """Whether the log-scaled targets are compared as rates, instead of by their logarithms."""
        return self.loss.link is LOG_LINK

    @property
    def network_shape(self) -> tuple[int, int]:
        """The network's input count and output count."""
        position_count = 1 if self.has_targets else math.prod(self.axes)
        return len(self.inputs), len(self.output_names) * position_count

    @property
    def input_group_names(self) -> list[str]:
        """The name of each input, or of its column if that has several one-hot inputs."""
        indicator_counts = Counter(
            feature.column_index for feature in self.inputs if feature.match_value is not None
        )
        column_names = {
            index: column.name
            for index, column in enumerate(self.columns)
            if column.categories and indicator_counts[index] > 1
        }
        return [column_names.get(feature.column_index, feature.name) for feature in self.inputs]

    @property
    def output_names(self) -> list[str]:
        """The names of the network's output nodes."""
        names = [str(label) for label in self.classes] or [target.name for target in self.targets]
        return names[self.loss.link.reference_class_count :]

    @property
    def output_labels(self) -> list[str]:
        """The output nodes' labels in a diagram, where a class is prefixed with its column."""
        prefix = f"{self.output_description}=" if self.classes else ""
        return [prefix + name for name in self.output_names]

    @property
    def error_name(self) -> str:
        name = self.loss.error_name
        if self.anomaly:
            return f"{name} of the score"
        if self.loss.task != "regression":
            return name
        if not self._has_common_unit:
            return f"{name} of standardised {'targets' if self.has_targets else 'columns'}"
        is_logarithmic = self.targets[0].is_log_scaled and not self.has_log_link
        return f"{name} of the logarithm" if is_logarithmic else name

    def get_error_scale(self, target: Target) -> float:
        """Return the factor from an error on the encoded `target` to one in its own units."""
        return math.exp(target.shift) if self.has_log_link else target.scale

    def compute_error(self, loss: float) -> float:
        """Convert a mean `loss` on scaled targets to the error that is reported to users."""
        scale = self.get_error_scale(self.targets[0]) if self._has_common_unit else 1.0
        return self.loss.compute_error(loss, scale)

    @property
    def _has_common_unit(self) -> bool:
        if self.is_autoencoder:
            return len({target.scale for target in self.targets}) == 1
        is_single_forecast = (
            len(self.targets) == self.layout.steps_per_target
            and self.targets[0].base_feature is not None
        )
        return self.has_targets and (len(self.targets) == 1 or is_single_forecast)

    @property
    def block_row_count(self) -> int:
        """The number of rows to encode at once, which bounds the memory of temporary copies."""
        position_count = 8 * 32_768 if self.has_window_features else 32_768
        return max(position_count // math.prod(self.axes), 256)

    def compute_valid_mask(self, raw_rows: np.ndarray) -> np.ndarray:
        """Return a mask of shape (rows, *axes) that is False at padded positions."""
        values = raw_rows[..., : len(self.columns)]
        if not self.layout.padding:
            return np.ones(raw_rows.shape[:-1], bool)
        return np.asarray(
            (~np.isnan(values) & ((values != 0) | (self.layout.padding == "nan"))).any(-1)
        )

    def generate_synthetic_rows(self, row_count: int) -> np.ndarray:
        """Return `row_count` raw rows, sampled uniformly from the training ranges."""
        rng = np.random.default_rng(0)
        shape = (row_count, *self.axes)
        columns: list[np.ndarray] = []
        for column in self.columns:
            if column.categories:
                columns.append(rng.integers(len(column.categories), size=shape))
            else:
                columns.append(rng.uniform(column.train_min, column.train_max, shape))
        adjacency_columns = [np.ones(shape)] * self.layout.adjacency_width
        return np.stack([*columns, *adjacency_columns], axis=-1, dtype=float)

    def find_past_columns(self) -> dict[str, int]:
        """Return, by target name, the index of the numeric column that holds its past values."""
        return {
            column.table_name: index
            for index, column in enumerate(self.columns)
            if column.role == "past" and column.kind == "number"
        }

    def get_used_columns(self, input_indices: np.ndarray) -> list[int]:
        """Return the sorted indices of the columns that `input_indices` read.

        Those of the targets' bases and of an anomaly network's range check are included.
        """
        features = [self.inputs[index] for index in input_indices]
        features += [target.base_feature for target in self.targets if target.base_feature]
        column_indices = set(self.anomaly.checked_columns if self.anomaly else ())
        for feature in features:
            if feature.window_feature:
                column_indices |= feature.window_feature.channels
            else:
                column_indices.add(feature.column_index)
        return sorted(column_indices)

    def extract_feature_values(
        self, features: Sequence[InputFeature], raw_rows: np.ndarray
    ) -> np.ndarray:
        """Return the unscaled values of `features` in `raw_rows`, shape (rows, features)."""
        if not self.has_window_features:
            return raw_rows[:, [feature.column_index for feature in features]]
        window_features = [feature.window_feature for feature in features if feature.window_feature]
        value_blocks = [
            compute_window_features(
                window_features, block.astype(float), self.axes[0], self.channel_fill_values
            )
            for block in np.array_split(raw_rows, len(raw_rows) // self.block_row_count + 1)
        ]
        return np.concatenate(value_blocks)

    def compute_target_bases(self, raw_rows: np.ndarray | None) -> np.ndarray | float:
        """Return the value of each target's `base_feature` in `raw_rows`, shape (rows, targets).

        Return the scalar 0.0 if `raw_rows` is None or no target has a `base_feature`.
        """
        base_features = {
            index: target.base_feature
            for index, target in enumerate(self.targets)
            if target.base_feature
        }
        if raw_rows is None or not base_features:
            return 0.0
        bases = np.zeros((len(raw_rows), len(self.targets)))
        bases[:, list(base_features)] = self.extract_feature_values(
            list(base_features.values()), raw_rows
        )
        return bases

    def encode_inputs(
        self, raw_rows: np.ndarray, input_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Encode `raw_rows`, shape (rows, *axes, columns), as float32 (rows, *axes, inputs).

        If `input_indices` is given, all other inputs are 0. In a padded layout, the inputs are
        followed by a mask channel that is 0 for padding, and then by any adjacency matrix.
        """
        indices = range(len(self.inputs)) if input_indices is None else input_indices
        if self.has_window_features:
            x = np.zeros((len(raw_rows), len(self.inputs)), np.float32, "F")
            if len(indices):
                features = [self.inputs[index] for index in indices]
                feature_values = self.extract_feature_values(features, raw_rows)
                for index, values in zip(indices, feature_values.T, strict=True):
                    x[:, index] = self.inputs[index].encode_values(values)
            return x
        x = np.zeros(
            (*raw_rows.shape[:-1], len(self.inputs)), np.float32, "C" if self.axes else "F"
        )
        for index in indices:
            feature = self.inputs[index]
            values = raw_rows[..., feature.column_index].astype(float, copy=False)
            x[..., index] = feature.encode_values(values)
        if not self.layout.padding:
            return x
        valid_mask = self.compute_valid_mask(raw_rows)[..., None]
        adjacency = raw_rows[..., len(self.columns) :]
        return np.concatenate([x * valid_mask, valid_mask, adjacency], axis=-1, dtype=np.float32)

    def encode_targets(self, y: np.ndarray, raw_rows: np.ndarray | None = None) -> np.ndarray:
        """Encode `y`, shape (rows, targets), as float32 (rows, outputs).

        `raw_rows` is required if a target has a `base_feature`, whose value is subtracted.
        """
        if self.classes:
            return np.asarray(
                y == range(self.loss.link.reference_class_count, len(self.classes)), np.float32
            )
        if self.has_log_link:
            return np.asarray(y / np.exp([target.shift for target in self.targets]), np.float32)
        scaled_columns = [
            ((np.log(values) if target.is_log_scaled else values) - target.shift) / target.scale
            for target, values in zip(
                self.targets, (y - self.compute_target_bases(raw_rows)).T, strict=True
            )
        ]
        return np.stack(scaled_columns, axis=1, dtype=np.float32)

    def get_output_limits(self, is_linear: bool) -> np.ndarray | None:
        """Return the lower and upper limits of the scaled outputs, shape (2, outputs).

        Return None if `is_linear`, or if a target has no `output_limits`.
        """
        limits = [target.output_limits for target in self.targets]
        return None if is_linear or None in limits else np.array(limits).T

    def compute_floors(self, row_count: int, raw_rows: np.ndarray | None) -> np.ndarray | None:
        """Return the scaled outputs that decode to a prediction of 0, shape (row_count, targets).

        They are -inf for a target without `is_non_negative`. Return None if no target has it.
        `raw_rows` is required if a target has a `base_feature`.
        """
        non_negative_mask = [target.is_non_negative for target in self.targets]
        if not any(non_negative_mask):
            return None
        shifts, scales = np.array([(target.shift, target.scale) for target in self.targets]).T
        zeros = np.zeros((row_count, len(self.targets)))
        return np.where(
            non_negative_mask,
            (zeros - self.compute_target_bases(raw_rows) - shifts) / scales,
            -np.inf,
        )

    def find_predictable_rows(self, raw_rows: np.ndarray) -> np.ndarray:
        """Return a mask, shape (rows,), of the predictable forecast windows in `raw_rows`.

        A window's past targets must not be NaN, unless the schema forward-fills them or has a
        missing indicator for them. NaN at the end of a series is a future value, and is never
        imputed.
        """
        assert isinstance(self.layout, ForecastLayout)
        is_predictable = ~np.isnan(raw_rows).all(axis=(1, 2))
        indicator_columns = {
            feature.column_index for feature in self.inputs if feature.match_value == "missing"
        }
        for index in self.get_used_columns(np.arange(len(self.inputs))):
            column = self.columns[index]
            is_missing = np.isnan(raw_rows[..., index])
            if column.role == "current":
                continue
            if self.has_window_features and (
                self.layout.fills_missing_values or column.is_known_ahead
            ):
                is_predictable &= ~is_missing[:, -1]
            elif column.role == "past" and index in indicator_columns:
                is_future = np.logical_and.accumulate(is_missing[::-1, -1])[::-1]
                is_predictable &= ~is_future & ~is_missing.all(axis=1)
            elif column.role == "past":
                is_predictable &= ~is_missing.any(axis=1)
        return np.asarray(is_predictable)

    def decode_outputs(self, outputs: np.ndarray, raw_rows: np.ndarray | None = None) -> np.ndarray:
        """Decode `outputs`, shape (rows, outputs), to predictions.

        The result has shape (rows, targets) in the targets' units, with `axes` after the rows if
        the goal is not "targets". In classification, it is probabilities, shape (rows, classes).
        Without `raw_rows`, the value of a target's `base_feature` is not added.
        """
        if self.classes:
            return self.loss.link.to_predictions(outputs)
        if not self.has_targets:
            outputs = outputs.reshape(len(outputs), *self.axes, len(self.targets))
        log_mask = [target.is_log_scaled for target in self.targets]
        # Without `raw_rows`, a forecast's value is its change, which may be negative.
        floor_mask = [
            target.is_non_negative and (raw_rows is not None or not target.base_feature)
            for target in self.targets
        ]
        values = decode_output(
            outputs,
            NumPyOutputAlgebra(log_mask),
            scale=[target.scale for target in self.targets],
            shift=[target.shift for target in self.targets],
            is_log=any(log_mask),
            base=self.compute_target_bases(raw_rows),
            floor=[0.0 if is_floored else -np.inf for is_floored in floor_mask],
        )
        return np.asarray(values)

    def predict_class_codes(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the predicted class code for each row of `probabilities`, shape (rows,)."""
        if not self.threshold:
            return np.asarray(probabilities.argmax(axis=1))
        code, min_probability = self.threshold
        if probabilities.shape[1] > 2:  # an export's third output is the thresholded decision
            return np.where(probabilities[:, 2] > 0.5, code, 1 - code)
        return np.where(probabilities[:, code] > min_probability, code, 1 - code)

    @property
    def export_output_names(self) -> list[str]:
        """The names of an export's outputs. With a threshold, the last output is the decision."""
        names = [f"p_{label}" for label in self.classes] or [target.name for target in self.targets]
        if self.threshold:
            code, _ = self.threshold
            names.append(f"is_{self.classes[code]}")
        return [*names, DECISION_NAME] if self.anomaly else names

    def to_export_outputs(self, predictions: np.ndarray) -> np.ndarray:
        """Convert `predictions` from `decode_outputs` to the outputs of an export.

        A `threshold` appends a 0/1 decision column. In regression, each `origin` is subtracted.
        """
        if self.anomaly:
            return np.c_[predictions, predictions > self.anomaly.threshold]
        if self.threshold:
            code, _ = self.threshold
            return np.c_[predictions, self.predict_class_codes(predictions) == code]
        return (
            predictions
            if self.classes
            else predictions - [target.origin for target in self.targets]
        )

    def to_network_outputs(
        self, predictions: np.ndarray, raw_rows: np.ndarray | None = None
    ) -> np.ndarray:
        """Convert `predictions` to scaled network outputs, as the inverse of `decode_outputs`."""
        if not self.classes:
            return self.loss.link.to_outputs(self.encode_targets(predictions, raw_rows))
        logits = np.log(predictions[:, : len(self.classes)])
        reference_count = self.loss.link.reference_class_count
        return np.asarray(logits[:, reference_count:] - reference_count * logits[:, :1])
