"""Evolve convolutional networks on MNIST and GunPoint, and compare with Hyperband on MNIST."""

import pandas as pd

from experiments.families import hyperband
from experiments.families.common import HARDWARE_NOTE, plot_fronts, run_timed_search, summarize_run
from experiments.output import save_page


def main(data_directory):
    mnist_run, mnist_seconds = run_timed_search(data_directory / "images/mnist_5k.npz")
    gunpoint_run, gunpoint_seconds = run_timed_search(
        data_directory / "sequences/GunPoint.npz", family="convolutional", max_synapses=2600
    )
    plot_fronts("convolutional", [mnist_run, gunpoint_run])
    run_rows = [
        summarize_run("mnist_5k", mnist_run, mnist_seconds),
        summarize_run("GunPoint", gunpoint_run, gunpoint_seconds),
    ]
    tuner_result = hyperband.run_search(mnist_run, mnist_seconds)
    tuner_label = f"Hyperband's best of {tuner_result.trial_count} trials"
    tuner_size = tuner_result.synapse_count
    comparison_rows = [(tuner_label, tuner_size, f"{tuner_result.holdout_accuracy:.1%}")]
    for label, size_cap in (("as large", tuner_size), ("half as large", tuner_size // 2)):
        model = mnist_run.pick(max_synapses=size_cap)
        accuracy = model.measures["holdout_accuracy"]
        comparison_rows.append((f"evowire, at most {label}", model.synapses, f"{accuracy:.1%}"))
    save_page(
        "convolutional",
        "Convolutional networks",
        HARDWARE_NOTE,
        pd.DataFrame(run_rows),
        "Compared with KerasTuner on mnist_5k, with the same search space, limit, rows and time:",
        pd.DataFrame(comparison_rows, columns=["", "synapses", "accuracy"]),
        "![Fronts and layers](convolutional.png)",
    )
