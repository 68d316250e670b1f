"""The gradient boosting baseline. It has no size cap, and is tuned on the validation rows."""

import time
from itertools import product

from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

PACKAGES = ("scikit-learn",)


def warm_up():
    pass


def run_search(task, deadline):
    if task.class_count:
        model_class = HistGradientBoostingClassifier
        method_name = "predict_proba"
        max_round_count = 150
    else:
        model_class = HistGradientBoostingRegressor
        method_name = "predict"
        max_round_count = 600
    train_indices, validation_indices = task.split_indices
    validation_errors = []
    candidates = []
    for leaf_count, min_leaf_size in product((31, 8), (20, 3)):
        if time.monotonic() >= deadline:
            break
        model = model_class(
            max_iter=max_round_count,
            max_leaf_nodes=leaf_count,
            min_samples_leaf=min_leaf_size,
            max_features=0.5,
            early_stopping=False,
            random_state=0,
        )
        model.fit(task.x[train_indices], task.y[train_indices])
        staged_predictions = getattr(model, f"staged_{method_name}")(task.x[validation_indices])
        for round_count, predictions in enumerate(staged_predictions, start=1):
            validation_errors.append(task.compute_validation_error(predictions))
            candidates.append((model, round_count))
    model, round_count = candidates[validation_errors.index(min(validation_errors))]
    model.set_params(max_iter=round_count).fit(task.x, task.y)
    return {"any": getattr(model, method_name)(task.x_holdout)}
