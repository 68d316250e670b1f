"""Convergence of a search: significant improvements and the early stopping criterion."""

import numpy as np

from evowire.data.dataset import Dataset
from evowire.data.layouts import ForecastLayout
from evowire.search.objectives import TEST_LOSS
from evowire.search.state import State
from evowire.settings import Settings

# A forecast's test rows are autocorrelated, and represent the future less well than a random sample
# would. Their effective count is the row count divided by this.
_FORECAST_DESIGN_EFFECT = 3
# An error below this times the tolerance times the error of a constant prediction is negligible,
# even relative to an error near 0.
_NEGLIGIBLE_ERROR_FRACTION = 0.1
_TRACKED_SIZE_FRACTIONS = (0.05, 0.1, 0.2, 0.5, 1.0)
# The improvement that selection bias alone causes when the search length doubles, in units of the
# mean loss of one test row.
_SELECTION_BIAS_ROWS = 6.0
_MIN_GENERATIONS = 60  # A new topology can take dozens of generations to appear.
_MIN_LAW_GENERATIONS = 25  # After a law is found, only smaller and worse networks remain to find.
_MAX_EXACT_LOSS = 1e-10  # on a standardized target
_MAX_CONFIRMING_ROW_SENSITIVITY = 1e-3  # This is 500 test rows.


def compute_row_sensitivity(dataset: Dataset) -> float:
    """Return the relative change in test error if one average test row's loss doubles.

    This is 1 / (effective test row count * `loss.power`).
    """
    effective_row_count: float = len(dataset.test_rows)
    if isinstance(dataset.schema.layout, ForecastLayout):
        effective_row_count /= _FORECAST_DESIGN_EFFECT
    if dataset.schema.has_log_link:
        # A parameter fits away the dispersion, which for rare events exceeds a row's deviance.
        rows = dataset.train_rows
        dispersion = np.average(((rows.y - 1) ** 2).mean(axis=1), weights=rows.weights)
        effective_row_count /= max(dispersion / rows.compute_mean_loss(0 * rows.y), 1.0)
    return float(1 / effective_row_count / dataset.schema.loss.power)


def compute_negligible_error(state: State, tolerance: float) -> float:
    """Return _NEGLIGIBLE_ERROR_FRACTION * `tolerance` * the error of a constant prediction."""
    return _NEGLIGIBLE_ERROR_FRACTION * tolerance * state.constant_error


def list_tracked_sizes(settings: Settings) -> list[int]:
    """Return _TRACKED_SIZE_FRACTIONS of the limit for grown networks, ascending and at least 1."""
    size_limit = settings.max_grown_synapses or settings.max_synapses or 0
    return sorted({max(int(fraction * size_limit), 1) for fraction in _TRACKED_SIZE_FRACTIONS})


def compute_progress_curves(state: State, settings: Settings) -> dict[int, list[tuple[int, float]]]:
    """Return (generation, lowest test error) points, keyed by each tracked synapse limit.

    A curve has one point for each improvement, and a last point at the current generation.
    """
    entries = sorted((generation, error, size) for generation, size, error in state.front_history)
    curves: dict[int, list[tuple[int, float]]] = {}
    size_limits = list_tracked_sizes(settings)
    if state.student_generation and settings.max_synapses:
        size_limits.append(settings.max_synapses)
    for size_limit in size_limits:
        curve = []
        lowest_error = np.inf
        for generation, error, size in entries:
            if size <= size_limit and error < lowest_error:
                curve.append((generation, error))
                lowest_error = error
        if curve:
            curves[size_limit] = [*curve, (state.generation, lowest_error)]
    return curves


def compute_recent_improvement(state: State, settings: Settings) -> tuple[float, int]:
    """Return the improvement in the second half of the search, and that half's generation count.

    The improvement is the largest relative decrease of the penalized error at any tracked size,
    minus the decrease that selection bias alone would cause. It is at least 0.
    """
    generation_count = max(state.generation // 2, 1)
    generations, sizes, errors = np.transpose(state.front_history)
    penalized_errors = state.compute_penalized_error(
        sizes, errors + compute_negligible_error(state, settings.tolerance)
    )
    error_ratios = []
    for size_limit in list_tracked_sizes(settings):
        size_mask = sizes <= size_limit
        first_half_mask = size_mask & (generations <= state.generation - generation_count)
        if first_half_mask.any():
            error_ratios.append(
                penalized_errors[size_mask].min() / penalized_errors[first_half_mask].min()
            )
    decrease = 1 - float(min(error_ratios, default=0.0))
    return max(decrease - _SELECTION_BIAS_ROWS * state.row_sensitivity, 0.0), generation_count


def is_improving(state: State, settings: Settings) -> bool:
    """Return whether the recent improvement exceeds `settings.tolerance`."""
    improvement, _ = compute_recent_improvement(state, settings)
    return improvement > settings.tolerance


def has_exact_law(state: State) -> bool:
    law = state.find_best_law(state.front)
    return law is not None and law.scores[TEST_LOSS] < _MAX_EXACT_LOSS


def has_confirmed_law(state: State) -> bool:
    """Return whether the front's law is exact, or as good as every network and as the teacher."""
    is_teacher_matched = state.student_generation == 0 and state.find_best_law(state.front)
    has_many_rows = state.row_sensitivity < _MAX_CONFIRMING_ROW_SENSITIVITY
    return has_exact_law(state) or bool(is_teacher_matched and has_many_rows)


def should_stop_early(state: State, settings: Settings) -> bool:
    """Return whether `settings.early_stop` is set and `is_improving` is false at `state`.

    The result is False before _MIN_GENERATIONS, unless `has_confirmed_law`. It never depends on
    elapsed time.
    """
    if (
        settings.early_stop
        and state.generation >= _MIN_LAW_GENERATIONS
        and has_confirmed_law(state)
    ):
        return True
    is_eligible = settings.early_stop and state.generation >= _MIN_GENERATIONS
    return is_eligible and not is_improving(state, settings)


def describe_convergence(state: State, settings: Settings) -> str:
    """Return a message that says why the search ended and whether a longer one would help."""
    improvement, generation_count = compute_recent_improvement(state, settings)
    stopped_early = should_stop_early(state, settings) and state.generation < (
        settings.generations or 0
    )
    outcome = "ended early" if stopped_early else "used its budget"
    if has_confirmed_law(state):
        return (
            f"The search {outcome}. Its law leaves only noise, so a longer one is unlikely to help."
        )
    if state.generation < _MIN_GENERATIONS / 6:
        return f"The search {outcome} after so few generations that a longer one would likely help."
    advice = "within the tolerance, so a longer one is unlikely to help"
    if is_improving(state, settings):
        advice = "more than the tolerance, so a longer one would likely help"
    return (
        f"The search {outcome}. In the last {generation_count} generations, its test errors fell "
        f"by up to {improvement:.1%} beyond selection bias. That is {advice}."
    )
