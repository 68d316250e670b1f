"""With `holdout=0`, metrics, plots and the report use the network from before the refit."""

import json
import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix

from tests.helpers import run_cli, run_small_search


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Return two runs on random labels without holdout rows: with the refit, and without it."""
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 20)), rng.integers(2, size=200)
    settings = {"holdout": 0, "generations": 2, "max_synapses": 200}
    return [
        run_small_search(x, y, refit=refit, out=tmp_path_factory.mktemp("run"), **settings)
        for refit in (True, False)
    ]


def test_metrics_use_network_before_refit(runs):
    refitted_model, scored_model = (run.models[-1] for run in runs)
    dataset = runs[0].dataset
    x, y = dataset.x[dataset.test_indices], dataset.y[dataset.test_indices, 0]
    assert not np.allclose(refitted_model.predict_proba(x), scored_model.predict_proba(x))
    assert (refitted_model.confusion() == confusion_matrix(y, scored_model.predict(x))).all()
    assert refitted_model.importance().equals(scored_model.importance())
    for name, effect in refitted_model.effects().items():
        assert effect.equals(scored_model.effects()[name])


def test_plot_and_terminal_use_and_name_network_before_refit(runs):
    refitted_run, scored_run = runs
    scored_model = scored_run.models[-1]
    ax = refitted_run.draw("predictions", Figure().subplots(), id=scored_model.id)
    assert (ax.images[0].get_array() == scored_model.confusion()).all()
    assert "before any refit" in ax.get_title()
    outputs = [run_cli("show", run.path, "--id", scored_model.id).stdout for run in runs]
    refitted_text, scored_text = (text.split("before any refit", 1)[1] for text in outputs)
    assert refitted_text == scored_text


def test_report_uses_network_before_refit(runs):
    refitted_report, scored_report = (
        json.loads(re.search(r"const run = (.*);\n", run.report().read_text("utf-8"))[1])
        for run in runs
    )
    assert "before any refit" in refitted_report["evaluationRows"]
    for key in ("confusionMatrix", "inputs"):
        expected = [network[key] for network in scored_report["networks"]]
        assert [network[key] for network in refitted_report["networks"]] == expected
