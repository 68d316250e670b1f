"""Test evolved generators for mode collapse on a ring of eight Gaussians."""

import numpy as np
import pandas as pd

from experiments.families.common import HARDWARE_NOTE, run_timed_search
from experiments.output import create_figure, save_figure, save_page

MODE_STD = 0.05
SAMPLE_COUNT = 8000
MODE_ANGLES = np.arange(8) * np.pi / 4
MODE_CENTRES = 2 * np.c_[np.cos(MODE_ANGLES), np.sin(MODE_ANGLES)]


def main(data_directory):
    rng = np.random.default_rng(0)
    x = rng.choice(MODE_CENTRES, 4000) + MODE_STD * rng.normal(size=(4000, 2))
    run, seconds = run_timed_search(x, family="adversarial")
    rows = []
    for label, model in (("best", run.size_error_front[-1]), ("recommended", run.pick())):
        samples = model.sample(SAMPLE_COUNT).to_numpy()
        distances = np.linalg.norm(samples[:, None] - MODE_CENTRES, axis=2)
        mode_fractions = (distances < 3 * MODE_STD).mean(axis=0)
        rows.append(
            {
                "network": label,
                "synapses": model.synapses,
                "modes covered": int((mode_fractions >= 0.03).sum()),
                "minimum per mode": f"{mode_fractions.min():.1%}",
                "maximum per mode": f"{mode_fractions.max():.1%}",
                "on any mode": f"{mode_fractions.sum():.1%}",
            }
        )
    figure = create_figure(12, 5)
    front_ax, samples_ax = figure.subplots(1, 2)
    run.draw("pareto", front_ax)
    run.draw("predictions", samples_ax).set_aspect("equal")
    save_figure("adversarial", figure)
    save_page(
        "adversarial",
        "Adversarial networks",
        f"{HARDWARE_NOTE} One run of {seconds:.0f} s. A mode is covered if at least 3% of "
        f"{SAMPLE_COUNT:,} samples lie within three standard deviations of it; for real rows the "
        "fraction is 12.4%.",
        pd.DataFrame(rows),
        "![The front and samples](adversarial.png)",
    )
