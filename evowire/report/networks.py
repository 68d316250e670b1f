"""Serializes each network of a front for the report: its scores, predictions and wiring."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from joblib import cpu_count

from evowire.data.dataset import Dataset
from evowire.data.layouts import ForecastLayout
from evowire.data.schema import Schema
from evowire.evaluation.anomalies import compute_score_histograms
from evowire.evaluation.feature_effects import FeatureEffect, FeatureEffectAnalyzer
from evowire.evaluation.forecast_series import ForecastSeries
from evowire.evaluation.formatting import describe_retraining, format_metrics
from evowire.evaluation.metrics import compute_confusion_matrix
from evowire.export.equations import format_equations, quote_name
from evowire.export.greek import spell_greek_name
from evowire.laws.network import LawNetwork
from evowire.network.base import Network
from evowire.network.graph import get_feedforward_network
from evowire.parallel.fork_pool import open_fork_pool
from evowire.plots.layout import ACTIVATION_SYMBOLS, compute_diagram_layout
from evowire.plots.summary import FrontRow, RunSummary

# These limits keep the file to a few megabytes.
MAX_NAME_LENGTH = 200
_MAX_NETWORKS = 400
_MAX_TOTAL_DRAWN_SYNAPSES = 30_000
_MAX_DRAWN_SYNAPSES = 1500
_MAX_EQUATION_SYNAPSES = 60
_MAX_MATRIX_CLASSES = 30
_MAX_LISTED_CONFUSIONS = 10
_MAX_INPUTS = 24
_MAX_CURVES = 8
_MAX_FORECAST_STEPS = 200
_MAX_FORECAST_CHARTS = 4


@dataclass(frozen=True)
class ReportedNetwork:
    final_network: Network
    evaluation_network: Network  # It has not trained on `Dataset.get_evaluation_split()`.
    schema: Schema  # It includes the network's decision threshold, if there is one.


class NetworkSerializer:
    def __init__(
        self, run: RunSummary, networks: Mapping[int, ReportedNetwork], dataset: Dataset
    ) -> None:
        self.run = run
        self.networks = networks
        self.dataset = dataset
        self.analyzer = FeatureEffectAnalyzer(dataset)
        self.series: ForecastSeries | None = None
        self.charted_target_indices: list[int] = []
        schema = run.schema
        if isinstance(schema.layout, ForecastLayout) and not schema.classes:
            self.series = ForecastSeries.from_dataset(dataset, _MAX_FORECAST_STEPS)
            horizon = schema.layout.horizon
            self.charted_target_indices = [  # The first and last step of each forecast column.
                index for index in range(len(schema.targets)) if index % horizon in (0, horizon - 1)
            ][:_MAX_FORECAST_CHARTS]

    def serialize_front(self, picked_ids: Set[int]) -> dict[str, Any]:
        """Return the page's "networks", and what they share: "metrics" and "forecasts".

        A front of over `_MAX_NETWORKS` is reduced to `picked_ids` and the recommended network.
        """
        rows = self.run.front_rows
        if len(rows) > _MAX_NETWORKS:
            rows = [row for row in rows if row["recommended"] or row["id"] in picked_ids]
        metrics = format_metrics(self.run.selected_row)
        max_synapses = min(_MAX_DRAWN_SYNAPSES, _MAX_TOTAL_DRAWN_SYNAPSES // len(rows))

        def serialize_row(index: int) -> dict[str, Any]:
            return self._serialize_network(rows[index], list(metrics), max_synapses)

        with open_fork_pool(cpu_count(), use_thread_fallback=False) as parallel_map:
            entries = parallel_map(serialize_row, range(len(rows)))
        return {
            "networks": entries,
            "metrics": [(label, explanation) for label, (_, explanation) in metrics.items()],
            "forecasts": self._serialize_observed_series(),
        }

    def _serialize_observed_series(self) -> list[dict[str, Any]]:
        if not self.series:
            return []
        naive_forecasts = self.series.compute_naive_forecasts()
        charts = []
        for index in self.charted_target_indices:
            times, time_label = self.series.build_time_axis(index)
            charts.append(
                {
                    "name": self.run.schema.targets[index].name[:MAX_NAME_LENGTH],
                    "rows": self.series.description,
                    "timeLabel": time_label,
                    "times": times.astype(np.int64).tolist(),  # Row numbers or Unix seconds.
                    "actual": _round_values(self.dataset.y[self.series.row_indices, index]),
                    "naive": _round_values(naive_forecasts[:, index]),
                }
            )
        return charts

    def _serialize_network(
        self, row: FrontRow, metric_labels: Sequence[str], max_synapses: int
    ) -> dict[str, Any]:
        reported_network = self.networks[row["id"]]
        network, schema = reported_network.final_network, reported_network.schema
        scores = {
            name: value
            for name, value in row.items()
            if not name.startswith("holdout_") and math.isfinite(value)
        }
        scores |= {name: row.get(name) for name in ("holdout_error", "holdout_low", "holdout_high")}
        metrics = format_metrics(row)
        effects = self.analyzer.compute_effects(reported_network.evaluation_network, _MAX_CURVES)
        entry = {
            "row": scores,
            "metrics": [metrics.get(label, ["-"])[0] for label in metric_labels],
            "threshold": schema.threshold,
            "retraining": describe_retraining(row) if "previous_error" in row else "",
            "inputs": [_serialize_effect(effect, schema) for effect in effects[:_MAX_INPUTS]],
        }
        entry |= self._serialize_predictions(reported_network.evaluation_network, schema)
        entry |= _serialize_formula(network, schema)
        return entry | _serialize_wiring(network, schema, max_synapses)

    def _serialize_predictions(self, network: Network, schema: Schema) -> dict[str, Any]:
        """Return what the task has: a "histogram" of scores, "forecasts", or the confusions."""
        dataset = self.dataset
        if schema.anomaly:
            bin_edges, fractions_by_label = compute_score_histograms(network, schema, dataset)
            curves = [(label, _round_values(value)) for label, value in fractions_by_label.items()]
            return {"histogram": {"edges": _round_values(bin_edges), "curves": curves}}
        if self.series:
            forecasts = network.predict_targets(dataset.x[self.series.row_indices], schema)
            charted_forecasts = forecasts[:, self.charted_target_indices].T
            return {"forecasts": list(map(_round_values, charted_forecasts))}
        if not schema.classes:
            return {}
        _, row_indices = dataset.get_evaluation_split()
        probabilities = network.predict_targets(dataset.x[row_indices], schema)
        matrix = compute_confusion_matrix(probabilities, dataset.y[row_indices, 0], schema)
        if len(matrix) <= _MAX_MATRIX_CLASSES:
            return {"confusionMatrix": matrix.tolist()}
        return {"confusions": _list_frequent_confusions(matrix)}


def _round_values(values: np.ndarray) -> list[float]:
    """Return `values` with four significant digits of their range, which suffices for a chart."""
    value_range = np.ptp(values) or np.abs(values).max() or 1.0
    return list(np.round(values.astype(float), 3 - math.floor(math.log10(value_range))))


def _list_frequent_confusions(matrix: np.ndarray) -> list[list[int]]:
    """Return [actual code, predicted code, row count] for the largest off-diagonal cells."""
    errors = matrix - np.diag(np.diag(matrix))
    cells = np.c_[np.argwhere(errors), errors[errors > 0]]
    return list(cells[np.argsort(-cells[:, 2], stable=True)[:_MAX_LISTED_CONFUSIONS]].tolist())


def _serialize_formula(network: Network, schema: Schema) -> dict[str, str]:
    """Return a law's "formula" with Greek letters, or a small network's "equations"."""
    if isinstance(network, LawNetwork):
        from evowire.export.law_formula import format_law  # SymPy is slow to import.

        formula = format_law(network.law, schema, lambda name: quote_name(spell_greek_name(name)))
        return {"formula": formula}
    feedforward_network = get_feedforward_network(network)
    is_small = network.synapses <= _MAX_EQUATION_SYNAPSES
    if feedforward_network and is_small and schema.has_flat_inputs and schema.has_targets:
        return {"equations": format_equations(feedforward_network, schema)}
    return {}


def _serialize_effect(effect: FeatureEffect, schema: Schema) -> dict[str, Any]:
    curve = []
    if effect.trend:
        curve = _round_values(effect.partial_dependence[:, effect.most_affected_output_index])
    return {
        "name": effect.name[:MAX_NAME_LENGTH],
        "importance": effect.importance,
        "trend": effect.describe_trend(schema)[:MAX_NAME_LENGTH],
        "isMonotonic": effect.trend in ("increasing", "decreasing"),
        "curve": curve,
    }


def _serialize_wiring(network: Network, schema: Schema, max_synapses: int) -> dict[str, Any]:
    feedforward_network = get_feedforward_network(network)
    if network.list_layers() or not feedforward_network:
        return {"layers": network.list_layers()}
    layout = compute_diagram_layout(
        feedforward_network, schema.input_group_names, schema.output_labels, max_synapses
    )
    # Nodes and edges are arrays instead of objects, to keep the file small.
    return {
        "nodes": [
            (
                node.column_index,
                round(node.y, 2),
                node.role,
                node.name[:44],
                node.has_bias,
                ACTIVATION_SYMBOLS.get(node.name, node.name[:4]),
            )
            for node in layout.nodes
        ],
        "passThroughEdges": layout.pass_through_edges,
        "synapses": [
            (source, target, float(f"{weight:.3g}")) for source, target, weight in layout.synapses
        ],
        "omittedSynapseCount": layout.omitted_synapse_count,
    }
