"""Classify MUTAG molecules by mutagenicity, on five splits in about ten minutes in total."""

import numpy as np
import pandas as pd

from experiments.families.common import HARDWARE_NOTE, plot_fronts, run_timed_search, summarize_run
from experiments.output import save_page


def compute_mean_accuracy(runs, **pick_options):
    return np.mean([run.pick(**pick_options).measures["holdout_accuracy"] for run in runs])


def main(data_directory):
    runs = []
    rows = []
    for split_index in range(5):
        run, seconds = run_timed_search(
            data_directory / "graphs/MUTAG", time=80, holdout=0.2, split_seed=split_index
        )
        runs.append(run)
        rows.append(summarize_run(f"MUTAG, split {split_index}", run, seconds))
    plot_fronts("graph", runs[:1])
    save_page(
        "graph",
        "Graph networks",
        HARDWARE_NOTE,
        pd.DataFrame(rows),
        f"Mean accuracy, on about {len(runs[0].dataset.holdout_indices)} holdout graphs per split: "
        f"{compute_mean_accuracy(runs, max_synapses=1000):.1%} for the best network and "
        f"{compute_mean_accuracy(runs):.1%} for the recommended one.",
        "![The first split](graph.png)",
    )
