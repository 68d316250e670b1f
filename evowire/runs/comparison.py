"""Comparison of the fronts of several runs. Runs that differ only in seed give a median front."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from evowire.errors import InputError
from evowire.plots.summary import MedianFront
from evowire.runs.run import Run, load

if TYPE_CHECKING:
    import pandas as pd

_SEED_SETTINGS = {"seed", "split_seed"}
_EXECUTION_SETTINGS = {"jobs", "dask", "tensorboard"}  # These do not change a result.


def compare(runs: Sequence[Run | str | Path], ax: Any = None, names: Sequence[str] = ()) -> Any:
    """Plot the fronts of `runs` (`Run` objects or run directories) on `ax`, and return the axes.

    Runs that differ only in their seeds are drawn as their median, with a band between the
    quartiles. `names` has a legend label for each run, and then runs of one name form a median
    instead. Raise InputError if the runs differ in target or error metric.
    """
    from evowire.plots.fronts import plot_comparison

    loaded_runs = _load_comparable_runs(runs)
    return plot_comparison(_compute_median_fronts(loaded_runs, names), loaded_runs[0].schema, ax)


def tabulate_fronts(runs: Sequence[Run | str | Path], names: Sequence[str] = ()) -> pd.DataFrame:
    """Return the values that `compare` plots, with a row for each name and size limit."""
    import pandas as pd

    tables = [
        pd.DataFrame(
            {
                "name": front.name,
                "runs": front.run_count,
                "error": front.error_name,
                "max_synapses": front.size_limits,
                "median": front.medians,
                "lower_quartile": front.lower_quartiles,
                "upper_quartile": front.upper_quartiles,
            }
        )
        for front in _compute_median_fronts(_load_comparable_runs(runs), names)
    ]
    return pd.concat(tables, ignore_index=True)


def _load_comparable_runs(runs: Sequence[Run | str | Path]) -> list[Run]:
    loaded_runs = [run if isinstance(run, Run) else load(run) for run in runs]
    tasks = [(run.schema.error_name, run.schema.output_description) for run in loaded_runs]
    if len(set(tasks)) != 1:
        descriptions = "; ".join(f"{error_name} of {target}" for error_name, target in tasks)
        raise InputError(
            f"Runs can be compared only on one target and error, and these have: {descriptions}."
        )
    return loaded_runs


def _name_seed_groups(runs: Sequence[Run]) -> list[str]:
    """Return a label for each of `runs`, which is shared by those that differ only in seed."""
    labels_by_group: dict[tuple[str, int], str] = {}
    repeat_counts: Counter[tuple[Any, ...]] = Counter()
    labels = []
    for index, run in enumerate(runs):
        settings = run.settings.model_dump_json(exclude=_SEED_SETTINGS | _EXECUTION_SETTINGS)
        column_names = [column.name for column in run.schema.columns]
        setup = repr((run.source_name, column_names, settings))
        # A second run with the same seeds must have had other data, or is no new sample.
        seeded_setup = (setup, run.settings.seed, run.settings.split_seed)
        repeat_counts[seeded_setup] += 1
        label = str(run.path or "")
        if not label or label in labels:
            label = f"run {index + 1}"
        labels.append(labels_by_group.setdefault((setup, repeat_counts[seeded_setup]), label))
    return labels


def _compute_median_fronts(runs: Sequence[Run], names: Sequence[str]) -> list[MedianFront]:
    if names and len(names) != len(runs):
        raise InputError(f"names has {len(names)} labels for {len(runs)} runs.")
    has_holdout = all(run.pick().holdout_error is not None for run in runs)
    error_name = "holdout_error" if has_holdout else "test_error"
    runs_by_name: dict[str, list[Run]] = {}
    for name, run in zip(names or _name_seed_groups(runs), runs, strict=True):
        runs_by_name.setdefault(name, []).append(run)
    return [_compute_median_front(name, group, error_name) for name, group in runs_by_name.items()]


def _compute_median_front(name: str, runs: Sequence[Run], error_name: str) -> MedianFront:
    """Return the quartiles over `runs` of `error_name`, at each size limit that all can meet.

    A run's error at a limit is that of its network with the lowest test error within the limit.
    """
    fronts = [run.size_error_front for run in runs]
    sizes_by_run = [[model.synapses for model in front] for front in fronts]
    size_limits = np.unique(np.concatenate(sizes_by_run))
    size_limits = size_limits[size_limits >= max(map(min, sizes_by_run))]
    errors_by_run = []
    for front, sizes in zip(fronts, sizes_by_run, strict=True):
        errors = np.array([getattr(model, error_name) for model in front])
        errors_by_run.append(errors[np.searchsorted(sizes, size_limits, "right") - 1])
    lower, median, upper = np.quantile(errors_by_run, [0.25, 0.5, 0.75], axis=0)
    picks = [(run.pick().synapses, getattr(run.pick(), error_name)) for run in runs]
    return MedianFront(name, error_name, size_limits, median, lower, upper, np.array(picks))
