"""evowire with its default settings. Unlike its peers, it must also refit before the deadline."""

import time

import evowire
from experiments.bench.tasks import ALL_SIZE_CAPS

PACKAGES = ("evowire",)
RESERVED_TIME_FRACTION = 0.12  # This is reserved for the teacher and the refit.


def warm_up():
    evowire.evolve("friedman", generations=1, population=2, jobs=1)


def run_search(task, deadline, **settings):
    search_seconds = (deadline - time.monotonic()) * (1 - RESERVED_TIME_FRACTION)
    return evolve_and_predict(task, time=search_seconds, **settings)


def evolve_and_predict(task, **settings):
    """Return the holdout predictions of a run with `settings` by size cap, and of its pick."""
    run = evowire.evolve(
        task.x,
        task.y,
        task=task.task_type,
        holdout=0,
        jobs=1,
        seed=task.seed,
        split_seed=task.seed,
        **settings,
    )
    min_synapses = run.front["synapses"].min()
    models: dict[int | str, evowire.Model] = {
        size_cap: run.pick(max_synapses=size_cap)
        for size_cap in ALL_SIZE_CAPS
        if min_synapses <= size_cap <= run.settings.max_synapses
    }
    models["recommended"] = run.pick()
    method_name = "predict_proba" if task.class_count else "predict"
    predictions_by_cap = {
        size_cap: getattr(model, method_name)(task.x_holdout) for size_cap, model in models.items()
    }
    return predictions_by_cap | {"recommended size": run.pick().synapses}
