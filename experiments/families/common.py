"""Timing, table and plotting helpers for the family examples."""

import time

from joblib import cpu_count

import evowire
from experiments.bench.fronts import get_cpu_name
from experiments.output import create_figure, save_figure

HARDWARE_NOTE = (
    f"On {cpu_count()} cores of an {get_cpu_name()}. Seconds are the wall time of the whole call."
)


def run_timed_search(*data, **settings):
    """Return the run of `evowire.evolve(*data, **settings)` and its wall time in seconds."""
    start_time = time.perf_counter()
    run = evowire.evolve(*data, **settings)
    return run, time.perf_counter() - start_time


def summarize_run(dataset_name, run, seconds):
    """Return a table row with the size and holdout accuracy of two models of `run`.

    They are the best by test_error and the recommended one. `seconds` is the run's wall time.
    """
    row = {
        "data": dataset_name,
        "limit": run.settings.max_synapses,
        "seconds": round(seconds),
        "networks": run.state.evaluations,
    }
    best_model = run.pick(max_synapses=run.settings.max_synapses)
    for label, model in (("best", best_model), ("recommended", run.pick())):
        row[f"{label}: synapses"] = model.synapses
        row[f"{label}: accuracy"] = f"{model.measures['holdout_accuracy']:.1%}"
    return row


def plot_fronts(figure_name, runs):
    """Save a figure with the front and the recommended network's layers for each of `runs`."""
    figure = create_figure(13, 4 * len(runs))
    axes = figure.subplots(len(runs), 2, squeeze=False)
    for run, (front_ax, network_ax) in zip(runs, axes, strict=True):
        run.draw("pareto", front_ax)
        run.pick().draw(network_ax)
    save_figure(figure_name, figure)
