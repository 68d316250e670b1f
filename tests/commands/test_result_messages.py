"""Messages that explain a missing confidence interval or a missing column."""

import numpy as np
import pytest

import evowire
from tests.helpers import make_numeric_table, run_cli, run_small_search


@pytest.mark.parametrize(("group_count", "has_interval"), [(5, False), (50, True)])
def test_single_holdout_group_is_reported(group_count, has_interval, tmp_path):
    table = make_numeric_table().assign(machine=np.arange(200) % group_count)
    run_small_search(table, target="y", group="machine", out=tmp_path / "run")
    output = " ".join(run_cli("show", tmp_path / "run").stdout.split())
    assert ("95% confidence interval" in output) == has_interval
    assert ("all of one group" in output) != has_interval


def test_missing_column_has_layout_hint_only_if_no_column_is_found(tmp_path):
    table = make_numeric_table()
    model = run_small_search(table).pick(tolerance=0)
    path = tmp_path / "rows.csv"
    table.drop(columns=model.columns[0]).to_csv(path, index=False)
    with pytest.raises(evowire.InputError, match="has no column") as error:
        model.predict(path)
    assert "--skip-rows" not in str(error.value)
    table.add_prefix("other_").to_csv(path, index=False)
    with pytest.raises(evowire.InputError, match="--skip-rows"):
        model.predict(path)
