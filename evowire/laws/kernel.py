"""Numba kernels that evaluate, differentiate and fit a law in float64.

A law is a `Tape` of nodes, each a product of powers or a function of a weighted sum. Every edge has
one parameter: an exponent or a coefficient. Arrays of node values have the variables first.
"""

from typing import NamedTuple

import numpy as np

from evowire.laws.constants import FREE_CONSTANT_LENGTH
from evowire.laws.terms import FUNCTIONS, TERM_LENGTH, VARIABLE_LENGTH
from evowire.training.compiled.jit import compile_inline_function, compile_kernel
from evowire.training.compiled.lapack import factorize_cholesky

PRODUCT = -1  # The kind of any other node is its index in `FUNCTIONS`.
IDENTITY, _EXP, _SIN, _COS, _LOG, _TANH, _ASIN = range(len(FUNCTIONS))
_TINY = 1e-300
_PASS_OVERHEAD_ROWS = 100
# The weighted targets have a mean square of 1. Below this loss, only rounding errors remain.
MIN_LOSS = 1e-18
_INITIAL_DAMPING = 1e-3
_MIN_DAMPING = 1e-12
_MAX_DAMPING = 1e4
_MAX_FAILED_SNAPS = 3  # More fail only in an ill-conditioned approximation, which is no law.
_MAGNITUDE_LENGTH = 3.0  # the nats for a free coefficient's sign and order of magnitude
_REFIT_STEPS = 6  # after a snap that the linear update of the other parameters does not absorb


class Tape(NamedTuple):
    kinds: np.ndarray  # shape (nodes,). The last node is the law's value.
    edge_offsets: np.ndarray  # shape (nodes + 1,)
    sources: np.ndarray  # shape (edges,): indices into the variables and nodes
    # For an exponent, the edge that holds its term's coefficient. For a coefficient, -1.
    coefficient_edges: np.ndarray


class Sample(NamedTuple):
    x: np.ndarray  # shape (variables, rows)
    log_x: np.ndarray  # of the absolute values
    mean_log_x: np.ndarray  # shape (variables,)
    y: np.ndarray
    weights: np.ndarray  # the multiplier of each row's residual


class Workspace(NamedTuple):
    values: np.ndarray  # shape (variables + nodes, rows), like the next three
    logs: np.ndarray  # set for the sources of the edges with `uses_log`
    slopes: np.ndarray  # the derivative of each sum's function
    sensitivities: np.ndarray  # the derivative of the weighted law by each node's value
    mean_logs: np.ndarray  # shape (variables + nodes,)
    uses_log: np.ndarray  # by edge: whether a power is computed as exp(exponent * log(base))
    residuals: np.ndarray
    work: np.ndarray  # shape (1,): a running count of edges × rows, with an overhead for each pass


@compile_inline_function
def _compute_exp(x: float) -> float:
    """Return exp(`x`) to 1e-12, by a series and repeated squaring, which vectorize."""
    reduced = min(max(x, -690.0), 690.0) / 2048
    excess = 0.0  # The result minus 1 keeps its precision through the squarings.
    for order in range(11, 0, -1):
        excess = (excess + 1.0) * (reduced * (1 / order))
    for _ in range(5):
        excess *= excess + 2.0
    result = excess + 1.0
    for _ in range(6):
        result *= result
    return result


@compile_inline_function
def _compute_product(tape: Tape, parameters: np.ndarray, node: int, space: Workspace) -> None:
    index = len(space.values) - len(tape.kinds) + node
    product = space.values[index]
    product[:] = 0.0
    for edge in range(tape.edge_offsets[node], tape.edge_offsets[node + 1]):
        if space.uses_log[edge] and parameters[edge]:
            exponent, logs = parameters[edge], space.logs[tape.sources[edge]]
            for row in range(len(product)):
                product[row] += exponent * logs[row]
    for row in range(len(product)):
        product[row] = _compute_exp(product[row])
    for edge in range(tape.edge_offsets[node], tape.edge_offsets[node + 1]):
        if not space.uses_log[edge]:
            bases = space.values[tape.sources[edge]]
            for _ in range(int(parameters[edge])):
                for row in range(len(product)):
                    product[row] *= bases[row] + _TINY
            for _ in range(int(-parameters[edge])):
                for row in range(len(product)):
                    product[row] /= bases[row]


