"""Finding a model of a front by a bound on its error, or by limits on its size and costs."""

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from evowire.data.dataset import Dataset
from evowire.data.schema import Schema
from evowire.errors import InputError, build_unknown_name_error
from evowire.evaluation.model_selection import SELECTION_SCORE, select_best_candidate
from evowire.evaluation.results import estimate_integer_costs
from evowire.integer.calibration import CalibrationSet
from evowire.runs.model import Model
from evowire.search.state import State


def find_smallest_within_error(
    models: Sequence[Model], max_error: float | Mapping[str, float]
) -> int:
    """Return the id of the first of `models` whose test errors are at most `max_error`."""
    bounds = _resolve_error_bounds(models[0].schema, max_error)
    for model in models:
        if all(model.front_row[name] <= bound for name, bound in bounds.items()):
            return model.id
    constraints = []
    for name, bound in bounds.items():
        min_error = min(model.front_row[name] for model in models)
        constraints.append(f"a {name} within {bound:g}; the lowest is {min_error:.4g}")
    raise InputError(f"No network on the front has {' and '.join(constraints)}.")


def _resolve_error_bounds(
    schema: Schema, max_error: float | Mapping[str, float]
) -> dict[str, float]:
    """Return the bounds of `max_error` by front.csv column name."""
    if not isinstance(max_error, Mapping):
        return {"test_error": max_error}
    target_names = [target.name for target in schema.targets]
    bounds = {}
    for name, bound in max_error.items():
        if name not in target_names or schema.task != "regression":
            valid_names = [] if schema.classes else target_names
            raise build_unknown_name_error("numeric target", name, valid_names or ["none"])
        column_name = f"test_error_{name}" if len(target_names) > 1 else "test_error"
        bounds[column_name] = bound
    return bounds


def find_best_within_limits(
    models: Sequence[Model], state: State, limits: dict[str, int], tolerance: float | None
) -> int:
    """Return the id that `select_best_candidate` selects among the `models` within `limits`.

    `limits` maps front.csv column names to inclusive maxima. Raise InputError if no model meets
    them.
    """
    feasible_models = [
        model
        for model in models
        if all(model.front_row.get(name, np.nan) <= limit for name, limit in limits.items())
    ]
    if feasible_models:
        return _select_best_id(feasible_models, state, tolerance)
    constraints = []
    for name, limit in limits.items():
        min_size = np.nanmin([model.front_row.get(name, np.nan) for model in models])
        constraints.append(f"at most {limit} {name}; the smallest has {min_size:.0f}")
    raise InputError(f"No network on the front has {' and '.join(constraints)}.")


def _select_best_id(models: Sequence[Model], state: State, tolerance: float | None) -> int:
    selection_scores = {
        model.id: model.measures[SELECTION_SCORE]
        for model in models
        if SELECTION_SCORE in model.measures
    }
    candidates = [model.candidate for model in models]
    return select_best_candidate(candidates, state, tolerance, selection_scores).id


def list_picks_by_limit(
    models: Sequence[Model], state: State, size_name: str
) -> list[tuple[float, int]]:
    """Return (limit, id) for each limit on `size_name` at which the pick changes, ascending.

    Each id is what `find_best_within_limits` returns from that limit up to the next one.
    """
    sizes = np.array([model.front_row.get(size_name, np.nan) for model in models], float)
    picks: list[tuple[float, int]] = []
    for limit in np.unique(sizes[np.isfinite(sizes)]).tolist():
        model_id = _select_best_id(list(compress(models, sizes <= limit)), state, None)
        if not picks or picks[-1][1] != model_id:
            picks.append((limit, model_id))
    return picks


def fill_integer_costs(models: Sequence[Model], dataset: Dataset, limits: dict[str, int]) -> None:
    """Estimate the costs of those `models` that lack one and might be within `limits`.

    A run's stored costs omit a decision threshold, so a model with one always gets new costs.
    """
    # A synapse takes at least one byte of flash and one instruction, but may take no RAM.
    max_synapses = min(limits.get(name, np.inf) for name in ("synapses", "flash", "instructions"))
    incomplete_models = [
        model
        for model in models
        if model.synapses <= max_synapses
        and (model.schema.threshold or np.isnan(model.measures.get("ram", np.nan)))
    ]
    if not incomplete_models:
        return
    from joblib import cpu_count

    from evowire.parallel.fork_pool import open_fork_pool

    calibration_set = CalibrationSet.from_dataset(dataset.schema, dataset)

    def estimate_costs(index: int) -> dict[str, float]:
        model = incomplete_models[index]
        if model.schema.threshold:
            own_set = CalibrationSet.from_dataset(model.schema, dataset)
            return estimate_integer_costs(model.network, dataset, own_set)
        return estimate_integer_costs(model.network, dataset, calibration_set)

    with open_fork_pool(cpu_count()) as parallel_map:
        all_costs = parallel_map(estimate_costs, range(len(incomplete_models)))
    for model, costs in zip(incomplete_models, all_costs, strict=True):
        model.measures.update(costs)
