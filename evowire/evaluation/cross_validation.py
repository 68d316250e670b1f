"""The cross-validated error of a whole search, at each size limit and for its recommendation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from evowire.data.dataset import Dataset
from evowire.evaluation.metrics import HoldoutEvaluator
from evowire.evaluation.model_selection import compute_selection_scores, select_best_candidate
from evowire.network.base import Network
from evowire.search.state import State
from evowire.settings import Settings

RECOMMENDED_KEY = "recommended"
_SIZE_LIMITS = (3, 6, 12, 25, 50, 100, 250, 500, 1000, 2000)

# Each fold's error, by size limit (in decimal digits) or `RECOMMENDED_KEY`.
FoldErrors = dict[str, tuple[float, ...]]


def evaluate_fold(
    state: State, settings: Settings, dataset: Dataset, refitted_networks: Sequence[Network] | None
) -> dict[str, float]:
    """Return the holdout error of the pick within each size limit, and of the recommended network.

    The picks from `state.front` are those of `Run.pick`. A limit that no network meets is absent.
    """
    networks = refitted_networks or [candidate.network for candidate in state.front]
    networks_by_candidate = dict(zip(state.front, networks, strict=True))
    selection_scores = compute_selection_scores(state, dataset, refitted_networks)
    picks = {}
    assert settings.max_synapses
    smaller_limits = [limit for limit in _SIZE_LIMITS if limit < settings.max_synapses]
    for limit in (*smaller_limits, settings.max_synapses):
        candidates = [candidate for candidate in state.front if candidate.network.synapses <= limit]
        if candidates:
            picks[str(limit)] = select_best_candidate(candidates, state, None, selection_scores)
    picks[RECOMMENDED_KEY] = select_best_candidate(
        state.front, state, settings.tolerance, selection_scores
    )
    evaluator = HoldoutEvaluator(dataset)
    holdout_inputs = dataset.x[dataset.holdout_indices]
    errors = {}
    for key, candidate in picks.items():
        outputs = networks_by_candidate[candidate].predict_scaled_outputs(
            holdout_inputs, dataset.schema
        )
        errors[key] = evaluator.compute_metrics(outputs)["holdout_error"]
    return errors


def merge_folds(errors_by_fold: Sequence[Mapping[str, float]]) -> FoldErrors:
    """Return the results of `evaluate_fold` by key, for the keys that all folds have.

    A size limit is omitted if it gives every fold the same error as the previous limit.
    """
    fold_errors: FoldErrors = {}
    previous_errors = None
    for key in errors_by_fold[0]:
        if all(key in errors for errors in errors_by_fold):
            key_errors = tuple(errors[key] for errors in errors_by_fold)
            if key_errors != previous_errors or key == RECOMMENDED_KEY:
                fold_errors[key] = previous_errors = key_errors
    return fold_errors


def summarize_folds(fold_errors: FoldErrors) -> list[dict[str, Any]]:
    """Return the rows of folds.csv: a limit, and its errors' mean, deviation and values."""
    rows = []
    for key, errors in fold_errors.items():
        row = {"max_synapses": key, "mean": np.mean(errors), "std": np.std(errors, ddof=1)}
        rows.append(row | {f"fold_{index}": error for index, error in enumerate(errors, 1)})
    return rows
