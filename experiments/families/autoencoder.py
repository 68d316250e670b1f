"""Compare autoencoders with PCA on scikit-learn's digits, at code sizes 2 and 4."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

from experiments.families.common import HARDWARE_NOTE, run_timed_search
from experiments.output import create_figure, save_figure, save_page


def main(data_directory):
    x, labels = load_digits(return_X_y=True)
    run, seconds = run_timed_search(x, family="autoencoder")
    x_train = x[run.dataset.get_seen_indices()]
    x_holdout = x[run.dataset.holdout_indices]
    rows = []
    images_by_label = {"actual": x_holdout}
    for code_size in (2, 4):
        pca = PCA(code_size).fit(x_train)
        model = run.pick(max_code=code_size)
        reconstructions = {
            "PCA": pca.inverse_transform(pca.transform(x_holdout)),
            "evowire": model.predict(x_holdout),
        }
        row = {"code size": code_size}
        for method, reconstruction in reconstructions.items():
            row[method] = np.sqrt(np.mean((reconstruction - x_holdout) ** 2))
            images_by_label[f"{method}, {code_size}"] = reconstruction
        error_reduction = 1 - row["evowire"] / row["PCA"]
        rows.append(row | {"lower by": f"{error_reduction:.1%}", "synapses": model.synapses})

    figure = create_figure(12, 5)
    image_ax, code_ax = figure.subplots(1, 2)
    image_grid = np.vstack(
        [np.hstack(list(images[:10].reshape(-1, 8, 8))) for images in images_by_label.values()]
    )
    image_ax.imshow(image_grid, cmap="gray_r", vmin=0, vmax=16)
    image_ax.set(
        xticks=[], yticks=8 * np.arange(5) + 3.5, yticklabels=images_by_label, title="Unseen digits"
    )
    codes = run.pick(max_code=2).encoder.predict(x)
    scatter = code_ax.scatter(*codes.T, 8, labels, cmap="tab10")
    code_ax.legend(*scatter.legend_elements(), ncols=2)
    code_ax.set(title="The code of size 2, learnt without labels", xlabel="code_1", ylabel="code_2")
    save_figure("autoencoder", figure)
    save_page(
        "autoencoder",
        "Autoencoders",
        f"{HARDWARE_NOTE} One run of {seconds:.0f} s; RMSE in grey levels, on {len(x_holdout)} "
        "holdout digits.",
        pd.DataFrame(rows),
        "![Digits and their codes](autoencoder.png)",
    )
