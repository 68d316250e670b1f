"""Detect id columns. An id leaks the target if the rows were numbered in target order."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from evowire.data.parsed_column import ParsedColumn
from evowire.data.tables.columns import tokenize_name

_ID_NAME_PATTERN = re.compile(
    r"(?i:id|idx|index|row|row.?(number|num|no)|no\.?|nr\.?|#|unnamed: ?0|"
    r".*[ _.-]id|id[ _].*)|.*[a-z]I[dD]"
)
# These words occur in the names of both ids and real counters.
_ID_WORDS = {"no", "nr", "num", "number", "key", "serial", "ref", "uid", "#"}
_QUANTITY_WORDS = {
    "adc", "count", "counts", "raw", "cycle", "cycles", "step", "hour", "day", "year",
}  # fmt: skip
_MAX_SAMPLE_ROWS = 20_000  # A sample of this size shows any pattern of the full table.
_MIN_GROUP_COUNT = 20  # A column with fewer distinct values is a category, not a group id.


@dataclass(frozen=True)
class IdAssessment:
    is_row_id: bool = False  # The column is certainly an id, so it is excluded.
    is_row_counter: bool = False  # Duplicate rows may differ in this column.
    leakage_message: str = ""  # This describes possible target leakage, which the user must judge.


def has_id_name(column_name: str) -> bool:
    return bool(_ID_NAME_PATTERN.fullmatch(column_name))


def assess_id_column(
    column: ParsedColumn,
    y: np.ndarray | None,
    is_classification: bool,
    is_first_unnamed: bool,
    all_columns: Iterable[ParsedColumn],
) -> IdAssessment:
    """Return an assessment of `column` as a row id, a row counter or a source of target leakage.

    `y` is the first target, shape (rows,), or None. `is_first_unnamed` is True for the first column
    of a table without a header. The other numeric columns in `all_columns` are covariates in the
    leakage test.
    """
    name = column.name
    if column.kind not in ("number", "category") or (column.values[:1000] % 1 > 0).any():
        return IdAssessment()
    valid_mask = ~np.isnan(column.values)
    values = column.values[valid_mask]
    if y is not None:
        y = y[valid_mask]
    distinct_count = len(pd.unique(values))
    if distinct_count < 3 or (values % 1).any():
        return IdAssessment()
    if column.kind == "number" and distinct_count > 0.9 * len(values):
        if has_id_name(name):
            return IdAssessment(is_row_id=True, is_row_counter=True)
        covariates = (
            other_column.values[valid_mask]
            for other_column in all_columns
            if other_column.kind == "number" and other_column is not column
        )
        return _assess_distinct_integers(
            name, values, y, is_classification, is_first_unnamed, covariates
        )
    has_many_groups = _MIN_GROUP_COUNT <= distinct_count <= len(values) / 2
    if (
        (has_id_name(name) or column.kind == "category")
        and has_many_groups
        and y is not None
        and compute_explained_fraction(values, y, is_classification) > 1 - 1e-9
    ):
        return IdAssessment(
            leakage_message=f"All rows that share a value of {name!r} have the same target, so a "
            f"network could memorize it. Pass --group {name!r} to test on unseen values, or "
            f"--keep {name!r} if new rows will have the same ones."
        )
    return IdAssessment()


def _assess_distinct_integers(
    name: str,
    values: np.ndarray,
    y: np.ndarray | None,
    is_classification: bool,
    is_first_unnamed: bool,
    covariates: Iterable[np.ndarray],
) -> IdAssessment:
    """Return the id assessment of column `name`, whose integer `values` are over 90% distinct.

    No flag is set unless `name` has an id word, or `values` are mostly evenly spaced or monotonic.
    `covariates` are the table's other numeric columns.
    """
    increments = np.diff(np.unique(values))
    increasing_fraction = (np.diff(values) > 0).mean()
    is_counter = bool(tokenize_name(name) & _ID_WORDS) or (increments == 1).mean() > 0.6
    is_ordered = (
        max(increasing_fraction, 1 - increasing_fraction) > 0.7
        or (increments == np.median(increments)).mean() > 0.6
    )
    if not (is_counter or is_ordered):
        return IdAssessment()
    is_pandas_index = name == "column_1" and not is_first_unnamed  # It is saved without a name.
    is_serial_number = (
        is_first_unnamed and np.median(values) > 1e5 and 0.7 < increasing_fraction < 1
    )
    if is_pandas_index or is_serial_number:
        return IdAssessment(is_row_id=True, is_row_counter=True)
    if y is None:
        return IdAssessment(is_row_counter=is_counter)

    sample_indices = np.argsort(values, kind="stable")[:: len(y) // _MAX_SAMPLE_ROWS + 1]
    y_sample = y[sample_indices]
    predicts_target = _depends_on_row_order(y_sample, is_classification)
    is_target_sorted = _is_sorted_by_target(values[sample_indices], y_sample, is_classification)
    if predicts_target and is_counter and not is_classification:
        # What a linear fit on the covariates explains is not leakage, so test its residuals.
        sampled_covariates = (covariate[sample_indices] for covariate in covariates)
        x = np.nan_to_num(np.c_[np.ones(len(sample_indices)), *sampled_covariates])
        if 4 * x.shape[1] < len(x):
            coefficients, *_ = np.linalg.lstsq(x, y_sample)
            residuals = y_sample - x @ coefficients
            predicts_target = _depends_on_row_order(residuals, is_classification=False)
    is_quantity = bool(tokenize_name(name) & _QUANTITY_WORDS)
    if (is_target_sorted and (is_counter or not is_quantity)) or (
        predicts_target and is_counter and not is_quantity
    ):
        return IdAssessment(
            is_row_counter=True,
            leakage_message=f"Column {name!r} numbers the rows, and the target depends on it. "
            f"Pass --ignore {name!r} if it is an id, which would leak the target, or --keep "
            f"{name!r} if it is a real input.",
        )
    return IdAssessment(is_row_counter=not predicts_target)


def compute_explained_fraction(
    bin_ids: np.ndarray, y: np.ndarray, is_classification: bool
) -> float:
    """Return the fraction of `y`'s variation between bins, adjusted for the number of bins.

    `bin_ids` and `y` have shape (rows,). For class codes, this is Goodman and Kruskal's tau.
    """
    bin_codes, _ = pd.factorize(bin_ids)
    bin_sizes = np.bincount(bin_codes)
    bin_count = len(bin_sizes)
    if is_classification:
        pair_codes, pair_counts = np.unique(
            bin_codes + bin_count * y.astype(int), return_counts=True
        )
        within_variation = len(y) - (pair_counts**2 / bin_sizes[pair_codes % bin_count]).sum()
        total_variation = len(y) - (np.bincount(y.astype(int)) ** 2).sum() / len(y)
    else:
        bin_means = np.bincount(bin_codes, y) / bin_sizes
        within_variation = ((y - bin_means[bin_codes]) ** 2).sum()
        total_variation = len(y) * y.var()
    if not total_variation:
        return 0.0
    return float(1 - within_variation / total_variation * (len(y) - 1) / max(len(y) - bin_count, 1))


def _depends_on_row_order(y: np.ndarray, is_classification: bool) -> bool:
    """Return whether the row position explains a significant fraction of the variation of `y`.

    `y` is divided into 3, 10 and len(y) // 5 contiguous blocks. For one of these divisions, the
    explained fraction must exceed both 0.02 and 6 standard errors. Regression uses ranks of `y`.
    """
    scores = y if is_classification else pd.Series(y).rank().to_numpy()
    for block_count in (3, 10, max(len(y) // 5, 2)):
        block_ids = np.arange(len(y)) * block_count // len(y)
        threshold = max(6 * (2 * block_count) ** 0.5 / len(y), 0.02)
        if compute_explained_fraction(block_ids, scores, is_classification) > threshold:
            return True
    return False


def _is_sorted_by_target(values: np.ndarray, y: np.ndarray, is_classification: bool) -> bool:
    """Return whether the ascending ids `values` were assigned after sorting the rows by `y`.

    For classification, each class must be contiguous. For regression, `y` must be monotonic with
    irregular slopes, which excludes a smooth function of `values`.
    """
    change_indices = np.flatnonzero(np.diff(y)) + 1
    if is_classification:
        return 0 < len(change_indices) < len(np.unique(y)) <= len(y) / 4
    slopes = np.diff(y[change_indices]) / np.maximum(np.diff(values[change_indices]), 1)
    if len(slopes) < 2 or not ((slopes > 0).all() or (slopes < 0).all()):
        return False
    # This median is 1.1 for sorted random numbers, and up to log 2 for a rounded smooth function.
    roughness = np.median(np.abs(np.diff(np.log(np.abs(slopes)))))
    return bool(roughness > 0.75)
