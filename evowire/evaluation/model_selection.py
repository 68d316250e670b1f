"""Selection of one network from a front, without using the holdout rows."""

from collections.abc import Mapping, Sequence

import numpy as np

from evowire.data.dataset import Dataset
from evowire.data.rows import Rows
from evowire.data.schema import Schema
from evowire.laws.network import LawNetwork
from evowire.laws.terms import compute_description_length
from evowire.network.base import Network
from evowire.search.progress import compute_negligible_error
from evowire.search.state import LAW_TOLERANCE, Candidate, State, compute_size_error_front

SELECTION_SCORE = "selection_score"  # Its column in front.csv.
_MAX_SMALL_TABLE_TEST_ROWS = 300  # With more, the test error alone selects as well.
# A table with fewer independent clusters per row has groups or time blocks, and then the loss on
# rows that a network was fitted on says little about new ones.
_MIN_CLUSTERS_PER_ROW = 0.5
_TEST_ERROR_WEIGHT = 0.25  # The refitted network's error on all seen rows has the remaining weight.
# The penalty for each synapse, in nats. Akaike's criterion has 1, but the search also selects the
# topology and the activations.
_PENALTY_PER_SYNAPSE = 3.0
# Regularization leaves a network of any size at most this many effective parameters.
_MAX_EFFECTIVE_SYNAPSES = 100
# A regression's row losses are clipped at this quantile. A network that spends synapses on a few
# outliers would otherwise look best, and such networks fail badly on new outliers.
_LOSS_CLIP_QUANTILE = 0.95
# On recordings, selection lowers a network's test error by this multiple of √synapses per test
# cluster and class, as a fraction of the error of a network that was not selected.
_GROUP_BIAS_COEFFICIENT = 4.0
_MIN_PAIR_COUNT = 20  # With this, a network of under 25 synapses keeps a part of its advantage.
# The bias is at most this fraction of a constant's error, so that nonlinear networks win where
# linear ones fail.
_MAX_GROUP_BIAS = 0.25


def compute_selection_scores(
    state: State, dataset: Dataset, refitted_networks: Sequence[Network] | None
) -> dict[int, float]:
    """Return a score in the error's units for each candidate of `state.front` by id, or {}."""
    if state.user_error_name:
        return {}
    if any(candidate.is_pinned for candidate in state.front):
        return _compute_group_scores(state, dataset)
    return _compute_small_table_scores(state, dataset, refitted_networks)


def _compute_group_scores(state: State, dataset: Dataset) -> dict[int, float]:
    """Return the test errors plus the bias of selecting on the few clusters of the test rows.

    The windows of one person and class are nearly one observation, so the bias follows from the
    number of such pairs. A pinned network has no bias, and shows how hard new clusters are.
    """
    cluster_ids = dataset.get_cluster_ids(dataset.test_indices)
    class_codes = dataset.y[dataset.test_indices, 0] if dataset.schema.classes else 0 * cluster_ids
    pair_count = max(len(np.unique(np.c_[cluster_ids, class_codes], axis=0)), _MIN_PAIR_COUNT)
    max_bias = _MAX_GROUP_BIAS * state.constant_error
    unbiased_error = min(member.scores["test_error"] for member in state.front if member.is_pinned)
    scores = {}
    for candidate in state.front:
        synapses, score = candidate.scores["synapses"], candidate.scores["test_error"]
        if not candidate.is_pinned:
            fraction = _GROUP_BIAS_COEFFICIENT * synapses**0.5 / pair_count
            score = state.compute_penalized_error(synapses, score)
            score += min(min(fraction, 1) * unbiased_error, max_bias)
        scores[candidate.id] = float(score)
    return scores


