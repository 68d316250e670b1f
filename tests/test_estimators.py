import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import config_context
from sklearn.datasets import load_iris
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from evowire import EvoWireClassifier, EvoWireRegressor
from tests.helpers import make_mixed_table, make_numeric_table

SMALL_SEARCH_PARAMETERS = {
    "generations": 3,
    "population": 8,
    "max_synapses": 30,
    "jobs": 1,
    "settings": {"teacher": False},
}


@pytest.mark.slow
@parametrize_with_checks(
    [EvoWireRegressor(**SMALL_SEARCH_PARAMETERS), EvoWireClassifier(**SMALL_SEARCH_PARAMETERS)]
)
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_classifier_pipeline_supports_cross_validation():
    pipeline = make_pipeline(StandardScaler(), EvoWireClassifier(**SMALL_SEARCH_PARAMETERS))
    assert cross_val_score(pipeline, *load_iris(return_X_y=True), cv=3).mean() > 0.9


def test_pickled_regressor_keeps_column_types_and_accepts_pick_options():
    X = make_mixed_table().drop(columns="price")
    regressor = pickle.loads(
        pickle.dumps(
            EvoWireRegressor(**SMALL_SEARCH_PARAMETERS, holdout=0.2).fit(
                X, make_mixed_table()["price"]
            )
        )
    )
    assert isinstance(regressor.front_, pd.DataFrame) and "colour" in regressor.pick().columns
    assert regressor.score(X, make_mixed_table()["price"]) > 0.8
    assert not np.allclose(regressor.predict(X, id=regressor.front_["id"][0]), regressor.predict(X))
    lower_bounds, upper_bounds = regressor.predict_interval(X)
    assert (lower_bounds < regressor.predict(X)).all() and (
        regressor.predict(X) < upper_bounds
    ).all()
    assert "EvoWireRegressor" in regressor._repr_html_()


@pytest.mark.parametrize(
    "labels", [["NA", "EU"], ["a", "A"], ["01", "1"], [10, 9], ["b", "a10"], [True, False]]
)
def test_distinct_labels_remain_distinct_classes(labels):
    table = make_numeric_table()
    y = np.where(table["a"] > 0, *labels)
    assert (
        EvoWireClassifier(**SMALL_SEARCH_PARAMETERS)
        .fit(table[["a", "b"]], y)
        .score(table[["a", "b"]], y)
        > 0.95
    )


def test_estimator_rejects_window_setting():
    with pytest.raises(ValueError, match="use evolve"):
        EvoWireRegressor(settings={"window": 3}).fit(np.eye(30), np.arange(30))


@pytest.mark.parametrize("routing", [False, True])
def test_pipeline_passes_picks_to_regressor(routing):
    X = make_numeric_table()[["a", "b"]]
    y = make_numeric_table()["y"]
    with config_context(enable_metadata_routing=routing):
        pipeline = make_pipeline(StandardScaler(), EvoWireRegressor(**SMALL_SEARCH_PARAMETERS)).fit(
            X, y
        )
        smallest_model = pipeline[-1].run_.models[0]
        predictions = pipeline.predict(X, id=smallest_model.id)
        assert np.allclose(predictions, smallest_model.predict(pipeline[0].transform(X)))
        assert not np.allclose(predictions, pipeline.predict(X))


def test_routed_pipeline_passes_picks_to_classifier():
    X = make_numeric_table(600)[["a", "b"]]
    y = np.where(X["a"] + np.random.default_rng(1).normal(size=600) > 0, "up", "down")
    with config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(
            StandardScaler(), EvoWireClassifier(**SMALL_SEARCH_PARAMETERS)
        ).fit(X, y)
        for label in ("up", "down"):
            predictions = pipeline.predict(X, recall=0.95, positive=label)
            assert (predictions[y == label] == label).mean() > 0.85
        largest_model = pipeline[-1].run_.models[-1]
        expected = largest_model.predict_proba(pipeline[0].transform(X))
        assert np.allclose(pipeline.predict_proba(X, id=largest_model.id), expected)
