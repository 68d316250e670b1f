"""Measure classification accuracy, overfitting, and the coverage of prediction intervals."""

from itertools import product

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn import datasets
from sklearn.model_selection import StratifiedKFold

import evowire
from experiments.bench import tasks
from experiments.output import save_page

FOLD_COUNT = 3
SIZE_CAPS_BY_DATASET = {"wine": 30, "breast_cancer": 30, "digits": 600}
# Lakshminarayanan, Pritzel and Blundell 2017, table 1.
DEEP_ENSEMBLES_NLL = dict(
    zip(tasks.REGRESSION_DATASETS, (1.18, 1.38, 3.06, 0.94, -1.20, 2.79, -5.63), strict=True)
)


def map_in_parallel(function, argument_tuples):
    return Parallel(-1)(delayed(function)(*arguments) for arguments in argument_tuples)


def measure_fold_accuracy(dataset_name, fold_index):
    x, y = getattr(datasets, f"load_{dataset_name}")(return_X_y=True)
    folds = list(StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0).split(x, y))
    train_indices, holdout_indices = folds[fold_index]
    classifier = evowire.EvoWireClassifier(jobs=1).fit(x[train_indices], y[train_indices])
    size_cap = SIZE_CAPS_BY_DATASET[dataset_name]
    row = {"set": f"{dataset_name} ({size_cap} synapses)"}
    for label, model in (
        ("within the limit", classifier.pick(max_synapses=size_cap)),
        ("recommended", classifier.pick()),
    ):
        is_correct = model.predict(x[holdout_indices]) == y[holdout_indices]
        row[f"accuracy (%), {label}"] = 100 * np.mean(is_correct)
        row[f"synapses, {label}"] = model.synapses
    return row


def build_accuracy_table():
    rows = map_in_parallel(measure_fold_accuracy, product(SIZE_CAPS_BY_DATASET, range(FOLD_COUNT)))
    return pd.DataFrame(rows).groupby("set", sort=False).mean().reset_index()


def compare_time_budgets(data_directory, dataset_name, split_index):
    """Return the squared holdout residuals after a search of 30 s, and after one of 180 s."""
    task, y_true = tasks.load_task(dataset_name, split_index, data_directory)
    runs = [
        evowire.evolve(task.x, task.y, time=seconds, holdout=0, jobs=1, seed=split_index)
        for seconds in (30, 180)
    ]
    return [(run.predict(task.x_holdout) - y_true) ** 2 for run in runs]


def build_time_budget_table(data_directory):
    dataset_names = ("concrete", "wine-quality-red")
    jobs = [(data_directory, dataset_name, 0) for dataset_name in dataset_names]
    results = map_in_parallel(compare_time_budgets, jobs)
    rows = []
    for dataset_name, squared_residuals in zip(dataset_names, results, strict=True):
        short_run_losses, long_run_losses = squared_residuals
        differences = long_run_losses - short_run_losses
        z_score = differences.mean() / differences.std() * len(differences) ** 0.5
        rows.append(
            {
                "set": dataset_name,
                "RMSE after 30 s": short_run_losses.mean() ** 0.5,
                "after 3 minutes": long_run_losses.mean() ** 0.5,
                "increase in paired standard errors": round(z_score, 1),
            }
        )
    return pd.DataFrame(rows)


def measure_noise_fit(row_count, seed):
    """Fit `row_count` rows of noise; return a table row with the RMSE ratio to a mean predictor."""
    table = np.random.default_rng(seed).normal(size=(row_count + 5000, 9))
    x, y = np.split(table, [8], axis=1)
    model = evowire.evolve(x[:row_count], y[:row_count], jobs=1).pick()
    y_true = y[row_count:, 0]
    model_error = tasks.compute_error(model.predict(x[row_count:]), y_true)
    baseline_error = tasks.compute_error(np.full(5000, y[:row_count].mean()), y_true)
    return {
        "rows": row_count,
        "recommended synapses": model.synapses,
        "RMSE / that of the mean": f"{model_error / baseline_error:.3f}",
    }


