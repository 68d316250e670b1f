"""The linear baselines. scikit-learn takes 0.6 s to import, so it is imported on first use."""

import warnings

import numpy as np
from threadpoolctl import threadpool_limits

_RIDGE_PENALTIES = np.logspace(-4, 3, 8)
_MAX_ITERATIONS = 300
_QUANTILE_BUDGET = 1e11  # Reweighting processes at most this many rows × inputs².
_QUANTILE_ROUND_RANGE = (5, 40)
_MIN_RELATIVE_RESIDUAL = 1e-3


def fit_predict_ridge(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, new_x: np.ndarray
) -> np.ndarray:
    """Fit ridge regression to `x` and `y`; return predictions for `new_x`, shape (rows, targets).

    `weights` are sample weights. Leave-one-out cross-validation selects the penalty.
    """
    from sklearn.linear_model import RidgeCV

    with threadpool_limits(1):  # This follows the import, which can load more thread pools.
        # The default mode multiplies all rows by a square matrix for each penalty.
        model = RidgeCV(_RIDGE_PENALTIES, gcv_mode="svd")
        model.fit(_prepare_features(x), y.astype(float), weights)
        predictions = model.predict(_prepare_features(new_x))
    return np.reshape(predictions, (len(new_x), y.shape[1]))


def fit_predict_poisson(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, new_x: np.ndarray
) -> np.ndarray:
    """Fit a Poisson GLM to each target, and return its rates for `new_x`, shape (rows, targets)."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import PoissonRegressor

    model = PoissonRegressor(alpha=1 / len(x), max_iter=_MAX_ITERATIONS)
    x, new_x = _prepare_features(x), _prepare_features(new_x)
    with (
        threadpool_limits(1),
        warnings.catch_warnings(category=ConvergenceWarning, action="ignore"),
    ):
        return np.transpose([model.fit(x, values, weights).predict(new_x) for values in y.T])


def fit_predict_quantile(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, new_x: np.ndarray, quantile: float
) -> np.ndarray:
    """Fit linear quantile regression, and return predictions for `new_x`, shape (rows, targets).

    It uses iteratively reweighted least squares, since a linear program would take minutes.
    """
    from sklearn.linear_model import Ridge

    x, new_x = _prepare_features(x), _prepare_features(new_x)
    round_count = int(np.clip(_QUANTILE_BUDGET / x.size / x.shape[1], *_QUANTILE_ROUND_RANGE))
    predictions = []
    with threadpool_limits(1):
        for values in y.T.astype(float):
            model = Ridge().fit(x, values, weights)
            for _ in range(round_count):
                residuals = values - model.predict(x)
                slopes = np.where(residuals > 0, quantile, 1 - quantile)
                min_residual = _MIN_RELATIVE_RESIDUAL * residuals.std() + 1e-12
                model.fit(x, values, weights * slopes / np.maximum(abs(residuals), min_residual))
            predictions.append(model.predict(new_x))
    return np.transpose(predictions)


def fit_predict_logistic(
    x: np.ndarray, labels: np.ndarray, weights: np.ndarray, new_x: np.ndarray
) -> np.ndarray:
    """Fit L2-regularized logistic regression to `x` and `labels`, with the sample `weights`.

    Return the class probabilities for `new_x`, shape (rows, distinct `labels`).
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    with threadpool_limits(1), warnings.catch_warnings():
        # Users cannot act on either warning: the iteration limit and the task are fixed.
        warnings.filterwarnings("ignore", category=ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        model = LogisticRegression(max_iter=_MAX_ITERATIONS)
        model.fit(_prepare_features(x), labels, weights)
        return np.asarray(model.predict_proba(_prepare_features(new_x)))


def _prepare_features(x: np.ndarray) -> np.ndarray:
    """Return `x` as float64, or a column of zeros (an intercept-only fit) if it has no columns."""
    if x.shape[1] == 0:
        return np.zeros((len(x), 1))
    return x.astype(float)
