import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import evowire
from tests.helpers import make_mixed_table, run_cli, run_small_search


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Return three runs that differ only in seed, and one with another setting."""
    directory = tmp_path_factory.mktemp("seeds")
    all_settings = [{"seed": seed} for seed in range(3)] + [{"seed": 3, "activations": "relu"}]
    return [
        run_small_search(make_mixed_table(), out=directory / str(index), **settings)
        for index, settings in enumerate(all_settings)
    ]


def test_table_has_quartiles_of_lowest_test_error_picks(runs):
    table = evowire.tabulate_fronts(runs)
    assert table.groupby("name")["runs"].first().tolist() == [3, 1]
    for row in table[table["runs"] == 3].itertuples():
        errors = [
            run.pick(max_synapses=row.max_synapses, tolerance=0).holdout_error for run in runs[:3]
        ]
        assert [row.lower_quartile, row.median, row.upper_quartile] == pytest.approx(
            np.percentile(errors, [25, 50, 75])
        )


def test_names_decide_which_runs_form_a_median(runs):
    ax = evowire.compare(runs, Figure().add_subplot(), names=["a", "b", "b", "c"])
    labels = [text.get_text().strip() for text in ax.get_legend().get_texts()]
    assert labels == ["a", "b: median and quartiles of 2 runs", "c", "recommended"]
    assert len(ax.collections) == 1
    with pytest.raises(evowire.InputError, match="1 labels for 4 runs"):
        evowire.compare(runs, names=["a"])


def test_repeated_seed_is_not_another_sample(runs):
    table = evowire.tabulate_fronts([runs[0], runs[1], runs[0]])
    assert table.groupby("name", sort=False)["runs"].first().tolist() == [2, 1]


def test_plot_command_prints_and_writes_median_table(runs):
    output = run_cli("plot", *(run.path for run in runs)).stdout
    assert "holdout_error over 3 seeds" in output
    saved_table = pd.read_csv(runs[0].path / "comparison.csv")
    assert saved_table["median"].tolist() == pytest.approx(
        evowire.tabulate_fronts(runs)["median"].tolist(), rel=1e-5
    )
