"""Measure retraining, monotonic constraints, counts and quantiles, on generated tables."""

import warnings
from itertools import chain, product

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from lightgbm import LGBMRegressor, early_stopping
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_pinball_loss, mean_poisson_deviance

import evowire
from experiments.output import save_page

SEEDS = range(3)
UNSEEN_ROW_COUNT = 50_000


def compute_rmse(y_pred, y_true):
    return float(np.sqrt(np.mean((y_pred - y_true) ** 2)))


def generate_prices(rng, row_count):
    area, age, distance, longitude = rng.uniform([30, 0, 0, 0], [200, 80, 30, 1], (row_count, 4)).T
    truth = area**0.8 * (1 + np.exp(-age / 15)) * (1.5 + 0.4 * np.sin(6 * longitude))
    columns = {"area": area, "age": age, "distance": distance, "longitude": longitude}
    return (
        pd.DataFrame(columns),
        truth - 12 * np.sqrt(distance),
        {"area": 1, "age": -1, "distance": -1},
    )


def generate_doses(rng, row_count):
    dose, weight, hour, other = rng.uniform([0, 40, 0, 0], [100, 120, 24, 1], (row_count, 4)).T
    truth = 10 / (1 + np.exp(-8 * (dose / weight - 0.6))) + 1.5 * np.cos(hour / 24 * 2 * np.pi)
    columns = {"dose": dose, "weight": weight, "hour": hour, "other": other}
    return pd.DataFrame(columns), truth, {"dose": 1, "weight": -1}


def generate_scores(rng, row_count):
    income, debt, years, age, other = rng.normal(size=(5, row_count))
    truth = 2 * np.tanh(income) - np.maximum(debt, 0) ** 1.5 + 1.5 * (years > 0.3) - 0.5 * age**2
    columns = {"income": income, "debt": debt, "years": years, "age": age, "other": other}
    directions = {"income": 1, "debt": -1, "years": 1}
    return pd.DataFrame(columns), truth + np.minimum(income, years), directions


