"""Shared cases and assertions for the export tests."""

import os
import shutil

import numpy as np
import pytest

from tests.helpers import make_mixed_table

MODEL_CASES = ["evolved", "layers", "binary", "two targets", "constant"]


def make_edge_case_rows(model):
    """Return float32 raw rows and the expected outputs of `model` for them.

    The rows have missing values, an unseen category, out-of-range values, and NaN in every
    unused column.
    """
    table = make_mixed_table(60, seed=1).astype({"colour": object})
    table.loc[:2, "colour"] = ["amber", None, "red"]
    table.loc[3:6, "size"] = [np.nan, 1e9, 0, -5]
    raw_rows = model.read(table)
    raw_rows[:, np.setdiff1d(range(raw_rows.shape[1]), model.column_indices)] = np.nan
    return np.ascontiguousarray(raw_rows, np.float32), model.compute_outputs(raw_rows)


def assert_outputs_close(model, actual, expected):
    scale = 1.0
    if not model.schema.classes:
        scale = expected.std(axis=0) + 1e-2 * np.abs(expected).mean(axis=0)
    np.testing.assert_allclose((actual - expected) / scale, 0, atol=1e-4)


def require_tool(tool):
    """Skip the test if `tool` is not installed, except in CI, where `.ci/run` installs it."""
    if not shutil.which(tool) and not os.environ.get("CI"):
        pytest.skip(f"{tool} is not installed")
