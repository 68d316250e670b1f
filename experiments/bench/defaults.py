"""Compare default runs on large tables with tuned LightGBM of any size."""

from itertools import product

import numpy as np
import pandas as pd

from experiments.bench import fronts, tasks
from experiments.output import RESULTS_DIRECTORY, save_page

DEFAULT_METHOD = "evowire, default"
SPLIT_COUNT = 3
MIN_ROWS = 4001


def list_large_datasets(data_directory):
    names = ["kin8nm", "power-plant"]
    for category in ("classification", "regression"):
        for name in tasks.list_pmlb_datasets(data_directory, category):
            if len(pd.read_csv(data_directory / "pmlb" / category / f"{name}.tsv.gz")) >= MIN_ROWS:
                names.append(name)
    return names


def build_comparison_table(results):
    """Return geometric means over the splits for each table, and a row of their means."""
    errors = results.pivot_table("error", ["set", "split"], ["method", "cap"])
    seconds = results.pivot_table("seconds", ["set", "split"], "method")
    columns = {
        "error / LightGBM's": errors[DEFAULT_METHOD, "recommended"] / errors["LightGBM", "any"],
        "synapses": errors[DEFAULT_METHOD, "recommended size"],
        "LightGBM's numbers": errors["LightGBM", "any size"],
        "CPU seconds": seconds[DEFAULT_METHOD],
        "LightGBM's CPU seconds": seconds["LightGBM"],
    }
    log_means = np.log(pd.DataFrame(columns)).groupby("set").mean()
    log_means.loc["geometric mean"] = log_means.mean()
    return np.exp(log_means).reset_index()


def main(arguments):
    dataset_names = list_large_datasets(arguments.data)
    jobs = list(product(["LightGBM", DEFAULT_METHOD], dataset_names, range(SPLIT_COUNT)))
    results = fronts.run_jobs(jobs, arguments.data, 0.0)
    results.to_csv(RESULTS_DIRECTORY / "defaults.csv", index=False, float_format="%.5g")
    save_page(
        "defaults",
        "Default runs on large tables",
        f"The recommended network against tuned LightGBM of any size, on {SPLIT_COUNT} splits of "
        f"each table and one core of an {fronts.get_cpu_name()}. Values are geometric means, and "
        "errors are on unseen rows. CPU seconds cover the whole call, with evowire's teacher and "
        "refit, and LightGBM's tuning.",
        build_comparison_table(results),
    )