def fit_lightgbm(x, y, weights=None, **parameters):
    """Return the best LightGBM model of a small grid, by its loss on the last fifth of the rows."""
    train, validation = slice(len(x) * 4 // 5), slice(len(x) * 4 // 5, None)
    weights = np.ones(len(x)) if weights is None else weights
    models = [
        LGBMRegressor(
            n_estimators=2000,
            learning_rate=0.05,
            num_leaves=leaf_count,
            verbose=-1,
            n_jobs=1,
            **parameters,
        ).fit(
            x[train],
            y[train],
            weights[train],
            eval_set=[(x[validation], y[validation])],
            eval_sample_weight=[weights[validation]],
            callbacks=[early_stopping(50, verbose=False)],
        )
        for leaf_count in (4, 8, 31)
    ]
    best_model = min(models, key=lambda model: min(model.best_score_["valid_0"].values()))
    return best_model.set_params(n_estimators=best_model.best_iteration_).fit(x, y, weights)


def measure_constraints(generate_table, seed):
    rng = np.random.default_rng(seed)
    x, truth, directions = generate_table(rng, 2000)
    noise = 0.2 * truth.std()
    y = truth + rng.normal(0, noise, len(x))
    new_x, new_truth, _ = generate_table(rng, UNSEEN_ROW_COUNT)
    new_y = new_truth + rng.normal(0, noise, len(new_x))
    constraints = {
        "increasing": [name for name, sign in directions.items() if sign > 0],
        "decreasing": [name for name, sign in directions.items() if sign < 0],
    }
    settings = {"holdout": 0, "jobs": 1, "seed": seed}
    models = {
        "constrained": evowire.evolve(x, y, **settings, **constraints).pick(),
        "free": evowire.evolve(x, y, **settings).pick(),
        "LightGBM, constrained": fit_lightgbm(
            x, y, monotone_constraints=[directions.get(name, 0) for name in x]
        ),
    }
    errors = {
        name: compute_rmse(model.predict(new_x), new_y) / noise for name, model in models.items()
    }
    table_name = generate_table.__name__.removeprefix("generate_")
    return {"table": table_name} | errors | {"synapses": models["constrained"].synapses}


def generate_claims(rng, row_count):
    age, power, exposure = rng.uniform([18, 4, 0.1], [85, 14, 1], (row_count, 3)).T
    is_urban = rng.random(row_count) < 0.4
    age_effect = 1.3 * np.exp((18 - age) / 7) + 0.5 * np.maximum(age - 65, 0) / 20
    rate = 0.08 * np.exp(age_effect + 0.05 * (power - 9) + 0.3 * is_urban)
    x = pd.DataFrame({"age": age.round(), "power": power.round(), "urban": is_urban * 1.0})
    return x, rng.poisson(rate * exposure) / exposure, exposure, rate


def measure_claims(seed):
    rng = np.random.default_rng(seed)
    x, frequency, exposure, _ = generate_claims(rng, 30_000)
    new_x, new_frequency, new_exposure, true_rate = generate_claims(rng, 10 * UNSEEN_ROW_COUNT)
    table = x.assign(exposure=exposure, frequency=frequency)
    settings = {"error": "poisson", "weight": "exposure", "holdout": 0, "jobs": 1, "seed": seed}
    model = evowire.evolve(table, **settings).pick()
    glm = PoissonRegressor(alpha=0, solver="newton-cholesky").fit(x, frequency, exposure)
    rates = {
        "evowire": model.predict(new_x),
        "Poisson GLM": glm.predict(new_x),
        "LightGBM": fit_lightgbm(x, frequency, exposure, objective="poisson").predict(new_x),
        "the true rate": true_rate,
    }
    deviances = {
        name: f"{mean_poisson_deviance(new_frequency, rate, sample_weight=new_exposure):.4f}"
        for name, rate in rates.items()
    }
    return {"seed": seed} | deviances | {"synapses": model.synapses}


def generate_varying_noise(rng, row_count):
    x = pd.DataFrame(rng.uniform(0, 1, (row_count, 3)), columns=["load", "phase", "other"])
    return x, np.sin(5 * x["phase"]) + x["load"] + rng.normal(0, 0.1 + x["load"] ** 2)


def measure_quantile(seed):
    rng = np.random.default_rng(seed)
    x, y = generate_varying_noise(rng, 4000)
    new_x, new_y = generate_varying_noise(rng, UNSEEN_ROW_COUNT)
    model = evowire.evolve(x, y, quantile=0.9, holdout=0, jobs=1, seed=seed).pick()
    y_pred = model.predict(new_x)
    boosted_y_pred = fit_lightgbm(x, y, objective="quantile", alpha=0.9).predict(new_x)
    quiet_coverage, noisy_coverage = (new_y <= y_pred).groupby(new_x["load"] > 0.5).mean()
    return {
        "seed": seed,
        "coverage, quiet half": quiet_coverage,
        "coverage, noisy half": noisy_coverage,
        "pinball loss": mean_pinball_loss(new_y, y_pred, alpha=0.9),
        "LightGBM's": mean_pinball_loss(new_y, boosted_y_pred, alpha=0.9),
        "synapses": model.synapses,
    }


def generate_thermistor(rng, row_count, relative_shifts=(0, 0, 0)):
    """Return 12-bit counts of a voltage divider, and temperatures with a noise of 0.05 °C."""
    nominal_ohms, beta, series_ohms = np.multiply([10e3, 3950, 10e3], np.add(1, relative_shifts))
    celsius = rng.uniform(-20, 85, row_count)
    ohms = nominal_ohms * np.exp(beta * (1 / (celsius + 273.15) - 1 / 298.15))
    counts = np.rint(4095 * ohms / (ohms + series_ohms))
    return pd.DataFrame({"counts": counts, "celsius": celsius + rng.normal(0, 0.05, row_count)})


def measure_retraining(seed):
    rng = np.random.default_rng(seed)
    run = evowire.evolve(generate_thermistor(rng, 1000), jobs=1, seed=seed)
    models = {"recommended": run.pick(), "largest": run.models[-1]}
    rows = []
    for name, model in models.items():
        errors = []
        for signs in product((-1, 1), repeat=3):
            table = generate_thermistor(rng, 12 + 2000, 0.03 * np.array(signs))
            new_model = model.retrain(table[:12])
            unseen_table = table[12:]
            errors.append(
                [
                    compute_rmse(model.predict(unseen_table), unseen_table["celsius"]),
                    compute_rmse(new_model.predict(unseen_table), unseen_table["celsius"]),
                    new_model.measures["cross_validated_error"],
                ]
            )
        before, after, stated = np.transpose(errors)
        rows.append(
            {
                "seed": seed,
                "pick": f"{name}, a law" if model.network.is_law else name,
                "synapses": model.synapses,
                "before": before.mean(),
                "after": after.mean(),
                "cross-validated": stated.mean(),
                "smallest cut": f"{1 - (after / before).max():.0%}",
            }
        )
    return rows


def call_without_warnings(function, *arguments):
    with warnings.catch_warnings(action="ignore"):
        return function(*arguments)


def run_cases(function, argument_lists):
    tasks = (delayed(call_without_warnings)(function, *arguments) for arguments in argument_lists)
    return Parallel(-1)(tasks)


def collect_rows(function, argument_lists):
    return pd.DataFrame(run_cases(function, argument_lists))


def main(arguments):
    generators = (generate_prices, generate_doses, generate_scores)
    constraint_cases = [(generate_table, seed) for generate_table in generators for seed in SEEDS]
    seed_cases = [(seed,) for seed in SEEDS]
    save_page(
        "jobs",
        "Retraining, constraints, counts and quantiles",
        "The recommended network of a default run, on generated tables, scored on new rows. "
        "LightGBM is the best of three tree sizes, with early stopping and a refit.",
        "## Retraining a thermistor's network",
        "RMSE in °C, as a mean over eight units whose three constants differ by ±3%. Each is "
        "retrained on 12 points at random temperatures.",
        pd.DataFrame(chain.from_iterable(run_cases(measure_retraining, seed_cases))),
        "## Monotonic constraints",
        f"RMSE divided by the noise, as a mean over {len(SEEDS)} tables of 2,000 rows each.",
        collect_rows(measure_constraints, constraint_cases).groupby("table", as_index=False).mean(),
        "## Claim frequencies",
        "The Poisson deviance, weighted by exposure, after training on 30,000 policies. The "
        "effect of age is nonlinear.",
        collect_rows(measure_claims, seed_cases),
        "## The 0.9 quantile",
        "4,000 rows, whose noise grows elevenfold with one column.",
        collect_rows(measure_quantile, seed_cases),
    )