@compile_inline_function
def _compute_sum(tape: Tape, parameters: np.ndarray, node: int, space: Workspace) -> None:
    index = len(space.values) - len(tape.kinds) + node
    values, slopes, kind = space.values[index], space.slopes[index], tape.kinds[node]
    values[:] = 0.0
    for edge in range(tape.edge_offsets[node], tape.edge_offsets[node + 1]):
        coefficient, terms = parameters[edge], space.values[tape.sources[edge]]
        for row in range(len(values)):
            values[row] += coefficient * terms[row]
    if kind == IDENTITY:
        slopes[:] = 1.0
    elif kind == _EXP:
        for row in range(len(values)):
            values[row] = slopes[row] = _compute_exp(values[row])
    else:
        for row in range(len(values)):
            x = values[row]
            if kind == _SIN:
                values[row], slopes[row] = np.sin(x), np.cos(x)
            elif kind == _COS:
                values[row], slopes[row] = np.cos(x), -np.sin(x)
            elif kind == _LOG:
                values[row], slopes[row] = np.log(x), 1 / x
            elif kind == _TANH:
                values[row] = np.tanh(x)
                slopes[row] = 1 - values[row] ** 2
            else:
                values[row], slopes[row] = np.arcsin(x), 1 / np.sqrt(1 + _MIN_DAMPING - x * x)


@compile_kernel
def compute_loss(tape: Tape, parameters: np.ndarray, sample: Sample, space: Workspace) -> float:
    """Set the values and residuals of `space`, and return the mean squared weighted residual.

    Return inf if a row is outside the law's domain.
    """
    variable_count, row_count = sample.x.shape
    space.work[0] += len(parameters) * (row_count + _PASS_OVERHEAD_ROWS)
    for node in range(len(tape.kinds)):
        if tape.kinds[node] != PRODUCT:
            _compute_sum(tape, parameters, node, space)
            continue
        for edge in range(tape.edge_offsets[node], tape.edge_offsets[node + 1]):
            source = tape.sources[edge]
            if source >= variable_count and space.uses_log[edge]:
                for row in range(row_count):
                    if not space.values[source, row] > 0:
                        return np.inf
                    space.logs[source, row] = np.log(space.values[source, row])
        _compute_product(tape, parameters, node, space)
    total = 0.0
    predictions = space.values[-1]
    for row in range(row_count):
        space.residuals[row] = sample.weights[row] * (sample.y[row] - predictions[row])
        total += space.residuals[row] ** 2
    return total / row_count + MIN_LOSS if total < np.inf else np.inf


@compile_kernel
def fix_exponents_of_signed_bases(
    tape: Tape, parameters: np.ndarray, is_free: np.ndarray, sample: Sample, space: Workspace
) -> None:
    """Clear `is_free` for exponents whose base is not positive. Set `uses_log` for the others."""
    compute_loss(tape, parameters, sample, space)
    for edge in range(len(parameters)):
        if is_free[edge] and tape.coefficient_edges[edge] >= 0:
            is_free[edge] = space.values[tape.sources[edge]].min() > 0
            space.uses_log[edge] |= is_free[edge]


@compile_kernel
def compute_jacobian(
    tape: Tape, parameters: np.ndarray, is_free: np.ndarray, sample: Sample, space: Workspace
) -> np.ndarray:
    """Return the weighted law's derivatives by the free parameters, shape (parameters, rows).

    `compute_loss` must precede this. Where a term's coefficient is free, a change of an exponent
    includes the change of that coefficient which keeps the term's geometric mean.
    """
    variable_count, row_count = sample.x.shape
    jacobian = np.empty((np.count_nonzero(is_free), row_count))
    free_index = len(jacobian)
    space.sensitivities[-1] = sample.weights
    for node in range(len(tape.kinds) - 1, -1, -1):
        index = variable_count + node
        sensitivities = space.sensitivities[index]
        multipliers = space.values[index] if tape.kinds[node] == PRODUCT else space.slopes[index]
        for edge in range(tape.edge_offsets[node + 1] - 1, tape.edge_offsets[node] - 1, -1):
            source, parameter = tape.sources[edge], parameters[edge]
            source_values = space.values[source]
            if source >= variable_count:
                source_sensitivities = space.sensitivities[source]
                for row in range(row_count):
                    source_sensitivities[row] = sensitivities[row] * multipliers[row] * parameter
                if tape.kinds[node] == PRODUCT:
                    for row in range(row_count):
                        source_sensitivities[row] /= source_values[row] + _TINY
            if not is_free[edge]:
                continue
            center = 0.0
            if tape.kinds[node] == PRODUCT:
                source_values = space.logs[source]
                if source >= variable_count:
                    space.mean_logs[source] = source_values.mean()
                if is_free[tape.coefficient_edges[edge]]:
                    center = space.mean_logs[source]
            free_index -= 1
            derivatives = jacobian[free_index]
            for row in range(row_count):
                derivatives[row] = (
                    sensitivities[row] * multipliers[row] * (source_values[row] - center)
                )
    return jacobian


