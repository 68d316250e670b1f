"""Compare short runs on many datasets with Operon, LightGBM and SRBench."""

from itertools import chain, product

import numpy as np
import pandas as pd
from scipy.stats import ttest_1samp

from experiments.bench import fronts, tasks
from experiments.bench.fronts import EVOWIRE_METHOD
from experiments.output import RESULTS_DIRECTORY, save_page

BUDGET_SECONDS = 4.0
SPLIT_COUNT = 3
REPORTED_SIZE_LIMITS = ("12", "25", "50", "100", "250", "recommended")
# The noise of each physical law, as a fraction of the target's standard deviation.
NOISE_FRACTIONS = {"torque": 0.01, "damped": 0.02, "piston": 0.002, "otl": 0.002}


def run_all_methods(data_directory, dataset_groups):
    def run_method(method, dataset_names, budget_seconds=BUDGET_SECONDS):
        jobs = list(product([method], dataset_names, range(SPLIT_COUNT)))
        return fronts.run_jobs(jobs, data_directory, budget_seconds)

    all_datasets = list(chain.from_iterable(dataset_groups.values()))
    classification_datasets = tasks.list_pmlb_datasets(data_directory, "classification")
    regression_datasets = [name for name in all_datasets if name not in classification_datasets]
    return pd.concat(
        [
            run_method(EVOWIRE_METHOD, all_datasets),
            run_method("no evolution", all_datasets),
            run_method("LightGBM", all_datasets),
            # Operon gets more time, because evowire's teacher adds up to one second.
            run_method("Operon", regression_datasets, BUDGET_SECONDS + 2),
        ]
    )


def format_ratio(numerators, denominators):
    """Format the geometric mean over datasets of `numerators` / `denominators`.

    Both Series are indexed by (set, split), and entries missing from either are skipped. An
    asterisk marks p < 0.05 in Student's t-test of the datasets' mean log ratios against 0.
    """
    log_ratios = np.log(numerators / denominators).dropna().groupby("set").mean()
    text = f"{np.exp(log_ratios.mean()):.2f}"
    if len(log_ratios) > 1 and ttest_1samp(log_ratios, 0).pvalue < 0.05:
        text += "\\*"
    return text


def build_ratio_table(errors, dataset_groups):
    rows = []
    for peer in ("no evolution", "Operon", "LightGBM"):
        for group_name, dataset_names in dataset_groups.items():
            group_errors = errors.loc[list(dataset_names)]
            row = {"against": peer, "sets": group_name}
            for size_cap in REPORTED_SIZE_LIMITS:
                peer_cap = "any" if (peer, size_cap) == ("LightGBM", "recommended") else size_cap
                row[size_cap] = ""
                if (peer, peer_cap) in group_errors:
                    row[size_cap] = format_ratio(
                        group_errors[EVOWIRE_METHOD, size_cap], group_errors[peer, peer_cap]
                    )
            rows.append(row)
    return pd.DataFrame(rows)


def build_law_table(errors, target_stds):
    """Return each physical law's errors as multiples of its noise standard deviation."""
    rows = []
    for law_name, noise_fraction in NOISE_FRACTIONS.items():
        relative_errors = errors.loc[law_name].div(noise_fraction * target_stds[law_name], axis=0)
        geometric_means = np.exp(np.log(relative_errors).mean())
        row = {"law": law_name}
        for method in (EVOWIRE_METHOD, "Operon"):
            for size_cap in ("10", "25", "50"):
                row[f"{method}, {size_cap}"] = geometric_means[method, size_cap]
        rows.append(row)
    return pd.DataFrame(rows)


def build_srbench_table(errors, target_stds, data_directory):
    """Return the 8 best methods by the median over the datasets of each dataset's median R²."""
    published_scores = pd.read_csv(data_directory / "pmlb" / "srbench.csv")
    is_benchmarked = published_scores["dataset"].isin(target_stds.index.unique("set"))
    published_scores = published_scores[is_benchmarked]
    medians = published_scores.groupby("method")[["r2", "size", "seconds"]].median()
    dataset_names = list(published_scores["dataset"].unique())
    r2_scores = 1 - (errors[EVOWIRE_METHOD, "recommended"] / target_stds) ** 2
    evowire_scores = pd.DataFrame({"r2": r2_scores}).assign(
        size=errors[EVOWIRE_METHOD, "recommended size"], seconds=BUDGET_SECONDS
    )
    medians.loc[EVOWIRE_METHOD] = evowire_scores.loc[dataset_names].groupby("set").median().median()
    return medians.sort_values("r2", ascending=False).head(8).reset_index()


def main(arguments):
    data_directory = arguments.data
    pmlb_datasets = (
        *tasks.list_pmlb_datasets(data_directory, "regression"),
        *tasks.list_pmlb_datasets(data_directory, "classification"),
    )
    dataset_groups = {
        "PMLB": pmlb_datasets,
        "laws": tasks.list_pmlb_datasets(data_directory, "laws"),
        "UCI": tasks.REGRESSION_DATASETS,
    }
    results = run_all_methods(data_directory, dataset_groups)
    results.to_csv(RESULTS_DIRECTORY / "broad.csv", index=False, float_format="%.5g")
    errors = results.pivot_table("error", ["set", "split"], ["method", "cap"])
    target_stds = pd.Series(np.nan, errors.index)
    for dataset_name, split_index in errors.index:
        _, y_true = tasks.load_task(dataset_name, split_index, data_directory)
        target_stds[dataset_name, split_index] = y_true.std()
    pmlb_errors = errors.loc[list(pmlb_datasets)]
    overfit_count = (
        pmlb_errors[EVOWIRE_METHOD, "250"] > 1.03 * pmlb_errors[EVOWIRE_METHOD, "25"]
    ).sum()
    mean_seconds = results.groupby("method", sort=False)["seconds"].mean().round(1)
    seconds_text = ", ".join(f"{method} {seconds}" for method, seconds in mean_seconds.items())
    save_page(
        "broad",
        "Many tables, a few seconds each",
        f"{len(errors) // SPLIT_COUNT} sets and {SPLIT_COUNT} splits, on one core of an "
        f"{fronts.get_cpu_name()}. Mean CPU seconds of a run: {seconds_text}.",
        "## evowire's holdout error divided by another method's",
        "Columns are caps on the parameter count. Values are geometric means; below 1 is better. "
        "An asterisk marks p < 0.05 by Student's t over the sets. Against LightGBM, the last "
        "column is its model of any size. Operon has only the regressions.",
        build_ratio_table(errors, dataset_groups),
        "On PMLB the pick within 250 synapses is over 3% worse than that within 25 in "
        f"{overfit_count} of {len(pmlb_errors)} runs.",
        "## Physical laws: RMSE in multiples of the noise",
        build_law_table(errors, target_stds),
        "## Comparison with SRBench's published results",
        "Medians over the regression sets. The others had their own splits, tuning and machines, "
        "and their size counts nodes (La Cava et al. 2021).",
        build_srbench_table(errors, target_stds, data_directory),
    )