def _compute_small_table_scores(
    state: State, dataset: Dataset, refitted_networks: Sequence[Network] | None
) -> dict[int, float]:
    """Return a score for each candidate of `state.front` that uses all seen rows, by id.

    It is the geometric mean of the penalized test error and of an information criterion, which uses
    the error of `refitted_networks` on the train and test rows. Return {} unless those exist, and
    `dataset` is a small table of independent rows. Return {} too for a front with students, whose
    weights the real rows do not determine.
    """
    schema = dataset.schema
    is_small = len(dataset.test_indices) <= _MAX_SMALL_TABLE_TEST_ROWS
    is_table = schema.layout.name == "table" and schema.has_targets
    has_students = any(state.is_student_size(member.scores["synapses"]) for member in state.front)
    if not (refitted_networks and is_small and is_table) or has_students:
        return {}
    seen_indices = dataset.get_seen_indices()
    cluster_count = dataset.get_cluster_ids(seen_indices).max() + 1
    if cluster_count < _MIN_CLUSTERS_PER_ROW * len(seen_indices):
        return {}
    seen_rows = dataset.encode_rows(seen_indices)
    scores = {}
    for candidate, network in zip(state.front, refitted_networks, strict=True):
        test_error = candidate.scores["test_error"]
        errors = np.array([_compute_robust_error(network, seen_rows, schema), test_error])
        weights = np.array([1 - _TEST_ERROR_WEIGHT, _TEST_ERROR_WEIGHT])
        effective_size = network.synapses / (1 + network.synapses / _MAX_EFFECTIVE_SYNAPSES)
        penalty = _PENALTY_PER_SYNAPSE * effective_size / cluster_count
        penalized_error = state.compute_penalized_error(network.synapses, test_error)
        if isinstance(network, LawNetwork):  # It was selected by this length, on the train rows.
            penalty = compute_description_length(network.law) / cluster_count
            penalized_error = test_error
        if schema.classes:  # The log loss is in nats per row.
            criterion = weights @ errors + penalty
        else:  # Under Gaussian noise, so is the logarithm of each target's error.
            criterion = np.exp(weights @ np.log(errors) + penalty / len(schema.targets))
        scores[candidate.id] = float(np.sqrt(criterion * penalized_error))
    return scores


def _compute_robust_error(network: Network, rows: Rows, schema: Schema) -> float:
    """Return the error of `network` on `rows`, with a symmetric loss's largest values clipped."""
    loss = rows.loss
    outputs = network.compute_clipped_outputs(rows, schema)
    if not (loss.is_symmetric and loss.is_mean_based):
        mean_loss = rows.compute_mean_loss(outputs)
    else:
        row_losses = loss.compute_row_losses(outputs, rows.y)
        row_losses = np.minimum(row_losses, np.quantile(row_losses, _LOSS_CLIP_QUANTILE))
        mean_loss = loss.transform_mean(np.average(row_losses, weights=rows.weights))
    return schema.compute_error(max(mean_loss, loss.noise_floor))


def _select_by_user_error(
    candidates: Sequence[Candidate], error_name: str, tolerance: float
) -> Candidate:
    best_error = min(candidate.scores[error_name] for candidate in candidates)
    max_error = best_error + tolerance * abs(best_error)
    return min(
        (candidate for candidate in candidates if candidate.scores[error_name] <= max_error),
        key=lambda candidate: (candidate.scores["synapses"], candidate.scores[error_name]),
    )


def select_best_candidate(
    candidates: Sequence[Candidate],
    state: State,
    tolerance: float | None,
    selection_scores: Mapping[int, float] | None = None,
) -> Candidate:
    """Return the smallest candidate whose error is within relative `tolerance` of the best one's.

    The errors are `selection_scores`, by id, and the best candidate has the lowest. If there are
    none, they are test errors, and the best has the lowest after a penalty for selection bias. It
    is the result if `tolerance` is None. A `tolerance` of 0 returns the candidate with the lowest
    test error. The allowed excess is at least `compute_negligible_error`. A law that is as good as
    the best is preferred to smaller networks, unless `tolerance` exceeds LAW_TOLERANCE.
    `state.user_error_name`, if set, names the only error that counts.
    """
    if state.user_error_name:
        return _select_by_user_error(candidates, state.user_error_name, tolerance or 0.0)
    front = compute_size_error_front(candidates)
    if tolerance == 0:
        return front[-1]
    if selection_scores:
        errors = {candidate: selection_scores[candidate.id] for candidate in candidates}
        best_error = min(errors.values())
        laws = (candidate for candidate in candidates if candidate.is_law)
        law = next((law for law in laws if errors[law] <= (1 + LAW_TOLERANCE) * best_error), None)
    else:
        law = state.find_best_law(candidates)
        errors = {candidate: candidate.scores["test_error"] for candidate in front}
        sizes = np.array([candidate.scores["synapses"] for candidate in front])
        penalized_errors = state.compute_penalized_error(sizes, np.array(list(errors.values())))
        best_error = errors[front[penalized_errors.argmin()]]
    tolerance = tolerance or 0.0
    if law and tolerance <= LAW_TOLERANCE:
        return law
    max_error = best_error + max(tolerance * best_error, compute_negligible_error(state, tolerance))
    return min(
        (candidate for candidate, error in errors.items() if error <= max_error),
        key=lambda candidate: (candidate.scores["synapses"], errors[candidate]),
    )
