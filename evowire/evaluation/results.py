"""The final networks of a search, with their metrics and the recommended one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from evowire.data.dataset import Dataset
from evowire.data.schema import Schema
from evowire.evaluation.anomalies import evaluate_network
from evowire.evaluation.cross_validation import FoldErrors
from evowire.evaluation.formatting import build_small_sample_warning
from evowire.evaluation.metrics import HoldoutEvaluator
from evowire.evaluation.model_selection import (
    SELECTION_SCORE,
    compute_selection_scores,
    select_best_candidate,
)
from evowire.integer.calibration import CalibrationSet
from evowire.network.base import Network
from evowire.network.graph import get_feedforward_network
from evowire.network.neurons import NEURON_TYPES
from evowire.search.objectives import Objective, ObjectiveContext, get_applicable_objectives
from evowire.search.state import State
from evowire.settings import Settings

# The maximum synapse count for integer cost estimates. Larger fronts would take over ten seconds.
_MAX_COST_ESTIMATE_SYNAPSES = 5000
# Above this size, only the recommended network's costs are estimated before a pick needs them.
_MAX_EAGER_COST_SYNAPSES = 600


@dataclass(frozen=True)
class RunResults:
    """The results computed after a search. Tuples are in the order of `State.front`."""

    final_networks: tuple[Network, ...]  # The refitted networks, or else the scored ones.
    metrics: tuple[dict[str, float], ...]  # The holdout metrics and costs of `final_networks`.
    recommended_id: int
    baseline_metrics: dict[str, dict[str, float]]  # The holdout metrics by baseline name.
    small_sample_warning: str | None = None  # "" for no warning; None until `metrics` is complete.
    fold_errors: FoldErrors = field(default_factory=dict)  # Empty without cross-validation.


def compute_results(
    state: State,
    settings: Settings,
    dataset: Dataset,
    refitted_networks: Sequence[Network] | None = None,
    parallel_map: Callable[..., Any] = map,
) -> RunResults:
    """Return the metrics of `state.front` and the recommended id, with empty `baseline_metrics`.

    `refitted_networks`, in the order of `state.front`, are evaluated instead of its networks.
    """
    final_networks = tuple(refitted_networks or (candidate.network for candidate in state.front))
    selection_scores = compute_selection_scores(state, dataset, refitted_networks)
    recommended = select_best_candidate(state.front, state, settings.tolerance, selection_scores)
    metrics = tuple(
        {SELECTION_SCORE: selection_scores[candidate.id]} if selection_scores else {}
        for candidate in state.front
    )
    if rate := settings.false_positive_rate:
        metrics = tuple(evaluate_network(network, dataset, rate) for network in final_networks)
    results = RunResults(final_networks, metrics, recommended.id, {})
    return fill_missing_metrics(results, state, lambda: dataset, parallel_map)


def fill_missing_metrics(
    results: RunResults,
    state: State,
    get_dataset: Callable[[], Dataset],
    parallel_map: Callable[..., Any] = map,
) -> RunResults:
    """Return a copy of `results` with the missing metrics computed, or `results` if complete.

    Metrics are missing after a search, and in runs saved by older releases. Existing values are
    kept. `get_dataset` is called only if `results` is incomplete.
    """
    if results.small_sample_warning is not None:
        return results
    dataset = get_dataset()
    schema = dataset.schema
    evaluator = HoldoutEvaluator(dataset)
    holdout_inputs = dataset.x[dataset.holdout_indices]
    expensive_objectives = _get_expensive_objectives(schema)
    calibration_set = None
    if expensive_objectives and any(map(_can_estimate_integer_cost, results.final_networks)):
        calibration_set = CalibrationSet.from_dataset(schema, dataset)

    def compute_network_metrics(index: int) -> dict[str, float]:
        candidate = state.front[index]
        network = results.final_networks[index]
        metrics = {}
        if not schema.anomaly:
            outputs = network.predict_scaled_outputs(holdout_inputs, schema)
            metrics = evaluator.compute_metrics(outputs)
        metrics |= _compute_per_target_test_errors(candidate.network, dataset, schema)
        if calibration_set:
            metrics |= {name: candidate.scores.get(name, math.nan) for name in expensive_objectives}
            is_recommended = candidate.id == results.recommended_id
            if is_recommended or network.synapses <= _MAX_EAGER_COST_SYNAPSES:
                metrics |= estimate_integer_costs(network, dataset, calibration_set)
        return metrics | results.metrics[index]

    front_metrics = tuple(parallel_map(compute_network_metrics, range(len(state.front))))
    return replace(
        results, metrics=front_metrics, small_sample_warning=build_small_sample_warning(dataset)
    )


def _get_expensive_objectives(schema: Schema) -> dict[str, Objective]:
    objectives = get_applicable_objectives(schema)
    return {name: objective for name, objective in objectives.items() if objective.is_expensive}


def estimate_integer_costs(
    network: Network, dataset: Dataset, calibration_set: CalibrationSet
) -> dict[str, float]:
    """Return the integer costs of `network`, or `{}` if they cannot be estimated."""
    if not _can_estimate_integer_cost(network):
        return {}
    context = replace(
        ObjectiveContext.from_saved_network(network, dataset.schema, lambda: dataset),
        get_sample=lambda: calibration_set,
    )
    objectives = _get_expensive_objectives(dataset.schema)
    return {name: objective.compute_score(context) for name, objective in objectives.items()}


def _compute_per_target_test_errors(
    network: Network, dataset: Dataset, schema: Schema
) -> dict[str, float]:
    """Return "test_error_<target>" for each target of a multi-output regression, else `{}`."""
    if schema.task != "regression" or len(schema.targets) < 2:
        return {}
    rows = dataset.test_rows
    outputs = network.compute_clipped_outputs(rows, schema)
    errors = {}
    for index, target in enumerate(schema.targets):
        loss = rows.loss.compute_loss(outputs[:, [index]], rows.y[:, [index]], rows.weights)
        errors[f"test_error_{target.name}"] = rows.loss.compute_error(
            loss, schema.get_error_scale(target)
        )
    return errors


def _can_estimate_integer_cost(network: Network) -> bool:
    feedforward_network = get_feedforward_network(network)
    if not feedforward_network or network.synapses > _MAX_COST_ESTIMATE_SYNAPSES:
        return False
    return NEURON_TYPES.keys() >= set(feedforward_network.hidden_activations)
