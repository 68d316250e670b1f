"""The flash estimate matches the linked size, also where many outputs repeat an expression."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import evowire
from evowire.data.schema_fields import Target
from evowire.integer.costs import count_operations
from experiments.chip import toolchain
from tests.export.cases import require_tool
from tests.helpers import make_numeric_table, run_small_search

pytestmark = pytest.mark.toolchain


@pytest.fixture(scope="module")
def base_model():
    return run_small_search(make_numeric_table(), generations=1, population=2).pick()


@pytest.mark.parametrize(
    ("class_count", "output_count"), [(0, 1), (0, 8), (2, 1), (3, 3), (10, 10), (26, 26)]
)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_flash_estimate_matches_linked_size(
    base_model, class_count, output_count, is_sparse, tmp_path
):
    require_tool("arm-none-eabi-gcc")
    targets = tuple(Target(f"y{index}") for index in range(output_count))
    if class_count:
        targets = (Target("y", tuple(range(class_count))),)
    weights = np.random.default_rng(0).normal(size=(4, output_count)).astype(np.float32)
    if is_sparse:  # as in a front's small networks, most outputs are the same constant
        weights[:, 2:] = 0
    model = replace(
        base_model,
        network=evowire.Stack((), (weights,)),
        schema=replace(base_model.schema, targets=targets),
    )
    linked_bytes = toolchain.measure_flash_bytes(model.export("c-fixed", tmp_path / "m.c")[0])
    assert model.fixed_point().costs["flash"] == pytest.approx(linked_bytes, rel=0.08, abs=60)


def test_calls_of_both_table_widths_are_counted():
    calls = Counter({"evaluate_odd_16": 3, "evaluate_odd_32": 2})
    stages = {"assignments": [], "packed_network": None, "window": None, "class_count": 0}
    stages["range_check"] = None
    counts = count_operations(SimpleNamespace(operation_counts=calls, lookup_tables={}, **stages))
    assert (counts["evaluate_odd"], counts["wide interpolation"]) == (5, 2)
