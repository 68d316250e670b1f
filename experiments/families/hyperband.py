"""KerasTuner's Hyperband over evowire's convolutional search space.

It uses the same genes, size limit, augmentation, cosine schedule, oneDNN setting and refit. Each
core runs an independent tuner, and a promoted trial continues training its model.
"""

import contextlib
import os
import tempfile
import time
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from joblib import Parallel, cpu_count, delayed

from evowire.families import FAMILIES
from evowire.genomes.inheritance import initialize_layer_weights
from experiments.bench.fronts import SINGLE_THREAD_ENVIRONMENT

MAX_EPOCHS = 27
REFIT_EPOCHS = 5
BATCH_SIZE = 32


class TunerResult(NamedTuple):
    """The number of trials, and the scores of the best one."""

    validation_loss: float
    trial_count: int
    synapse_count: int
    holdout_accuracy: float


class TrialResult(NamedTuple):
    validation_loss: float
    network: Any
    model: Any
    weights: list[np.ndarray]


def run_search(run, budget_seconds):
    """Tune on the dataset of `run` for `budget_seconds`, with one tuner per core.

    Return the `TunerResult` with the lowest validation loss, with `trial_count` summed over tuners.
    """
    search_space = FAMILIES["convolutional"].build_search_space(run.settings, run.dataset)
    deadline = time.time() + budget_seconds
    with mock.patch.dict(os.environ, SINGLE_THREAD_ENVIRONMENT | {"TF_ENABLE_ONEDNN_OPTS": "1"}):
        results = Parallel(cpu_count())(
            delayed(_run_tuner)(search_space, run.dataset, deadline, seed)
            for seed in range(cpu_count())
        )
    return min(results)._replace(trial_count=sum(result.trial_count for result in results))


def _sample_genome(hyperparameters, search_space):
    """Return the genome of `search_space` that KerasTuner's `hyperparameters` select.

    The genes of blocks beyond the selected depth are also registered in `hyperparameters`.
    """
    genome = {}
    for section_name, section in search_space.sections.items():
        min_depth, max_depth = section.depth_range
        blocks = []
        for block_index in range(max_depth):
            block_name = f"{section_name}_{block_index}"
            block = {"name": block_name}
            for gene, choices in section.gene_choices.items():
                block[gene] = hyperparameters.Choice(f"{block_name}_{gene}", list(choices))
            blocks.append(block)
        genome[section_name] = blocks[: hyperparameters.Int(section_name, min_depth, max_depth)]
    return genome


def _train_model(network, model, rows, epoch_count, learning_rate, rng):
    import keras

    row_indices = np.concatenate([rng.permutation(len(rows)) for _ in range(epoch_count)])
    shuffled_rows = rows.select_rows(row_indices)
    x, y, _ = network.family.build_batch(network.genome, network.io_spec, shuffled_rows, rng)
    step_count = len(x) // BATCH_SIZE
    warmup_steps = step_count // 10
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, step_count - warmup_steps, 0.02, warmup_target=learning_rate, warmup_steps=warmup_steps
    )
    loss = keras.losses.CategoricalCrossentropy(from_logits=True)
    optimizer = keras.optimizers.Adam(schedule, global_clipnorm=5.0)
    model.compile(optimizer, loss, steps_per_execution=step_count, jit_compile=False)
    row_count = step_count * BATCH_SIZE
    model.fit(x[:row_count], y[:row_count], BATCH_SIZE, shuffle=False, verbose=0)


def _run_tuner(search_space, dataset, deadline, seed):
    import keras
    import keras_tuner

    rng = np.random.default_rng(seed)
    trial_results = {}
    validation_rows = dataset.test_rows

    class DeadlineTuner(keras_tuner.Hyperband):
        def run_trial(self, trial, **_):
            if time.time() > deadline:
                raise keras_tuner.errors.FatalError
            hyperparameters = trial.hyperparameters
            genome = _sample_genome(hyperparameters, search_space)
            network = search_space.narrow_to_size(genome, search_space.max_synapses)
            network = initialize_layer_weights(network, 1, rng)
            if network.synapses > search_space.max_synapses:
                return 1e9
            training_genes = network.genome["whole"][0]
            model = network.to_keras()
            for weight in model.trainable_weights:
                l2_penalty = training_genes["l2"] if weight.ndim > 1 else 0.0
                weight.regularizer = keras.regularizers.L2(l2_penalty)
            promoted_trial_id = hyperparameters.values.get("tuner/trial_id")
            if promoted_trial_id in trial_results:
                model = trial_results[promoted_trial_id].model
            epoch_count = hyperparameters["tuner/epochs"] - hyperparameters["tuner/initial_epoch"]
            learning_rate = training_genes["learning_rate"]
            _train_model(network, model, dataset.train_rows, epoch_count, learning_rate, rng)
            logits = model(validation_rows.x).numpy()
            loss = np.nan_to_num(validation_rows.compute_mean_loss(logits), nan=1e9)
            trial_results[trial.trial_id] = TrialResult(loss, network, model, model.get_weights())
            return loss

    declared_hyperparameters = keras_tuner.HyperParameters()
    _sample_genome(declared_hyperparameters, search_space)
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.suppress(keras_tuner.errors.FatalError),
    ):
        DeadlineTuner(
            max_epochs=MAX_EPOCHS,
            directory=directory,
            hyperband_iterations=100,
            hyperparameters=declared_hyperparameters,
            seed=seed + 1,
        ).search(verbose=0)
    best_trial = min(trial_results.values(), key=lambda result: result.validation_loss)
    validation_loss, network, model, weights = best_trial
    model.set_weights(weights)
    refit_rows = dataset.encode_rows(dataset.get_seen_indices())
    refit_learning_rate = network.genome["whole"][0]["learning_rate"] / 3
    _train_model(network, model, refit_rows, REFIT_EPOCHS, refit_learning_rate, rng)
    holdout_rows = dataset.holdout_rows
    is_correct = model(holdout_rows.x).numpy().argmax(axis=1) == holdout_rows.y.argmax(axis=1)
    accuracy = float(is_correct.mean())
    return TunerResult(validation_loss, len(trial_results), network.synapses, accuracy)
