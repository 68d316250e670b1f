"""Selection of the positive class, and the minimum absolute tolerance in classification."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import entropy
from sklearn.metrics import average_precision_score

import evowire
from evowire.evaluation.model_selection import select_best_candidate
from evowire.search.progress import compute_negligible_error
from evowire.search.state import Candidate
from tests.helpers import make_numeric_table, run_cli, run_small_search

MINIMAL_SEARCH_SETTINGS = {"generations": 1, "population": 4, "max_synapses": 4}


def make_table(labels, counts):
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.repeat(np.arange(len(labels)), counts))
    return pd.DataFrame({"level": rng.normal(2.0 * codes), "y": np.array(labels)[codes]})


@pytest.fixture(scope="module")
def balanced_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("balanced")
    make_table(["cat", "dog"], [1000, 1000]).to_csv(directory / "table.csv", index=False)
    return run_small_search(directory / "table.csv", max_synapses=4, out=directory / "run")


@pytest.mark.parametrize(
    ("labels", "counts", "positive", "expected"),
    [
        ([0, 1], [200, 201], None, 1),
        ([0, 1], [160, 240], None, 1),
        ([0, 1], [60, 340], None, 0),
        ([False, True], [190, 210], None, True),
        (["ok", "worn"], [120, 280], None, "ok"),
        (["ok", "worn"], [120, 280], "Worn", "worn"),
        ([0, 1], [340, 60], 0, 0),
        ([False, True], [340, 60], "0", False),
    ],
)
def test_threshold_refers_to_positive_class(labels, counts, positive, expected):
    table = make_table(labels, counts)
    model = run_small_search(table, recall=0.95, positive=positive, max_synapses=2).pick()
    assert model.schema.export_output_names[-1] == f"is_{expected}"
    assert (model.predict(table)[table["y"] == expected] == expected).mean() > 0.8


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        (["cat", "dog"], {"precision": 0.9}, "--positive CLASS"),
        (["cat", "dog"], {"positive": "cow"}, "'cat' or 'dog', not 'cow'"),
        (["a", "b", "c"], {"positive": "a"}, "two classes"),
    ],
)
def test_ambiguous_or_invalid_positive_class_is_rejected(labels, settings, message):
    with pytest.raises(evowire.InputError, match=message):
        run_small_search(make_table(labels, 50), **settings)


@pytest.mark.parametrize("positive", ["cat", "dog"])
def test_pick_overrides_positive_class(balanced_run, positive):
    table = make_table(["cat", "dog"], [1000, 1000])
    model = balanced_run.pick(recall=0.97, positive=positive)
    assert (model.predict(table)[table["y"] == positive] == positive).mean() > 0.92
    holdout = table.iloc[balanced_run.dataset.holdout_indices]
    probabilities = model.predict_proba(holdout)[:, model.schema.classes.index(positive)]
    expected = average_precision_score(holdout["y"] == positive, probabilities)
    for selected_model in (model, balanced_run.pick(positive=positive)):
        assert selected_model.measures["holdout_average_precision"] == pytest.approx(expected, 1e-4)


def test_commands_take_positive_class(balanced_run, tmp_path):
    assert "--positive" in run_cli("show", balanced_run.path, "--recall", 0.9).stderr
    options = ("--recall", 0.9, "--positive", "dog")
    assert "positive class is 'dog'" in run_cli("show", balanced_run.path, *options).stdout
    run_cli("export", balanced_run.path, *options, "--format", "python", "--out", tmp_path / "m.py")
    assert "is_dog" in (tmp_path / "m.py").read_text()


def test_positive_alone_keeps_recall_of_run():
    table = make_table([0, 1], [1000, 1000])
    model = run_small_search(table, recall=0.97, max_synapses=2).pick(positive=0)
    assert (model.predict(table)[table["y"] == 0] == 0).mean() > 0.92


@pytest.mark.parametrize(
    ("counts", "class_weight", "prior"),
    [
        ([4950, 50], None, [99, 1]),
        ([4950, 50], "balanced", [1, 1]),
        ([4700, 100, 100, 100], None, [47, 1, 1, 1]),
    ],
)
def test_tolerance_floor_follows_class_prior(counts, class_weight, prior):
    table = make_table(list("abcd")[: len(counts)], counts)
    state = run_small_search(table, class_weight=class_weight, **MINIMAL_SEARCH_SETTINGS).state
    assert compute_negligible_error(state, 0.01) == pytest.approx(1e-3 * entropy(prior), rel=0.05)


def test_small_absolute_gain_counts_for_rare_class():
    state = run_small_search(make_table(["a", "b"], [39_980, 20]), **MINIMAL_SEARCH_SETTINGS).state
    front = [
        Candidate(size, 1, None, {"synapses": size, "test_error": error})
        for size, error in ((2, 0.0012), (3, 0.0008))
    ]
    assert select_best_candidate(front, state, 0.01).id == 3


@pytest.mark.parametrize("is_run_setting", [False, True])
def test_pick_by_flash_counts_the_threshold(is_run_setting):
    table = make_numeric_table(400)
    table["y"] = table["y"] > 0.2
    run = run_small_search(table, recall=0.9 if is_run_setting else None)
    pick_options = {} if is_run_setting else {"recall": 0.9}
    max_flash = run.pick(**pick_options).fixed_point().costs["flash"] - 1
    model = run.pick(max_flash=max_flash, **pick_options)
    assert model.threshold is not None
    assert model.fixed_point().costs["flash"] == model.measures["flash"] <= max_flash


def test_show_counts_the_threshold_in_flash(balanced_run):
    costs = balanced_run.pick(recall=0.9, positive="dog").fixed_point().costs
    assert costs["flash"] != balanced_run.pick().measures["flash"]
    result = run_cli("show", balanced_run.path, "--recall", 0.9, "--positive", "dog")
    assert f"about {costs['flash']:,} bytes of flash" in result.stdout


def test_confusion_rejects_regression():
    model = run_small_search(make_numeric_table(), **MINIMAL_SEARCH_SETTINGS).pick()
    with pytest.raises(evowire.InputError, match="needs a classification, not regression"):
        model.confusion()
