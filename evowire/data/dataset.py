"""Raw input and target arrays, with their split and their schema."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from evowire.data.anomaly_rows import MAX_REFERENCE_ROWS, NeighborScorer, add_corrupted_rows
from evowire.data.rows import Rows
from evowire.data.schema import Schema
from evowire.data.window_array import WindowArray

# The search uses a fixed subsample of a larger dataset. A network of a few hundred synapses gains
# almost nothing from the remaining rows, which only the refit uses.
MAX_SEARCH_TRAIN_ROWS = 32_768
MAX_SEARCH_TEST_ROWS = 16_384
_CORRUPTED_TRAIN_ROWS, _CORRUPTED_TEST_ROWS = 6000, 3000
SPLIT_NAMES = ("train", "test", "holdout")


@dataclass(frozen=True, eq=False)
class Dataset:
    schema: Schema
    source_name: str  # the name of the file or built-in problem
    notes: tuple[str, ...]  # messages on how the data was parsed and split
    x: np.ndarray | WindowArray  # raw values, shape (rows, *axes, columns)
    y: np.ndarray  # float64, shape (rows, targets): values in the targets' units, or class codes
    sample_weights: np.ndarray  # float32, shape (rows,)
    train_indices: np.ndarray  # shuffled row indices
    test_indices: np.ndarray
    holdout_indices: np.ndarray
    fold_ids: np.ndarray | None = None  # each row's cross-validation fold; fold 0 is the test split
    # Rows with the same id are dependent: a group, duplicate rows or a time block. Shape (rows,).
    cluster_ids: np.ndarray | None = None
    # The order of a chronological split, equal for rows that must stay together. Shape (rows,).
    time_ranks: np.ndarray | None = None
    balanced_sample_fraction: float = 0.25  # the fraction of a subsample divided equally by class
    # Only forecasts have the next three arrays, each of shape (rows,).
    time_steps: np.ndarray | None = None  # sampling intervals since the earliest row
    local_days: np.ndarray | None = None  # the local date, in days since 1970
    series_ids: np.ndarray | None = None  # None if there is only one series
    # For a retrained network: the dataset of its search, which fixes its integer units.
    calibration_dataset: Dataset | None = None
    anomalies: np.ndarray | None = None  # raw rows that are labeled as anomalies, and in no split

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields to pickle, without the cached properties."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def fold_count(self) -> int:
        return 1 if self.fold_ids is None else int(self.fold_ids.max()) + 1

    def encode_rows(self, row_indices: np.ndarray) -> Rows:
        """Return the scaled inputs, targets and class-adjusted weights of `row_indices`."""
        schema = self.schema
        x = np.empty((len(row_indices), *schema.encode_inputs(self.x[:1]).shape[1:]), np.float32)
        target_blocks, floor_blocks = [], []
        for start in range(0, max(len(row_indices), 1), schema.block_row_count):
            block = slice(start, start + schema.block_row_count)
            raw_rows = self.x[row_indices[block]]
            x[block] = schema.encode_inputs(raw_rows)
            if schema.has_targets:
                target_blocks.append(schema.encode_targets(self.y[row_indices[block]], raw_rows))
                block_floors = schema.compute_floors(len(raw_rows), raw_rows)
                if block_floors is not None:
                    floor_blocks.append(block_floors)
        if target_blocks:
            y = np.concatenate(target_blocks)
        else:
            _, output_count = schema.network_shape
            y = x.reshape(len(x), output_count)
        floors = np.concatenate(floor_blocks) if floor_blocks else None
        weights = self.sample_weights[row_indices]
        if schema.class_weights:
            class_codes = self.y[row_indices, 0].astype(int)
            weights = weights * np.array(schema.class_weights, "f")[class_codes]
        return Rows(
            x,
            y,
            weights,
            schema.loss,
            output_floors=floors,
            input_names=tuple(feature.name for feature in schema.inputs),
            output_names=tuple(schema.output_names),
        )

    def compute_class_totals(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the total sample weight of each class in `row_indices`, before balancing."""
        codes = self.y[row_indices, 0].astype(int)
        return np.bincount(codes, self.sample_weights[row_indices], len(self.schema.classes))

    def get_positive_class(self, schema: Schema) -> int:
        """Return the code of the class that thresholds and the average precision refer to.

        `schema` is the dataset's or a selected model's. If its `positive_class` is None, the
        result is the minority class of the two.
        """
        if schema.positive_class is not None:
            return schema.positive_class
        return int(1 - self.compute_class_totals(self.train_indices).argmax())

    def sample_rows(self, row_indices: np.ndarray, max_rows: int) -> Rows:
        """Return at most `max_rows` encoded rows of the shuffled `row_indices`.

        A minority class is oversampled and downweighted, so probabilities stay calibrated.
        """
        if len(row_indices) <= max_rows or not self.schema.classes:
            return self.encode_rows(row_indices[:max_rows])
        codes = self.y[row_indices, 0].astype(int)
        counts = np.bincount(codes)
        min_counts = np.minimum(counts, int(self.balanced_sample_fraction * max_rows / len(counts)))
        if (np.bincount(codes[:max_rows], minlength=len(counts)) >= min_counts).all():
            return self.encode_rows(row_indices[:max_rows])
        excess_counts = counts - min_counts
        quotas = min_counts + excess_counts * (max_rows - min_counts.sum()) // excess_counts.sum()
        indices_by_class = [
            np.flatnonzero(codes == code)[:quota] for code, quota in enumerate(quotas)
        ]
        sample_indices = np.random.default_rng(0).permutation(np.concatenate(indices_by_class))
        weight_factors = counts / np.maximum(quotas, 1) * len(sample_indices) / len(row_indices)
        rows = self.encode_rows(row_indices[sample_indices])
        weights = rows.weights * weight_factors[codes[sample_indices]]
        return replace(rows, weights=weights.astype(np.float32))

    def get_cluster_ids(self, row_indices: np.ndarray) -> np.ndarray:
        """Return the cluster id of each of `row_indices`, renumbered consecutively from 0."""
        if self.cluster_ids is None:
            return np.arange(len(row_indices))
        _, cluster_ids = np.unique(self.cluster_ids[row_indices], return_inverse=True)
        return np.asarray(cluster_ids)

    @property
    def split_indices(self) -> dict[str, np.ndarray]:
        """The row indices of each split, keyed by `SPLIT_NAMES`."""
        indices = (self.train_indices, self.test_indices, self.holdout_indices)
        return dict(zip(SPLIT_NAMES, indices, strict=True))

    def count_classes(self) -> dict[str, np.ndarray]:
        """Return the row count of each class, by split name. It is empty in regression."""
        class_count = len(self.schema.classes)
        if not class_count:
            return {}
        return {
            split_name: np.bincount(self.y[indices, 0].astype(int), minlength=class_count)
            for split_name, indices in self.split_indices.items()
        }

    @cached_property
    def neighbor_scorer(self) -> NeighborScorer:
        """The distance to the training rows, which an anomaly network learns."""
        return NeighborScorer(self.encode_rows(self.train_indices[:MAX_REFERENCE_ROWS]).x)

    def _build_anomaly_rows(self, split_name: str) -> Rows:
        rows = self.encode_rows(self.split_indices[split_name][:MAX_REFERENCE_ROWS])
        scorer, seed = self.neighbor_scorer, SPLIT_NAMES.index(split_name)
        if split_name == "train":
            scores, corrupted_count = scorer.reference_scores, _CORRUPTED_TRAIN_ROWS
        else:
            scores, corrupted_count = scorer.compute_scores(rows.x), _CORRUPTED_TEST_ROWS
        return add_corrupted_rows(rows, scores, scorer, self.schema, corrupted_count, seed)

    @cached_property
    def train_rows(self) -> Rows:
        if self.schema.anomaly:
            return self._build_anomaly_rows("train")
        if self.fold_ids is None:
            return self.sample_rows(self.train_indices, MAX_SEARCH_TRAIN_ROWS)
        seen_indices = self.get_seen_indices()[:MAX_SEARCH_TRAIN_ROWS]
        return replace(self.encode_rows(seen_indices), fold_ids=self.fold_ids[seen_indices])

    @cached_property
    def test_rows(self) -> Rows:
        if self.schema.anomaly:
            return self._build_anomaly_rows("test")
        if self.fold_ids is None:
            return self.sample_rows(self.test_indices, MAX_SEARCH_TEST_ROWS)
        return replace(self.train_rows, is_out_of_fold=True)

    @cached_property
    def holdout_rows(self) -> Rows:
        if self.schema.anomaly and len(self.holdout_indices):
            return self._build_anomaly_rows("holdout")
        return self.encode_rows(self.holdout_indices)

    def trim_rows(self, max_seen_rows: int) -> Dataset:
        """Return a copy with the holdout rows and at most `max_seen_rows` train and test rows.

        Those are the first of `get_seen_indices`. Rows keep their order, and are renumbered.
        """
        retained_indices = np.sort(
            np.concatenate([self.get_seen_indices()[:max_seen_rows], self.holdout_indices])
        )

        def renumber_rows(indices: np.ndarray) -> np.ndarray:
            return np.searchsorted(retained_indices, indices[np.isin(indices, retained_indices)])

        def select_rows(array: np.ndarray | None) -> np.ndarray | None:
            return None if array is None else array[retained_indices]

        return replace(
            self,
            x=self.x[retained_indices],
            y=self.y[retained_indices],
            sample_weights=self.sample_weights[retained_indices],
            train_indices=renumber_rows(self.train_indices),
            test_indices=renumber_rows(self.test_indices),
            holdout_indices=renumber_rows(self.holdout_indices),
            fold_ids=select_rows(self.fold_ids),
            cluster_ids=select_rows(self.cluster_ids),
            time_ranks=select_rows(self.time_ranks),
            time_steps=select_rows(self.time_steps),
            local_days=select_rows(self.local_days),
            series_ids=select_rows(self.series_ids),
        )

    def get_seen_indices(self) -> np.ndarray:
        """Return the indices of the train and test rows, in a fixed shuffled order."""
        return np.random.default_rng(0).permutation(
            np.concatenate([self.train_indices, self.test_indices])
        )

    def get_evaluation_split(self) -> tuple[str, np.ndarray]:
        """Return the name and row indices of the holdout split, or else of the test split."""
        if len(self.holdout_indices):
            return "holdout", self.holdout_indices
        return "test", self.test_indices