def score_intervals(data_directory, dataset_name, split_index, max_row_count=None):
    """Return each holdout row's 90% interval coverage, negative log-likelihood and width ratio.

    The ratio is the interval's width after adding twice its training range to each input, divided
    by its original width. The search uses at most `max_row_count` rows.
    """
    task, y_true = tasks.load_task(dataset_name, split_index, data_directory)
    row_indices = np.random.default_rng(split_index).permutation(len(task.y))[:max_row_count]
    run = evowire.evolve(
        task.x[row_indices],
        task.y[row_indices],
        generations=20,
        jobs=1,
        seed=split_index,
        split_seed=split_index,
    )
    intervals = run.predict_table(task.x_holdout, 0.9)
    shifted_intervals = run.predict_table(task.x_holdout + 2 * np.ptp(task.x, axis=0), 0.9)
    widths = intervals["y_high"] - intervals["y_low"]
    shifted_widths = shifted_intervals["y_high"] - shifted_intervals["y_low"]
    raw_inputs = run.pick().read(task.x_holdout)
    predicted_std = run.get_uncertainty_estimator().predict_standard_deviation(raw_inputs)[:, 0]
    z_scores = (intervals["y"] - y_true) / predicted_std
    return pd.DataFrame(
        {
            "set": f"{dataset_name}, {max_row_count} rows" if max_row_count else dataset_name,
            "is_covered": (intervals["y_low"] <= y_true) & (y_true <= intervals["y_high"]),
            "NLL": np.log(2 * np.pi * predicted_std**2) / 2 + z_scores**2 / 2,
            "width_ratio": shifted_widths / widths,
            "calibration_count": len(run.dataset.holdout_indices),
        }
    )


def summarize_interval_scores(label, scores):
    # The scored rows and the five splits' calibration rows both contribute sampling error.
    variance = 0.09 / len(scores) + 0.09 / (5 * scores["calibration_count"].mean())
    return {
        "set": label,
        "coverage": f"{scores['is_covered'].mean():.1%}",
        "standard error": f"{np.sqrt(variance):.1%}",
        "NLL": scores["NLL"].mean(),
        "Deep Ensembles NLL": DEEP_ENSEMBLES_NLL.get(label, np.nan),
        "minimum width ratio, at least one input range outside": scores["width_ratio"].min(),
    }


def build_interval_table(data_directory):
    jobs = [
        *product([data_directory], tasks.REGRESSION_DATASETS, range(5)),
        *product([data_directory], ["concrete"], range(5), [150]),
    ]
    scores = pd.concat(map_in_parallel(score_intervals, jobs))
    rows = [
        summarize_interval_scores(label, dataset_scores)
        for label, dataset_scores in scores.groupby("set", sort=False)
    ]
    pooled_scores = scores[scores["set"].isin(tasks.REGRESSION_DATASETS)]
    pooled_row = summarize_interval_scores("the seven sets pooled", pooled_scores)
    rows.append(pooled_row | {"standard error": "", "NLL": np.nan})
    return pd.DataFrame(rows)


def write_accuracy_page():
    description = f"Default estimators, {FOLD_COUNT}-fold cross-validation."
    save_page("accuracy", "Classification", description, build_accuracy_table())


def write_overfitting_page(data_directory):
    save_page(
        "overfitting",
        "More time, and pure noise",
        "The recommended network on the holdout rows of the first split, on one core.",
        build_time_budget_table(data_directory),
        "A default run on a target of pure noise, scored on 5,000 new rows:",
        pd.DataFrame(map_in_parallel(measure_noise_fit, [(200, 0), (1000, 1)])),
    )


def write_intervals_page(data_directory):
    save_page(
        "intervals",
        "90% intervals",
        "The recommended network after 20 generations, on the unseen rows of 5 splits. Deep "
        "Ensembles' figures are published ones, on 20 splits.",
        build_interval_table(data_directory),
    )


def main(arguments):
    write_accuracy_page()
    write_overfitting_page(arguments.data)
    write_intervals_page(arguments.data)