@compile_kernel
def apply_step(
    tape: Tape, parameters: np.ndarray, is_free: np.ndarray, step: np.ndarray, space: Workspace
) -> np.ndarray:
    """Return `parameters` moved by `step`, in the coordinates of `compute_jacobian`."""
    result = parameters.copy()
    free_edges = np.flatnonzero(is_free)
    for free_index, edge in enumerate(free_edges):
        result[edge] += step[free_index]
    for free_index, edge in enumerate(free_edges):
        coefficient_edge = tape.coefficient_edges[edge]
        if coefficient_edge >= 0 and is_free[coefficient_edge]:
            result[coefficient_edge] *= np.exp(
                -step[free_index] * space.mean_logs[tape.sources[edge]]
            )
    return result


@compile_kernel
def _invert_damped_matrix(matrix: np.ndarray, damping: float) -> np.ndarray:
    """Return the inverse of `matrix` with its diagonal times 1 + `damping`, or else NaN."""
    size = len(matrix)
    scales = np.empty(size)
    inverse = np.empty((size, size))
    for row in range(size):
        scales[row] = 1 / np.sqrt(matrix[row, row]) if matrix[row, row] > _TINY else 0.0
    for row in range(size):
        for column in range(size):
            inverse[row, column] = matrix[row, column] * scales[row] * scales[column]
        inverse[row, row] = 1 + damping
    if not factorize_cholesky(inverse, True):
        inverse[:] = np.nan
    for row in range(size):
        for column in range(size):
            inverse[row, column] *= scales[row] * scales[column]
    return inverse


@compile_kernel
def fit_parameters(
    tape: Tape,
    parameters: np.ndarray,
    is_free: np.ndarray,
    sample: Sample,
    space: Workspace,
    max_steps: int,
    tolerance: float,
) -> float:
    """Fit the free `parameters` in place by Levenberg-Marquardt steps, and return the loss.

    Stop once two successive steps lower the loss by less than the fraction `tolerance`.
    """
    loss = compute_loss(tape, parameters, sample, space)
    if loss == np.inf or not is_free.any():
        return loss
    damping = _INITIAL_DAMPING
    small_step_count = 0
    for _ in range(max_steps):
        jacobian = compute_jacobian(tape, parameters, is_free, sample, space)
        curvature = jacobian @ jacobian.T
        gradient = jacobian @ space.residuals
        while True:
            step = _invert_damped_matrix(curvature, damping) @ gradient
            trial_parameters = apply_step(tape, parameters, is_free, step, space)
            trial_loss = compute_loss(tape, trial_parameters, sample, space)
            if trial_loss <= loss * (1 + _MIN_DAMPING):
                break
            damping = max(damping * 8, 1e-7)
            if damping > _MAX_DAMPING:
                return compute_loss(tape, parameters, sample, space)
        parameters[:] = trial_parameters
        small_step_count = small_step_count + 1 if trial_loss > (1 - tolerance) * loss else 0
        loss = trial_loss
        damping = max(damping / 10, _MIN_DAMPING)
        if small_step_count == 2 or loss < 2 * MIN_LOSS:
            break
    return loss


