"""Targets that are counts or rates, whose logarithm a network predicts under the Poisson loss."""

import math
from dataclasses import replace

import numpy as np

from evowire.data.dataset import Dataset
from evowire.data.schema_fields import Target
from evowire.errors import InputError

_MIN_RELATIVE_RATE = 1e-5  # The lowest prediction, as a fraction of the mean.
_MAX_RATE_FACTOR = 2.5  # The highest prediction, as a multiple of the highest seen value.


def fit_count_targets(dataset: Dataset) -> Dataset:
    """Return `dataset` with log-scaled targets, for which an output of 0 gives the training mean.

    Raise InputError if a target is negative.
    """
    train_indices = dataset.train_indices
    targets = []
    for target, values in zip(dataset.schema.targets, dataset.y.T, strict=True):
        if values.min() < 0:
            raise InputError(
                f"--error poisson needs counts or rates, but {target.name!r} has the negative "
                f"value {values.min():g}."
            )
        mean = np.average(values[train_indices], weights=dataset.sample_weights[train_indices])
        if not mean:
            raise InputError(f"The target {target.name!r} is 0 in every training row.")
        max_rate = _MAX_RATE_FACTOR * values[dataset.get_seen_indices()].max()
        limits = (math.log(_MIN_RELATIVE_RATE), math.log(max_rate / mean))
        targets.append(Target(target.name, (), True, math.log(mean), 1.0, limits))
    return replace(dataset, schema=replace(dataset.schema, targets=tuple(targets)))
