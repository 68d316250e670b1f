"""Model selection under selection bias, mating pool weights and early stopping."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import evowire
from evowire.evaluation.model_selection import select_best_candidate
from evowire.search.progress import describe_convergence, should_stop_early
from evowire.search.selection import build_mating_pool
from evowire.search.state import Candidate, State
from evowire.settings import parse_settings
from evowire.terminal.progress import LiveDisplay
from tests.helpers import make_numeric_table, run_cli, run_small_search

DEFAULT_SETTINGS = parse_settings({"max_synapses": 250}).apply_defaults(32, 300)


def make_state(errors_by_size, test_row_count):
    """Return a state whose front has the RMSEs `errors_by_size`, for a target of unit variance."""
    front = tuple(
        Candidate(size, 1, None, {"synapses": size, "train_error": error, "test_error": error})
        for size, error in errors_by_size.items()
    )
    return State(
        1,
        front,
        front,
        5000,
        reference_point={"test_error": 2.0},
        row_sensitivity=0.5 / test_row_count,
    )


def count_mating_pool(state):
    mating_pool = build_mating_pool(state, DEFAULT_SETTINGS.objectives)
    return Counter(candidate.id for candidate in mating_pool)


@pytest.mark.parametrize(
    ("errors_by_size", "test_row_count", "tolerance", "expected_size"),
    [
        ({10: 0.5, 200: 0.46}, 150, None, 10),  # The difference is within the selection bias.
        ({10: 0.5, 200: 0.46}, 5000, None, 200),
        ({10: 0.5, 200: 0.46}, 150, 0, 200),
        ({10: 0.5, 200: 0.2}, 150, 0.01, 200),
        ({10: 0.5, 20: 0.464, 200: 0.46}, 10**6, 0.01, 20),
        ({10: 0.5, 20: 0.464, 200: 0.46}, 10**6, 0.1, 10),
        # An error below 0.001 standard deviations of the target is negligible.
        ({3: 0.1, 7: 9e-4, 16: 4e-5, 232: 1e-6}, 500, 0.01, 7),
        ({3: 0.1, 7: 9e-4, 16: 4e-5, 232: 1e-6}, 500, 0.001, 16),
    ],
)
def test_best_candidate_accounts_for_selection_bias_and_tolerance(
    errors_by_size, test_row_count, tolerance, expected_size
):
    state = make_state(errors_by_size, test_row_count)
    assert select_best_candidate(state.front, state, tolerance).id == expected_size


def test_mating_pool_favours_small_networks_over_overfitted_ones():
    pool_counts = count_mating_pool(make_state({1: 1, 20: 0.5, 50: 0.3, 200: 0.29}, 200))
    assert pool_counts[20] > pool_counts[50] == pool_counts[1] > pool_counts[200] > 0


def test_mating_pool_favours_networks_that_no_smaller_one_outperforms():
    pool_counts = count_mating_pool(make_state({50: 0.5, 60: 0.6, 70: 0.3}, 5000))
    assert pool_counts[50] == pool_counts[70] > pool_counts[60] > 0


@pytest.mark.parametrize(("late_improvement", "should_stop"), [(0.005, True), (0.1, False)])
def test_early_stop_requires_no_improvement_at_any_size(late_improvement, should_stop):
    front_history = (
        (1, 10, 0.9),
        (5, 200, 0.3),
        (20, 10, 0.5),
        (70, 10, 0.5 * (1 - late_improvement)),
    )
    state = replace(make_state({10: 0.5}, 5000), generation=80, front_history=front_history)
    assert should_stop_early(state, DEFAULT_SETTINGS) == should_stop
    description = describe_convergence(state, DEFAULT_SETTINGS)
    assert ("ended early" in description) == should_stop
    assert ("unlikely" in description) == should_stop
    assert not should_stop_early(
        state, parse_settings({"generations": 300}).apply_defaults(32, 300)
    )


@pytest.mark.parametrize("test_row_count", [12, 100, 5000])
@pytest.mark.parametrize("late_improvement", [0.0, 0.02, 0.195, 0.5])
def test_advice_follows_from_the_printed_improvement(test_row_count, late_improvement):
    front_history = ((1, 10, 0.5), (70, 10, 0.5 * (1 - late_improvement)))
    state = replace(
        make_state({10: 0.5}, test_row_count), generation=80, front_history=front_history
    )
    description = describe_convergence(state, DEFAULT_SETTINGS)
    printed_percentage = float(re.search(r"([\d.]+)%", description).group(1))
    assert ("unlikely" in description) == (printed_percentage <= 100 * DEFAULT_SETTINGS.tolerance)


def test_resumed_run_stops_early_at_same_generation(tmp_path):
    linear_table = make_numeric_table().assign(y=lambda table: table["a"])
    settings = {"generations": None, "population": 4, "max_synapses": 4}
    uninterrupted_run = run_small_search(linear_table, **settings)
    run_small_search(
        linear_table, **settings, out=tmp_path, callback=lambda state: state.generation == 20
    )
    resumed_run = evowire.resume(tmp_path)
    assert resumed_run.state.generation == uninterrupted_run.state.generation < 300
    assert (
        resumed_run.front.equals(uninterrupted_run.front)
        and "ended early" in run_cli("show", tmp_path).stdout
    )
    extended_generations = uninterrupted_run.state.generation + 2
    assert (
        evowire.resume(tmp_path, generations=extended_generations).state.generation
        == extended_generations
    )


def test_tolerance_works_as_setting_and_pick_option(regression_run):
    assert regression_run.pick(tolerance=0) is regression_run.size_error_front[-1]
    assert regression_run.pick(tolerance=0.01) is regression_run.pick()
    assert (
        run_small_search(make_numeric_table(), tolerance=9).pick().synapses
        < run_small_search(make_numeric_table()).pick().synapses
    )
    assert (
        "tolerance cannot be -1" in run_cli("show", regression_run.path, "--tolerance", -1).stderr
    )


def test_noise_target_selects_small_network():
    table = make_numeric_table(400).assign(y=np.random.default_rng(1).normal(size=400))
    assert run_small_search(table, generations=10, population=16).pick().synapses <= 15


def test_remaining_time_estimate_excludes_first_generation(capsys):
    run = run_small_search(make_numeric_table(), generations=2)
    display = LiveDisplay()
    display.settings = run.settings.model_copy(update={"generations": 102})
    display.on_generation_end(replace(run.state, history=((1, 8, 30.0, 0, 0), (2, 16, 30.5, 0, 0))))
    assert ", 50 s left" in capsys.readouterr().err
