"""Evolve recurrent classifiers for daily power demand and wrist motion sequences."""

import pandas as pd

from experiments.families.common import HARDWARE_NOTE, plot_fronts, run_timed_search, summarize_run
from experiments.output import save_page


def main(data_directory):
    runs = []
    rows = []
    for dataset_name, max_synapses in (("ItalyPowerDemand", 500), ("BasicMotions", None)):
        path = data_directory / f"sequences/{dataset_name}.npz"
        run, seconds = run_timed_search(path, family="recurrent", max_synapses=max_synapses)
        runs.append(run)
        rows.append(summarize_run(dataset_name, run, seconds))
    plot_fronts("recurrent", runs)
    table = pd.DataFrame(rows)
    save_page("recurrent", "Recurrent networks", HARDWARE_NOTE, table, "![Fronts](recurrent.png)")