@compile_kernel
def _find_best_snap(
    tape: Tape,
    parameters: np.ndarray,
    is_free: np.ndarray,
    is_eligible: np.ndarray,
    relative_variances: np.ndarray,
    row_count: float,
    tables: tuple[np.ndarray, np.ndarray],
) -> tuple[int, float, float]:
    """Return the edge and the simple value that shorten the description most, and the saved nats.

    The edge is -1 if no snap is predicted to pay for its loss. `relative_variances` are those of
    the free parameters, for a noise variance that equals the sum of squared residuals.
    """
    exponent_table, coefficient_table = tables
    best_edge, best_value, best_saving, best_gain = -1, 0.0, 0.0, 0.0
    max_increase = np.expm1(2 * (FREE_CONSTANT_LENGTH + VARIABLE_LENGTH) / row_count)
    has_free_exponent = np.zeros(len(parameters) + 1, np.bool_)  # The last entry is for index -1.
    free_edges = np.flatnonzero(is_free)
    for edge in free_edges:
        has_free_exponent[tape.coefficient_edges[edge]] = True
    for free_index, edge in enumerate(free_edges):
        if not is_eligible[edge]:
            continue
        max_squared_distance = max_increase * relative_variances[free_index]
        is_exponent = tape.coefficient_edges[edge] >= 0
        table = exponent_table if is_exponent else coefficient_table
        for value_index in range(table.shape[1]):
            value = table[0, value_index]
            squared_distance = (parameters[edge] - value) ** 2
            # A coefficient other than 0 has no meaning until its term's exponents are known.
            if not squared_distance < max_squared_distance or (value and has_free_exponent[edge]):
                continue
            saving = FREE_CONSTANT_LENGTH - table[1, value_index]
            if (
                value and not is_exponent
            ):  # A coefficient with few certain digits is cheap to state.
                relative_error = np.sqrt(relative_variances[free_index] / row_count) / abs(value)
                saving += min(_MAGNITUDE_LENGTH - np.log(relative_error) - FREE_CONSTANT_LENGTH, 0)
            if not value:
                saving += VARIABLE_LENGTH if is_exponent else TERM_LENGTH
            if saving > best_gain:
                cost = row_count / 2 * np.log1p(squared_distance / relative_variances[free_index])
                # In the linear model, a term's free exponents can replace it. So it goes last.
                gain = (saving - cost) * (0.1 if has_free_exponent[edge] else 1.0)
                if gain > best_gain:
                    best_edge, best_value, best_saving, best_gain = int(edge), value, saving, gain
    return best_edge, best_value, best_saving


@compile_kernel
def snap_parameters(
    tape: Tape,
    parameters: np.ndarray,
    is_free: np.ndarray,
    sample: Sample,
    space: Workspace,
    row_count: float,
    tables: tuple[np.ndarray, np.ndarray],
) -> float:
    """Move fitted `parameters` to simple values in place, and return the loss.

    Each move must shorten the description by more nats than it costs in likelihood on `row_count`
    rows. The other parameters compensate as in Optimal Brain Surgeon, and are refitted if that is
    not enough. `tables` are those of the simple exponents and coefficients.
    """
    loss = compute_loss(tape, parameters, sample, space)
    is_eligible = is_free.copy()
    failure_count = 0
    while loss < np.inf and is_free.any() and failure_count < _MAX_FAILED_SNAPS:
        jacobian = compute_jacobian(tape, parameters, is_free, sample, space)
        covariance = _invert_damped_matrix(jacobian @ jacobian.T, _MIN_DAMPING)
        variances = np.diag(covariance) * loss * len(sample.y)
        edge, value, saving = _find_best_snap(
            tape, parameters, is_free, is_eligible, variances, row_count, tables
        )
        if edge < 0:
            break
        is_eligible[edge] = False
        column = np.count_nonzero(is_free[:edge])
        step = covariance[column] * ((value - parameters[edge]) / covariance[column, column])
        trial_parameters = apply_step(tape, parameters, is_free, step, space)
        trial_parameters[edge] = value
        trial_is_free = is_free.copy()
        trial_is_free[edge] = False
        if not value and tape.coefficient_edges[edge] < 0:
            trial_is_free &= tape.coefficient_edges != edge
        trial_loss = compute_loss(tape, trial_parameters, sample, space)
        if trial_loss > loss * np.exp(1 / row_count):
            trial_loss = fit_parameters(
                tape, trial_parameters, trial_is_free, sample, space, _REFIT_STEPS, 1 / row_count
            )
        if row_count / 2 * np.log(trial_loss / loss) < saving:
            parameters[:] = trial_parameters
            is_free[:] = trial_is_free
            loss = trial_loss
        else:
            failure_count += 1
            compute_loss(tape, parameters, sample, space)
    return loss
