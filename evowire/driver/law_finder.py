"""When a run searches for a law, on which columns and for how long, and whether it keeps one."""

import time
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from evowire.data.dataset import MAX_SEARCH_TEST_ROWS, Dataset
from evowire.families.feedforward import DEFAULT_ACTIVATIONS
from evowire.laws.network import LawNetwork, build_law_network
from evowire.laws.table import LawTable
from evowire.laws.terms import (
    Term,
    compute_description_length,
    evaluate_term,
    list_variables,
    map_variables,
)
from evowire.parallel.fork_pool import open_fork_pool
from evowire.search.state import LAW_TOLERANCE, State
from evowire.settings import Settings

# The search for a law follows this generation. The front then tells how low an error can get.
LAW_GENERATION = 8
_MAX_VARIABLES = 10
_MAX_ROWS = 16_384
_MIN_ROWS = 12
# Work is in the units of `Workspace.work`, of which one core does about 1.5e8 a second.
_TRIAL_WORK = 5e7  # Every table gets this much.
_MAX_WORK = 1.3e9
_FULL_WORK_ROWS = 2000  # A table with fewer rows gets less work, down to the next fraction.
_MIN_WORK_FRACTION = 0.25
_MAX_TIME_FRACTION = 0.7  # of what remains of `--time`
# A table looks like a law if the front's error is below this fraction of a constant prediction's,
# or while the best law's error is within this multiple of the front's.
_MAX_LAWFUL_RELATIVE_ERROR = 0.1
_MAX_PROMISING_ERROR_RATIO = 1.15
# With a higher relative error, a formula counts as a law only if it saves this many times its own
# description length on the train rows. On a small and noisy table, many formulas fit as well.
_MIN_COMPRESSION_RATIO = 10.0
_MIN_NONLINEAR_LENGTH = 15.0  # the description length of a short law
# A law's network may deviate from its formula, in float32, by this fraction of the target's scale.
_MAX_ROUNDING_ERROR = 2e-5


def is_law_search_due(state: State, settings: Settings, dataset: Dataset) -> bool:
    schema = dataset.schema
    return (
        state.generation == LAW_GENERATION
        and settings.genome == "synapses"
        and settings.strategy == "nsga2"
        and settings.activations == DEFAULT_ACTIVATIONS["synapses"]
        and settings.family == "feedforward"
        and schema.task == "regression"
        and schema.loss.is_symmetric
        and not (settings.increasing or settings.decreasing)
        and len(schema.targets) == 1
        and len(dataset.train_indices) >= _MIN_ROWS
    )


def _build_table(dataset: Dataset, row_indices: np.ndarray, column_indices: list[int]) -> LawTable:
    """Return the raw values of `column_indices` in `row_indices`, imputed as in `predict`."""
    schema = dataset.schema
    row_indices = row_indices[:_MAX_ROWS]
    fill_values = {
        feature.column_index: feature.fill_value
        for feature in schema.inputs
        if feature.match_value is None
    }
    x = dataset.x[row_indices][:, column_indices].astype(float)
    x = np.where(np.isnan(x), [fill_values[index] for index in column_indices], x)
    x += [schema.columns[index].origin for index in column_indices]
    y = dataset.y[row_indices, 0]
    weights = dataset.sample_weights[row_indices].astype(float)
    if schema.targets[0].is_log_scaled:  # To first order, the logarithm's error is relative.
        weights /= y**2
    return LawTable(np.ascontiguousarray(x.T), y, weights)


def _build_verified_network(law: Term, dataset: Dataset) -> LawNetwork | None:
    """Return the network for `law`, or None unless it equals the formula on the test rows."""
    schema = dataset.schema
    column_indices = list_variables(law)
    row_indices = dataset.test_indices[:MAX_SEARCH_TEST_ROWS]
    table = _build_table(dataset, row_indices, column_indices)
    compact_law = map_variables(law, {column: index for index, column in enumerate(column_indices)})
    expected_outputs = schema.encode_targets(evaluate_term(compact_law, table.x)[:, None])
    try:
        network = build_law_network(law, schema, dataset.train_rows.x[:_FULL_WORK_ROWS])
    except ArithmeticError, ValueError:
        return None
    outputs = network.predict(dataset.encode_rows(row_indices).x, np.float32)
    deviations = np.abs(outputs - expected_outputs) / np.maximum(np.abs(expected_outputs), 1)
    # The quantile ignores the few rows near a pole, or at which an input is clipped.
    return network if np.quantile(deviations, 0.99) <= _MAX_ROUNDING_ERROR else None


