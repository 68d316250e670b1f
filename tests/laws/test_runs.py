"""Laws in whole runs."""

import numpy as np
import pandas as pd
import pytest
import sympy

import evowire
from evowire.driver.law_finder import LAW_GENERATION
from tests.helpers import run_cli, run_small_search

GENERATIONS = LAW_GENERATION + 2


def make_lever_table(row_count=400, noise=0.0):
    rng = np.random.default_rng(0)
    force, radius, angle = rng.uniform([1, 0.1, 0], [50, 2, 6], (row_count, 3)).T
    torque = force * radius * np.sin(angle) + noise * rng.normal(size=row_count)
    return pd.DataFrame({"force": force, "radius": radius, "angle": angle, "torque": torque})


def list_laws(run):
    return [model.equations() for model in run.models if model.network.is_law]


@pytest.fixture(scope="module")
def lever_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lever") / "run"
    return run_small_search(make_lever_table(noise=0.2), generations=GENERATIONS, out=directory)


def test_lever_is_recommended_and_printed_as_its_law(lever_run):
    model = evowire.load(lever_run.path).pick()
    force, radius, angle = sympy.symbols("force radius angle")
    constant = model.to_sympy() / (force * radius * sympy.sin(angle))
    assert float(constant) == pytest.approx(1, abs=0.005)
    assert "force*radius*sin(angle)" in run_cli("show", lever_run.path).stdout
    far_row = pd.DataFrame({"force": [-900.0], "radius": [40.0], "angle": [20.0]})
    assert model.predict(far_row) == pytest.approx(-36000 * np.sin(20) * float(constant), rel=1e-4)


def test_limits_and_tolerance_override_the_law(lever_run):
    law = lever_run.pick()
    assert lever_run.pick(max_synapses=law.synapses).id == law.id
    assert lever_run.pick(max_synapses=law.synapses - 1).synapses < law.synapses
    assert lever_run.pick(tolerance=9.9).synapses <= law.synapses


@pytest.mark.parametrize("first_generations", [LAW_GENERATION, LAW_GENERATION + 1])
def test_resumed_parallel_run_equals_uninterrupted_run(lever_run, first_generations, tmp_path):
    table = make_lever_table(noise=0.2)
    run_small_search(table, generations=first_generations, out=tmp_path / "run")
    resumed_run = evowire.resume(tmp_path / "run", generations=GENERATIONS, jobs=2)
    pd.testing.assert_frame_equal(resumed_run.front, lever_run.front)
    assert list_laws(resumed_run) == list_laws(lever_run)


def test_warm_start_from_run_with_law(lever_run):
    run = run_small_search(make_lever_table(noise=0.2), start=lever_run.path)
    assert not list_laws(run)
    assert len(run.models) > 1


def test_exact_law_ends_default_run_early_among_irrelevant_columns():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.uniform(1, 5, (300, 4)), columns=["gamma", "p", "rho", "unused"])
    table["site"] = rng.choice(["north", "south"], 300)
    table["speed"] = np.sqrt(table["gamma"] * table["p"] / table["rho"])
    run = run_small_search(table, generations=None)
    assert run.pick().equations() == "speed = sqrt(gamma*p/rho)"
    assert run.state.generation < 60
    assert "law" in run.outlook


def test_holdout_rows_do_not_reach_the_law(lever_run):
    table = make_lever_table(noise=0.2)
    table.loc[lever_run.dataset.holdout_indices, "torque"] += 0.3
    run = run_small_search(table, generations=GENERATIONS)
    assert np.array_equal(run.dataset.holdout_indices, lever_run.dataset.holdout_indices)
    assert list_laws(run) == list_laws(lever_run)


@pytest.mark.parametrize(
    ("noise", "settings"), [(100.0, {}), (0.0, {"activations": "relu"}), (0.0, {"max_synapses": 4})]
)
def test_no_law_in_noise_or_against_settings(noise, settings):
    table = make_lever_table(150, noise)
    assert not list_laws(run_small_search(table, generations=GENERATIONS, **settings))
