"""The linear baseline: ridge regression or logistic regression."""

import numpy as np
from sklearn.linear_model import LogisticRegression, RidgeCV

PACKAGES = ("scikit-learn",)


def warm_up():
    pass


def run_search(task, deadline):
    x, x_holdout = task.input_variants[0]
    if task.class_count:
        return {"any": LogisticRegression(max_iter=1000).fit(x, task.y).predict_proba(x_holdout)}
    return {"any": RidgeCV(np.logspace(-6, 3, 10)).fit(x, task.y).predict(x_holdout)}