@dataclass
class LawFinder:
    dataset: Dataset
    settings: Settings
    state: State

    @cached_property
    def _column_indices(self) -> list[int]:
        """The numeric columns. Of too many, those that the most networks of the front read."""
        schema = self.dataset.schema
        use_counts = Counter(
            {
                feature.column_index: 0
                for feature in schema.inputs
                if feature.match_value is None
                and schema.columns[feature.column_index].kind == "number"
            }
        )
        for candidate in self.state.front:
            used_columns = schema.get_used_columns(candidate.network.used_inputs)
            use_counts.update(index for index in used_columns if index in use_counts)
        return sorted(index for index, _ in use_counts.most_common(_MAX_VARIABLES))

    @cached_property
    def _test_table(self) -> LawTable:
        row_indices = self.dataset.test_indices[:MAX_SEARCH_TEST_ROWS]
        return _build_table(self.dataset, row_indices, self._column_indices)

    @cached_property
    def _front_error(self) -> float:
        """The front's lowest test error, penalized for the selection bias that a law lacks."""
        return self.state.compute_min_penalized_error(self.state.front)

    def _compute_test_error(self, term: Term) -> float:
        schema = self.dataset.schema
        outputs = schema.encode_targets(evaluate_term(term, self._test_table.x)[:, None])
        rows = self.dataset.test_rows.select_rows(slice(len(outputs)))
        return schema.compute_error(rows.compute_mean_loss(outputs))

    def _is_convincing(self, error: float, length: float) -> bool:
        """Return whether a formula with the test `error` and description `length` is a law."""
        relative_error = error / self.state.constant_error
        if relative_error < _MAX_LAWFUL_RELATIVE_ERROR:
            return True
        saved_length = -len(self.dataset.train_indices) * np.log(relative_error)
        return bool(saved_length > _MIN_COMPRESSION_RATIO * length)

    def _should_stop(self, deadline: float, work: float, term: Term) -> bool:
        row_fraction = len(self.dataset.train_indices) / _FULL_WORK_ROWS
        max_work = _MAX_WORK * np.clip(row_fraction, _MIN_WORK_FRACTION, 1)
        if work > max_work or time.monotonic() > deadline:
            return True
        has_low_noise = self._front_error < _MAX_LAWFUL_RELATIVE_ERROR * self.state.constant_error
        if has_low_noise or work < _TRIAL_WORK:
            return False
        error = self._compute_test_error(term)
        is_near_front = error <= _MAX_PROMISING_ERROR_RATIO * self._front_error
        return not (is_near_front and self._is_convincing(error, _MIN_NONLINEAR_LENGTH))

    def find_network(self, job_count: int) -> LawNetwork | None:
        """Return the network of a law that is as good as the front on the test rows, or None."""
        from evowire.laws.search import LawSearch  # Numba is slow to import.

        if not self._column_indices:
            return None
        table = _build_table(self.dataset, self.dataset.train_indices, self._column_indices)
        remaining_seconds = (self.settings.time or np.inf) - self.state.seconds
        deadline = time.monotonic() + _MAX_TIME_FRACTION * remaining_seconds
        rng = np.random.default_rng(self.settings.seed)
        with open_fork_pool(job_count, use_thread_fallback=False) as parallel_map:
            term = LawSearch(
                table, rng, parallel_map, partial(self._should_stop, deadline)
            ).find_law()
        if not term:
            return None
        error = self._compute_test_error(term)
        is_as_good = error <= (1 + LAW_TOLERANCE) * self._front_error
        if not (is_as_good and self._is_convincing(error, compute_description_length(term))):
            return None
        law = map_variables(term, dict(enumerate(self._column_indices)))
        network = _build_verified_network(law, self.dataset)
        return (
            network if network and network.synapses <= (self.settings.max_synapses or 0) else None
        )


def refit_law(network: LawNetwork, dataset: Dataset) -> LawNetwork:
    """Return `network` with its law's constants refitted on the train and test rows.

    Return it unchanged if that would change its size.
    """
    from evowire.laws.search import finish_law

    column_indices = list_variables(network.law)
    table = _build_table(dataset, dataset.get_seen_indices(), column_indices)
    variable_indices = {column: index for index, column in enumerate(column_indices)}
    term = finish_law(map_variables(network.law, variable_indices), table)
    if not term:
        return network
    refitted = _build_verified_network(
        map_variables(term, dict(enumerate(column_indices))), dataset
    )
    return refitted if refitted and refitted.synapses == network.synapses else network
