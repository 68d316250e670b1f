"""Decision thresholds that reach a target recall or precision in binary classification."""

import numpy as np

from evowire.data.dataset import Dataset
from evowire.data.schema import Schema
from evowire.errors import InputError
from evowire.network.base import Network


def check_two_classes(schema: Schema) -> None:
    if len(schema.classes) != 2:
        raise InputError(
            "--recall, --precision and --positive require a classification with two classes."
        )


def compute_decision_threshold(
    networks: tuple[Network, Network],
    dataset: Dataset,
    class_code: int,
    recall: float | None,
    precision: float | None,
) -> tuple[int, float]:
    """Return `class_code` and the probability above which to predict it, set on the test rows.

    `networks` are the network before and after the refit. The threshold reaches `recall`, or else
    `precision`, for both, because the refitted one has trained on the test rows. It is 1.0 if
    `precision` is unreachable. Raise InputError if no test row has the class.
    """
    test_indices = dataset.test_indices
    is_positive = dataset.y[test_indices, 0] == class_code
    weights = dataset.sample_weights[test_indices].astype(float)
    if not is_positive.any():
        label = dataset.schema.classes[class_code]
        raise InputError(f"No test row has the class {label!r}, so no threshold can be set.")
    thresholds = []
    for network in networks:
        probabilities = network.predict_targets(dataset.x[test_indices], dataset.schema)
        negated_scores, score_ranks = np.unique(-probabilities[:, class_code], return_inverse=True)
        scores = -negated_scores  # The distinct probabilities, in descending order.
        true_positives = np.bincount(score_ranks, weights * is_positive).cumsum()
        predicted_positives = np.bincount(score_ranks, weights).cumsum()
        if recall:
            # A new positive row is equally likely to take any of n + 1 ranks among the n here.
            adjusted_recall = min(recall * (1 + 1 / is_positive.sum()), 1)
            min_true_positives = adjusted_recall * true_positives[-1]
            cutoff_index = int(np.searchsorted(true_positives, min_true_positives * (1 - 1e-9)))
        else:
            valid_indices = np.flatnonzero(true_positives >= (precision or 0) * predicted_positives)
            if not len(valid_indices):
                thresholds.append(1.0)  # The class is never predicted.
                continue
            cutoff_index = int(np.searchsorted(true_positives, true_positives[valid_indices[-1]]))
        # The threshold lies below the cutoff score by more than an export's rounding error.
        cutoff_score = scores[cutoff_index]
        next_score = scores[cutoff_index + 1] if cutoff_index + 1 < len(scores) else 0.0
        thresholds.append(float(max(cutoff_score * 0.99, (next_score + cutoff_score) / 2)))
    return class_code, min(thresholds) if recall else max(thresholds)
