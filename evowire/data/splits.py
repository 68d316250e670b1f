"""Splitting rows into train, test and holdout sets. Each note is computed from the actual split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from evowire.data.dataset import Dataset
from evowire.data.parsed_column import ParsedColumn, WarningNote, format_names
from evowire.data.schema import Schema
from evowire.data.stratification import assign_stratified_groups
from evowire.data.window_array import WindowArray
from evowire.errors import InputError
from evowire.settings import Settings

MIN_ROWS = 10  # enough for one or two rows in each split
# Model selection needs more rows than a single final evaluation does.
DEFAULT_TEST_FRACTION = 0.2
DEFAULT_HOLDOUT_FRACTION = 0.15
_MAX_DISCRETE_LEVELS = 32  # distinct values of a column whose values recur in new rows, like doses
_MAX_GRID_LEVELS = 8  # more non-integer values are measurements, not levels of a factorial design
# Time blocks per chronological split: long enough to be nearly independent, yet not too few.
_TIME_BLOCK_COUNT = 8


class MissingClassNote(WarningNote):
    """A warning that a split has no rows of some class."""


@dataclass(frozen=True)
class Split:
    train_indices: np.ndarray  # shuffled row indices
    test_indices: np.ndarray
    holdout_indices: np.ndarray
    cluster_ids: np.ndarray | None = None  # as in `Dataset`
    is_chronological: bool = False
    notes: tuple[str, ...] = ()
    time_ranks: np.ndarray | None = None  # as in `Dataset`

    def build_dataset(
        self,
        schema: Schema,
        source_name: str,
        notes: Sequence[str],
        x: np.ndarray | WindowArray,
        y: np.ndarray,
        sample_weights: np.ndarray,
    ) -> Dataset:
        split_indices = (self.train_indices, self.test_indices, self.holdout_indices)
        dataset = Dataset(
            schema,
            source_name,
            (),
            x,
            y,
            sample_weights,
            *split_indices,
            cluster_ids=self.cluster_ids,
            time_ranks=self.time_ranks,
        )
        return replace(dataset, notes=(*notes, *self.notes, *self._check_class_coverage(dataset)))

    def _check_class_coverage(self, dataset: Dataset) -> list[MissingClassNote]:
        """Return a note for each split that lacks a class.

        Raise InputError if a chronological split leaves only one class in the training rows.
        """
        counts_by_split = dataset.count_classes()
        classes = dataset.schema.classes
        if classes and self.is_chronological and np.count_nonzero(counts_by_split["train"]) < 2:
            label = classes[counts_by_split["train"].argmax()]
            raise InputError(
                f"In an ordered split, all training rows have the class {label!r}. "
                "Pass --no-ordered to shuffle them."
            )
        cause = "too few time blocks" if self.is_chronological else "too few rows or groups"
        notes = []
        for split_name, counts in counts_by_split.items():
            missing_classes = [classes[code] for code in np.flatnonzero(counts == 0)]
            if counts.any() and missing_classes:
                names = format_names(missing_classes)
                message = f"The {split_name} rows lack {names}, as {cause} have that class."
                notes.append(MissingClassNote(message))
        return notes


def compute_split_fractions(
    test_fraction: float | None, holdout_fraction: float | None
) -> np.ndarray:
    """Return the train, test and, unless it is 0, holdout fractions.

    An argument of None selects its default. Raise InputError if their sum exceeds 0.95.
    """
    test_fraction = DEFAULT_TEST_FRACTION if test_fraction is None else test_fraction
    holdout_fraction = DEFAULT_HOLDOUT_FRACTION if holdout_fraction is None else holdout_fraction
    if test_fraction + holdout_fraction > 0.95:
        raise InputError(
            f"--test {test_fraction} and --holdout {holdout_fraction} leave too few rows to train "
            "on. Their sum must be at most 0.95."
        )
    fractions = [1 - test_fraction - holdout_fraction, test_fraction]
    if holdout_fraction:
        fractions.append(holdout_fraction)
    return np.array(fractions)


def hash_rows(columns: Sequence[np.ndarray], row_count: int) -> np.ndarray:
    hashes = np.zeros(row_count, np.uint64)
    for column in columns:
        hashes = hashes * np.uint64(1_000_003) + pd.util.hash_array(column + 0.0)
    return hashes


def assign_duplicate_ids(
    columns: Sequence[np.ndarray], y: np.ndarray, is_classification: bool
) -> np.ndarray:
    """Return an id for each row. Rows with the same id must be in the same split.

    Rows with equal `columns` share an id, unless they are replicates of a few discrete input values
    that new rows will have too, such as doses. `y` has the shape (rows, targets).
    """
    row_count = len(y)
    input_ids = pd.factorize(hash_rows(columns, row_count))[0]
    distinct_count = int(input_ids.max()) + 1
    if row_count < (2 if distinct_count <= _MAX_DISCRETE_LEVELS else 8) * distinct_count:
        return input_ids
    levels = [pd.unique(column) for column in columns]
    if any(len(values) > _MAX_DISCRETE_LEVELS for values in levels):
        return input_ids
    example_ids = pd.factorize(hash_rows([input_ids, *y.T], row_count))[0]
    example_count = int(example_ids.max()) + 1
    has_varying_targets = example_count > 1.2 * distinct_count
    is_continuous = (
        not is_classification and 2 * len(pd.unique(y[:, 0])) > example_count >= MIN_ROWS
    )
    if has_varying_targets and is_continuous:
        return example_ids  # a continuous target repeats only in a duplicate row
    is_lookup_table = is_classification and distinct_count <= 2 * len(pd.unique(y[:, 0]))
    if has_varying_targets or is_lookup_table or _is_grid(levels, distinct_count):
        return np.arange(row_count)
    return input_ids


def _is_grid(levels: Sequence[np.ndarray], distinct_count: int) -> bool:
    """Return whether `distinct_count` rows cover at least half the combinations of `levels`.

    `levels` has each column's distinct values. The result is False if a column has non-integer
    values and more than `_MAX_GRID_LEVELS` distinct ones.
    """
    is_discrete = all(
        len(values) <= _MAX_GRID_LEVELS or not (values % 1 > 0).any() for values in levels
    )
    return is_discrete and 2 * distinct_count >= math.prod(len(values) for values in levels)


def build_split(
    duplicate_ids: np.ndarray,
    group_ids: np.ndarray | None,
    time_column: ParsedColumn | None,
    class_codes: np.ndarray | None,
    settings: Settings,
) -> Split:
    """Return a chronological split, or else a random one that is stratified by `class_codes`.

    It is chronological if `settings.ordered` is True, or if that is None, there is a `time_column`
    to sort by, and the groups' overlap in time permits it. `group_ids` come from --group, with -1
    for a missing value. `duplicate_ids` are equal for duplicate rows. All have shape (rows,).
    """
    row_indices = np.arange(len(duplicate_ids))
    fractions = compute_split_fractions(settings.test, settings.holdout)
    if group_ids is not None:
        # Each row with a missing group forms a separate group.
        group_ids = pd.factorize(np.where(group_ids < 0, -1 - row_indices, group_ids))[0]
    split = None
    notes = []
    if settings.ordered or (time_column and settings.ordered is None):
        times = row_indices
        if time_column:
            times = pd.Series(time_column.values).ffill().bfill().to_numpy()
        split = _build_chronological_split(times, group_ids, fractions, settings.split_seed)
        evaluation_times = times[np.r_[split.test_indices, split.holdout_indices]]
        later_fraction = (evaluation_times > times[split.train_indices].max()).mean()
        holdout_start = times[split.holdout_indices].min(initial=times.max() + 1)
        if later_fraction == 1 and times[split.test_indices].max() < holdout_start:
            ordering = f"sorted by {time_column.name}" if time_column else "in order"
            note = (
                f"Rows are {ordering}: test rows come later, holdout rows last "
                "(--no-ordered shuffles)."
            )
            notes.append(note if settings.ordered else WarningNote(note))
        else:
            if settings.ordered or later_fraction > 0.5:
                effect = f"only {later_fraction:.0%} of the other rows follow all training rows"
            else:
                split = None
                effect = "the split is not chronological"
            notes.append(
                WarningNote(
                    f"The groups of {settings.group} overlap in time, so {effect}. To score a "
                    "forecast, pass --ignore instead of --group."
                )
            )
    if split is None:
        cluster_ids = duplicate_ids
        if group_ids is not None:
            cluster_ids = _merge_groupings(group_ids, duplicate_ids)
            if 2 * cluster_ids.max() < group_ids.max():  # duplicates would merge most groups
                cluster_ids = group_ids
        split = build_random_split(cluster_ids, class_codes, fractions, settings.split_seed)
        notes += describe_duplicates(duplicate_ids, split)
    if group_ids is not None:
        group_count = group_ids.max() + 1
        notes.append(f"Each of the {group_count:,} groups of {settings.group} stays in one split.")
    return replace(split, notes=tuple(notes))


def describe_duplicates(duplicate_ids: np.ndarray, split: Split) -> list[str]:
    """Return a note on whether `split` separates duplicate rows, or none without duplicates."""
    distinct_count = int(duplicate_ids.max()) + 1
    duplicate_count = len(duplicate_ids) - distinct_count
    if not duplicate_count:
        return []
    per_split_total = sum(
        len(pd.unique(duplicate_ids[indices]))
        for indices in (split.train_indices, split.test_indices, split.holdout_indices)
    )
    location = (
        "stay in its split" if per_split_total == distinct_count else "may be in another split"
    )
    return [f"{duplicate_count:,} rows duplicate another row's inputs and {location}."]


def build_random_split(
    group_ids: np.ndarray, class_codes: np.ndarray | None, fractions: np.ndarray, seed: int
) -> Split:
    """Return a random split with the given `fractions`, stratified by `class_codes` if set.

    Rows with equal `group_ids` are in one split. Raise InputError if there are fewer groups than
    splits.
    """
    _check_group_count(group_ids, len(fractions))
    rng = np.random.default_rng(seed)
    if class_codes is None:
        class_codes = np.zeros(len(group_ids), int)
    group_splits = assign_stratified_groups(group_ids, class_codes, fractions, rng)
    cluster_ids = group_ids if group_ids.max() + 1 < len(group_ids) else None
    return _build_shuffled_split(group_splits[group_ids], cluster_ids, False, rng)


def _build_chronological_split(
    times: np.ndarray, group_ids: np.ndarray | None, fractions: np.ndarray, seed: int
) -> Split:
    """Return a split ordered by `times`: first the train rows, then test, then holdout.

    Each group of `group_ids` is in one split, and is ordered by its latest time. Without groups,
    rows with equal times are in one split. The cluster ids are time blocks.
    """
    _, ranks = np.unique(times, return_inverse=True)
    if group_ids is not None:
        last_ranks = pd.Series(ranks).groupby(group_ids).transform("max").to_numpy()
        _, ranks = np.unique(last_ranks * len(group_ids) + group_ids, return_inverse=True)
    _check_group_count(ranks, len(fractions))
    sizes = np.bincount(ranks)
    midpoints = (np.cumsum(sizes) - sizes / 2) / len(ranks)
    boundaries = np.searchsorted(midpoints, np.cumsum(fractions)[:-1])
    for i in reversed(range(len(boundaries))):  # Each split gets at least one group.
        next_boundary = np.append(boundaries, len(sizes))[i + 1]
        boundaries[i] = np.clip(boundaries[i], i + 1, next_boundary - 1)
    split_ids = np.searchsorted(boundaries, np.arange(len(sizes)), "right")
    by_split = pd.Series(split_ids).groupby(split_ids)
    block_offsets = by_split.cumcount() * _TIME_BLOCK_COUNT // by_split.transform("size")
    block_ids = (split_ids * _TIME_BLOCK_COUNT + block_offsets).to_numpy()
    rng = np.random.default_rng(seed)
    split = _build_shuffled_split(split_ids[ranks], block_ids[ranks], True, rng)
    return replace(split, time_ranks=ranks)


def _check_group_count(group_ids: np.ndarray, split_count: int) -> None:
    group_count = group_ids.max() + 1
    if group_count < split_count:
        raise InputError(
            f"The rows form only {group_count} groups, and a split needs {split_count}."
        )


def _build_shuffled_split(
    split_ids: np.ndarray,
    cluster_ids: np.ndarray | None,
    is_chronological: bool,
    rng: np.random.Generator,
) -> Split:
    """Return the split for each row's `split_ids`: 0 is train, 1 is test and 2 is holdout."""
    row_order = rng.permutation(len(split_ids))
    train, test, holdout = (row_order[split_ids[row_order] == split_id] for split_id in range(3))
    return Split(train, test, holdout, cluster_ids, is_chronological)


def _merge_groupings(first_ids: np.ndarray, second_ids: np.ndarray) -> np.ndarray:
    """Return the finest grouping that divides no group of `first_ids` or of `second_ids`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    node_count = first_ids.max() + second_ids.max() + 2
    edges = (first_ids, first_ids.max() + 1 + second_ids)
    adjacency = coo_array((np.ones(len(first_ids)), edges), (node_count, node_count))
    _, component_ids = connected_components(adjacency, directed=False)
    return pd.factorize(component_ids[first_ids])[0]
