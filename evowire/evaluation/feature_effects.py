"""Permutation importance and partial dependence, computed on the evaluation rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evowire.data.dataset import Dataset
from evowire.data.schema import Schema
from evowire.data.schema_fields import InputFeature
from evowire.network.base import Network
from evowire.network.clipping import ClippingSpec

# These two sizes are sufficient to rank the inputs.
_MAX_ROWS = 512
_MAX_PERMUTATION_COUNT = 3
_MAX_OUTPUT_VALUES = 16_384  # Limits the time with many outputs, through rows and permutations.
_MIN_ROWS = 128  # That limit leaves at least this many rows.
_MAX_VALUES = 2_000_000  # Limits memory, because the rows are copied for each input.
_MAX_GRID_POINTS = 15
_PARTIAL_DEPENDENCE_ROWS = 64


@dataclass(frozen=True)
class FeatureEffect:
    """The permutation importance and partial dependence of one column or window feature."""

    name: str
    importance: float  # The increase in error when the feature is permuted among the rows.
    grid_values: list[Any]  # Numbers in ascending order, or categories.
    partial_dependence: np.ndarray  # Mean predictions, shape (grid values, targets or classes).

    @property
    def trend(self) -> str:
        """Describe the partial dependence of the most affected output, or return "" without one.

        A numeric feature is "increasing" or "decreasing" if the net change exceeds 80% of the total
        variation, else "non-monotonic". A categorical one names its highest and lowest category.
        """
        if len(self.grid_values) < 2:
            return ""
        curve = self.partial_dependence[:, self.most_affected_output_index]
        if isinstance(self.grid_values[0], str):
            max_category = self.grid_values[curve.argmax()]
            min_category = self.grid_values[curve.argmin()]
            return f"highest for {max_category}, lowest for {min_category}"
        total_variation = np.abs(np.diff(curve)).sum()
        net_change = curve[-1] - curve[0]
        if abs(net_change) > 0.8 * total_variation:
            return "increasing" if net_change > 0 else "decreasing"
        return "non-monotonic"

    def describe_trend(self, schema: Schema) -> str:
        """Return `trend` after the name of the output that it describes, or "" without one."""
        if not self.trend:
            return ""
        return f"{format_output_name(schema, self.most_affected_output_index)}: {self.trend}"

    @property
    def most_affected_output_index(self) -> int:
        """Return the index of the output whose partial dependence has the largest range.

        A numeric target's range is divided by its maximum absolute value. Ties go to the last
        output, so a binary classifier reports its second class.
        """
        ranges = np.ptp(self.partial_dependence, axis=0)
        if not self._has_probabilities:
            ranges = ranges / (np.abs(self.partial_dependence).max(axis=0) + 1e-30)
        return int(len(ranges) - 1 - np.round(ranges, 9)[::-1].argmax())

    @property
    def _has_probabilities(self) -> bool:
        output_count = self.partial_dependence.shape[1]
        return output_count > 1 and np.allclose(self.partial_dependence.sum(axis=1), 1)


def format_output_name(schema: Schema, output_index: int) -> str:
    """Return what a partial dependence shows at `output_index`: for a forecast, the change."""
    name = schema.export_output_names[output_index]
    is_change = not schema.classes and schema.targets[output_index].base_feature
    return f"change of {name}" if is_change else name


class FeatureEffectAnalyzer:
    """Computes feature effects for the networks of one run, on one sample of rows."""

    def __init__(self, dataset: Dataset) -> None:
        _, row_indices = dataset.get_evaluation_split()
        row_count = min(_MAX_ROWS, max(_MAX_VALUES // dataset.x[0].size, 16))
        max_evaluations = max(_MAX_OUTPUT_VALUES // dataset.schema.network_shape[1], _MIN_ROWS)
        row_indices = row_indices[: min(row_count, max_evaluations)]
        self.permutation_count = min(max_evaluations // len(row_indices), _MAX_PERMUTATION_COUNT)
        self.schema = dataset.schema
        self.raw_rows = dataset.x[row_indices]
        self.rows = dataset.encode_rows(row_indices)

    def compute_effects(
        self, network: Network, max_curve_count: int | None = None
    ) -> list[FeatureEffect]:
        """Return the effects of the features that `network` uses, by descending importance.

        Only the first `max_curve_count` (None: all) get a partial dependence curve. The channels of
        image or sequence inputs get no curve.
        """
        schema = self.schema
        feature_groups = self._group_features(network)
        # Only the inputs that the network uses are copied.
        if schema.has_flat_inputs:
            used_inputs = network.used_inputs
        else:
            used_inputs = np.arange(self.rows.x.shape[-1])
        rows = replace(self.rows, x=self.rows.x[..., used_inputs])
        compact_network = network.drop_unused_inputs()
        if schema.has_flat_inputs and compact_network.shape[0] != len(used_inputs):
            return []
        used_features = tuple(schema.inputs[index] for index in network.used_inputs)
        compact_schema = replace(schema, inputs=used_features)

        rng = np.random.default_rng(0)
        base_error = schema.compute_error(compact_network.compute_mean_loss(rows, compact_schema))
        tiled_rows = rows.select_rows(np.tile(np.arange(len(rows)), self.permutation_count))
        effects = []
        x = tiled_rows.x.copy()
        for name, feature_indices in feature_groups.items():
            compact_indices = used_inputs.searchsorted(feature_indices)
            original_values = tiled_rows.x[..., compact_indices]
            x[..., compact_indices] = original_values[rng.permutation(len(x))]
            loss = compact_network.compute_mean_loss(replace(tiled_rows, x=x), compact_schema)
            x[..., compact_indices] = original_values
            importance = schema.compute_error(loss) - base_error
            effects.append(FeatureEffect(name, importance, [], np.zeros((0, 0))))
        effects.sort(key=lambda effect: -effect.importance)
        if not schema.has_flat_inputs:
            return effects

        clipping = ClippingSpec.from_network(compact_network, compact_schema)
        for rank, effect in enumerate(effects[:max_curve_count]):
            feature_indices = feature_groups[effect.name]
            grid_values, grid_rows = self._select_grid(schema.inputs[feature_indices[0]])
            if not grid_values:
                continue
            x = np.tile(rows.x[:_PARTIAL_DEPENDENCE_ROWS], (len(grid_rows), 1, 1))
            compact_indices = used_inputs.searchsorted(feature_indices)
            x[..., compact_indices] = self.rows.x[grid_rows][:, None, feature_indices]
            flat_x = x.reshape(-1, len(used_inputs))
            outputs = clipping.clip_outputs(compact_network.predict(flat_x), flat_x)
            curve = schema.decode_outputs(outputs).reshape(*x.shape[:2], -1).mean(axis=1)
            effects[rank] = replace(effect, grid_values=grid_values, partial_dependence=curve)
        return effects

    def _group_features(self, network: Network) -> dict[str, list[int]]:
        """Return the indices of the used input features, by source column or window feature."""
        groups: dict[str, list[int]] = {}
        if not self.schema.has_targets or self.schema.anomaly:
            return groups
        for index in network.used_inputs.tolist():
            feature = self.schema.inputs[index]
            column = self.schema.columns[feature.column_index]
            is_indicator = feature.match_value is not None
            name = column.name if is_indicator else feature.get_source_name(column)
            groups.setdefault(name, []).append(index)
        return groups

    def _select_grid(self, feature: InputFeature) -> tuple[list[Any], np.ndarray]:
        """Return up to `_MAX_GRID_POINTS` values of `feature`, and a `raw_rows` index for each.

        The values are the most frequent categories, or evenly spaced ranks of the distinct numbers.
        """
        column = self.schema.columns[feature.column_index]
        values = self.schema.extract_feature_values([feature], self.raw_rows)[:, 0]
        valid_rows = np.flatnonzero(values >= 0 if column.categories else ~np.isnan(values))
        unique_values, first_indices, counts = np.unique(
            values[valid_rows], return_index=True, return_counts=True
        )
        if column.categories:
            grid_indices = np.sort(np.argsort(-counts, kind="stable")[:_MAX_GRID_POINTS])
            grid_values = [column.categories[int(code)] for code in unique_values[grid_indices]]
        else:
            point_count = min(_MAX_GRID_POINTS, len(unique_values))
            positions = np.linspace(0, len(unique_values) - 1, point_count)
            grid_indices = np.unique(positions.round().astype(int))
            grid_values = (unique_values[grid_indices] + feature.get_origin(column)).tolist()
        return grid_values, valid_rows[first_indices[grid_indices]]
