"""The benchmark datasets, and the data of one split that a method may access."""

import json
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax
from scipy.stats import skew
from sklearn import datasets
from sklearn.model_selection import StratifiedKFold, train_test_split

import evowire

REGRESSION_DATASETS = (
    "yacht",
    "energy",
    "concrete",
    "wine-quality-red",
    "kin8nm",
    "power-plant",
    "naval",
)
CLASSIFICATION_DATASETS = ("breast-cancer", "digits", "waveform")
# LightGBM without a size cap is best on these, because their target functions have thresholds.
SIZE_CAPS = (25, 50, 100, 200)
ALL_SIZE_CAPS = (10, 12, 25, 50, 100, 150, 200, 250, 1000)


class InputVariant(NamedTuple):
    """A task's `x` and `x_holdout` after one kind of preprocessing."""

    x: np.ndarray
    x_holdout: np.ndarray


@dataclass(frozen=True)
class Task:
    """The rows that a method may train on, and the holdout inputs without their targets."""

    x: np.ndarray
    y: np.ndarray
    x_holdout: np.ndarray
    class_count: int  # 0 in regression
    seed: int

    @property
    def output_count(self):
        return self.class_count if self.class_count > 2 else 1

    @property
    def task_type(self):
        return "classification" if self.class_count else "regression"

    @cached_property
    def split_indices(self):
        """The (training, validation) row indices: 80% and 20%, stratified in classification."""
        strata = self.y if self.class_count else None
        row_indices = np.arange(len(self.y))
        return train_test_split(row_indices, test_size=0.2, random_state=self.seed, stratify=strata)

    @cached_property
    def input_variants(self):
        """Two standardized `InputVariant`s. The second log-transforms the skewed columns first.

        evowire has those logarithms as candidate inputs, so its peers may select them too.
        """
        all_inputs = np.vstack([self.x, self.x_holdout])[:, self.x.std(axis=0) > 1e-9]
        log_inputs = all_inputs.copy()
        row_count = len(self.x)
        for column_index, column in enumerate(all_inputs[:row_count].T):
            if column.min() >= 0 and skew(column) > 1.5:
                offset = 0 if column.min() > 0 else np.median(column[column > 0]) / 10
                clipped_column = np.maximum(all_inputs[:, column_index], column.min())
                log_inputs[:, column_index] = np.log(clipped_column + offset)
        variants = []
        for inputs in (all_inputs, log_inputs):
            mean = inputs[:row_count].mean(axis=0)
            scaled_inputs = (inputs - mean) / inputs[:row_count].std(axis=0)
            variants.append(InputVariant(scaled_inputs[:row_count], scaled_inputs[row_count:]))
        return variants

    @cached_property
    def scaled_y(self):
        return self.y if self.class_count else (self.y - self.y.mean()) / self.y.std()

    def decode_outputs(self, outputs):
        """Convert a network's scaled `outputs` to target values, or its logits to probabilities."""
        outputs = np.reshape(outputs, (len(outputs), -1))
        if not self.class_count:
            return outputs[:, 0] * self.y.std() + self.y.mean()
        if self.class_count == 2:
            outputs = np.hstack([0 * outputs, outputs])
        return softmax(outputs, axis=1)

    def compute_validation_error(self, predictions):
        _, validation_indices = self.split_indices
        error = compute_error(predictions, self.y[validation_indices])
        return error if np.isfinite(error) else np.inf


def compute_error(predictions, y_true):
    """Return the RMSE for `predictions` of shape (rows,), or the log loss for (rows, classes)."""
    if predictions.ndim == 1:
        return float(np.sqrt(np.mean((predictions - y_true) ** 2)))
    return float(-np.log(predictions[np.arange(len(y_true)), y_true].clip(1e-7)).mean())


def list_pmlb_datasets(data_directory: Path, category):
    paths = (data_directory / "pmlb" / category).glob("*.gz")
    return tuple(sorted(path.name.split(".")[0] for path in paths))


