"""Iterative magnitude pruning with restarts, on evowire's compiled engine with Adam and BFGS.

Each restart samples its settings. In the second half of the time budget, 80% of restarts mutate
the best settings of some size cap. The best models are refitted on all rows after the deadline.
"""

import time
from itertools import pairwise

import numpy as np

import evowire
from experiments.bench.tasks import SIZE_CAPS, BestCandidates, find_largest_widths

PACKAGES = ("evowire",)
SEARCH_SPACE: dict[str, list] = {
    "activation": ["tanh", "gelu", "silu", "relu", "elu"],
    "second_width_ratio": [0, 0.3, 0.6],
    "initial_size": [220, 320, 480],
    "input_variant": [0, 1],
    "learning_rate": [0.003, 0.01, 0.03],
    "l1": [0, 1e-5, 1e-4],
    "l2": [1e-9, 1e-6, 1e-5, 1e-4, 1e-3],
    "steps": [500, 1500, 4000],
    "optimizer": ["adam", "bfgs"],
}


def warm_up():
    for optimizer in SEARCH_SPACE["optimizer"]:
        evowire.train(evowire.random_network(1, 1), [[0], [1]], [0, 1], optimizer=optimizer)


def _train_graph(graph, task, row_indices, settings, optimizer, step_multiplier=1.0):
    if optimizer == "adam":
        options = {
            "learning_rate": settings["learning_rate"],
            "l1": settings["l1"],
            "steps": int(settings["steps"] * step_multiplier),
            "decay": True,
            "batch_size": 64,
        }
    else:
        options = {"steps": settings["steps"] // 25}
    x = task.input_variants[settings["input_variant"]].x[row_indices]
    y = task.scaled_y[row_indices]
    return evowire.train(
        graph, x, y, optimizer=optimizer, l2=settings["l2"], task=task.task_type, **options
    ).network


def _build_dense_graph(task, settings, rng):
    input_count = task.input_variants[0].x.shape[1]
    size = settings["initial_size"]
    if task.output_count > 3:
        size = max(size, 16 * (input_count + task.output_count))
    hidden_widths = find_largest_widths(
        input_count, task.output_count, size, settings["second_width_ratio"]
    )
    matrices = tuple(
        np.zeros((fan_in + 1, fan_out), np.float32)
        for fan_in, fan_out in pairwise([input_count, *hidden_widths, task.output_count])
    )
    layers = (evowire.Layer(settings["activation"]),) * len(hidden_widths)
    return evowire.reset(evowire.Stack(layers, matrices), rng).to_graph()


def _prune_smallest_weights(graph):
    """Return `graph` without the 12% of its synapses that have the smallest absolute weights.

    Fewer are removed if the synapse count would otherwise skip one of `SIZE_CAPS`.
    """
    smaller_caps = [size_cap for size_cap in SIZE_CAPS if size_cap < graph.synapses]
    keep_count = max([int(0.88 * graph.synapses), *smaller_caps])
    return evowire.wire(graph, remove=np.argsort(np.abs(graph.weights))[:-keep_count])


def run_search(task, deadline):
    rng = np.random.default_rng(task.seed)
    best_candidates = BestCandidates()
    candidates_by_cap = best_candidates.candidates_by_cap
    train_indices, validation_indices = task.split_indices
    halfway_time = (time.monotonic() + deadline) / 2
    while time.monotonic() < deadline:
        settings = {
            name: choices[rng.integers(len(choices))] for name, choices in SEARCH_SPACE.items()
        }
        if candidates_by_cap and time.monotonic() > halfway_time and rng.random() < 0.8:
            _, best_settings = candidates_by_cap[rng.choice(list(candidates_by_cap))]
            for name in SEARCH_SPACE:
                if rng.random() >= 0.2:
                    settings[name] = best_settings[name]
        x_validation = task.input_variants[settings["input_variant"]].x[validation_indices]
        graph = _build_dense_graph(task, settings, rng)
        graph = _train_graph(graph, task, train_indices, settings, "adam", step_multiplier=3)
        while time.monotonic() < deadline and np.isfinite(graph.weights).all():
            predictions = task.decode_outputs(graph.predict(x_validation))
            validation_error = task.compute_validation_error(predictions)
            best_candidates.add_candidate(graph.synapses, validation_error, (graph, settings))
            if graph.synapses <= 0.6 * SIZE_CAPS[0]:
                break
            graph = _prune_smallest_weights(graph)
            graph = _train_graph(graph, task, train_indices, settings, settings["optimizer"])

    def refit_and_predict(candidate):
        graph, settings = candidate
        refit_settings = settings | {"learning_rate": settings["learning_rate"] / 3}
        graph = _train_graph(graph, task, slice(None), refit_settings, settings["optimizer"])
        x_holdout = task.input_variants[settings["input_variant"]].x_holdout
        return task.decode_outputs(graph.predict(x_holdout))

    return best_candidates.collect_predictions(refit_and_predict)