def _load_pmlb_task(path, split_index):
    """Return the `Task` and holdout targets of the PMLB file `path`, with `split_index` as seed.

    As in SRBench, 25% of the rows are held out, and at most 10,000 are used for training.
    """
    table = pd.read_csv(path, sep="\t")
    y = table.pop("target").to_numpy()
    x = table.to_numpy(float)
    class_count = 0
    if path.parent.name == "classification":
        labels, y = np.unique(y, return_inverse=True)
        class_count = len(labels)
    train_indices, holdout_indices = train_test_split(
        range(len(y)), test_size=0.25, random_state=split_index
    )
    train_indices = train_indices[:10_000]
    task = Task(x[train_indices], y[train_indices], x[holdout_indices], class_count, split_index)
    return task, y[holdout_indices]


def load_task(dataset_name, split_index, data_directory: Path, use_inner_split=False):
    """Return a `Task` and its holdout targets.

    With `use_inner_split`, the holdout rows are drawn from the training rows of the split.
    """
    pmlb_path = next((data_directory / "pmlb").glob(f"*/{dataset_name}.tsv.gz"), None)
    if dataset_name in REGRESSION_DATASETS:
        table = pd.read_csv(data_directory / "uci" / f"{dataset_name}.csv").to_numpy(float)
        x, y = table[:, :-1], table[:, -1]
        class_count = 0
        splits = json.loads((data_directory / "uci" / f"{dataset_name}.splits.json").read_text())
        holdout_indices = splits["test"][split_index]
    elif pmlb_path:
        return _load_pmlb_task(pmlb_path, split_index)
    else:
        if dataset_name == "waveform":
            table = evowire.PROBLEMS[dataset_name].table(3000)
            x = table.iloc[:, :-1].to_numpy()
            y, _ = pd.factorize(table["y"], sort=True)
        else:
            x, y = getattr(datasets, f"load_{dataset_name.replace('-', '_')}")(return_X_y=True)
        class_count = int(y.max()) + 1
        folds = list(StratifiedKFold(5, shuffle=True, random_state=0).split(x, y))
        _, holdout_indices = folds[split_index]
    train_indices = np.setdiff1d(np.arange(len(y)), holdout_indices)
    if use_inner_split:
        train_indices, holdout_indices = train_test_split(
            train_indices, test_size=0.2, random_state=split_index
        )
    task = Task(x[train_indices], y[train_indices], x[holdout_indices], class_count, split_index)
    return task, y[holdout_indices]


class BestCandidates:
    """The candidate with the lowest validation error so far, for each of `SIZE_CAPS`."""

    def __init__(self):
        self.candidates_by_cap: dict[int, Any] = {}
        self.errors_by_cap: dict[int, float] = {}

    def add_candidate(self, size, validation_error, candidate):
        for size_cap in SIZE_CAPS:
            if size <= size_cap and validation_error < self.errors_by_cap.get(size_cap, np.inf):
                self.candidates_by_cap[size_cap] = candidate
                self.errors_by_cap[size_cap] = validation_error

    def collect_predictions(self, predict_holdout):
        """Return `predict_holdout(candidate)` for each size cap that has a candidate."""
        return {
            size_cap: predict_holdout(candidate)
            for size_cap, candidate in self.candidates_by_cap.items()
        }


def count_dense_synapses(input_count, hidden_widths, output_count):
    widths = [input_count, *hidden_widths, output_count]
    return sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(widths))


def find_largest_widths(input_count, output_count, size_cap, second_width_ratio):
    """Return the hidden widths of the largest dense network with at most `size_cap` synapses.

    The second layer is `second_width_ratio` times as wide as the first, and absent if that is 0.
    The list is empty if no network with a hidden layer fits.
    """
    for first_width in range(size_cap, 0, -1):
        widths = [first_width]
        if second_width_ratio:
            widths.append(max(1, round(first_width * second_width_ratio)))
        if count_dense_synapses(input_count, widths, output_count) <= size_cap:
            return widths
    return []
