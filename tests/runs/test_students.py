"""Students: when a run has them, and that they are ordinary members of its front."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import evowire
from evowire.driver import distiller
from evowire.genomes import saliency, students
from evowire.network.graph_editing import filter_synapses
from evowire.training import distillation
from evowire.training.trainer import MAX_SECOND_ORDER_SYNAPSES
from tests.helpers import make_numeric_table, make_random_rows, make_trainer

# So few offspring cannot fit the table below, which puts the teacher far ahead for any seed.
SETTINGS = {"population": 6, "generations": 4, "jobs": 1}


def make_rugged_table(row_count=2500):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (row_count, 4))
    hidden = np.maximum(x @ rng.normal(size=(4, 40)) + rng.normal(0, 0.5, 40), 0)
    steps = sum(rng.normal(size=12)[np.digitize(column, np.linspace(-1, 1, 11))] for column in x.T)
    return pd.DataFrame(x, columns=list("abcd")).assign(y=hidden @ rng.normal(size=40) + steps)


@pytest.fixture(autouse=True, scope="module")
def shorten_distillation():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distiller, "COMPARISON_GENERATION", 2)
        patch.setattr(distillation, "_STUDENT_ROW_RANGE", (8192, 8192))
        patch.setattr(students, "_INITIAL_STEPS", 3000)
        yield


@pytest.fixture(scope="module")
def student_run(tmp_path_factory):
    return evowire.evolve(make_rugged_table(), out=tmp_path_factory.mktemp("run"), **SETTINGS)


def list_scored_weights(run):
    return [model.candidate.network.weights.tolist() for model in run.models]


def test_students_extend_the_front_and_are_recommended(student_run):
    run = student_run
    assert run.state.student_generation == 3
    assert 250 < run.pick().synapses <= run.settings.max_synapses == 4000
    assert run.pick().holdout_error < 0.9 * run.pick(max_synapses=250).holdout_error
    assert any(candidate.network.synapses > 250 for candidate in run.state.population)
    assert evowire.load(run.path).front.equals(run.front)


@pytest.mark.slow
@pytest.mark.parametrize("generation", [2, 3])
def test_resume_before_or_after_the_students_matches_one_run(student_run, generation, tmp_path):
    evowire.evolve(make_rugged_table(), out=tmp_path, **SETTINGS | {"generations": generation})
    resumed_run = evowire.resume(tmp_path, generations=4, jobs=2)
    assert list_scored_weights(resumed_run) == list_scored_weights(student_run)
    assert resumed_run.pick().holdout_error == student_run.pick().holdout_error


@pytest.mark.slow
def test_holdout_rows_do_not_reach_the_students(student_run):
    table = make_rugged_table()
    table.loc[student_run.dataset.holdout_indices, "y"] *= -1
    run = evowire.evolve(table, **SETTINGS)
    assert list_scored_weights(run) == list_scored_weights(student_run)
    assert np.array_equal(run.pick().network.weights, student_run.pick().network.weights)


def test_test_rows_set_only_the_member_weights_and_boosting_rounds(student_run):
    from evowire.training.teacher import Teacher

    dataset = student_run.dataset
    test_rows = dataset.test_rows
    teacher = Teacher.fit(dataset.train_rows, test_rows, dataset.schema, 0, 1)
    # A refit on the train rows alone has no access to the test rows, and gives the same labels.
    refitted_teacher = teacher.refit(dataset.train_rows)
    rows = teacher.augment_rows(1000)
    np.testing.assert_allclose(refitted_teacher.augment_rows(1000).y, rows.y, atol=1e-5)
    assert not {row.tobytes() for row in test_rows.x} & {row.tobytes() for row in rows.x}


def test_integer_costs_of_large_students_are_estimated_when_a_pick_needs_them(student_run):
    run = evowire.load(student_run.path)
    assert np.isfinite(run.pick().measures["flash"])
    largest_model = run.pick(max_flash=10**7, tolerance=0)
    assert largest_model.id == run.pick(tolerance=0).id
    assert largest_model.measures["flash"] == largest_model.fixed_point().costs["flash"]
    assert run.front["flash"].notna().all()


@pytest.mark.slow
def test_students_have_only_allowed_activations_and_respect_the_limit():
    run = evowire.evolve(make_rugged_table(), activations="relu", max_synapses=900, **SETTINGS)
    assert run.state.student_generation and max(model.synapses for model in run.models) <= 900
    assert {name for model in run.models for name in model.network.hidden_activations} == {"relu"}


def test_no_students_where_the_front_is_ahead_of_the_teacher():
    linear_table = make_numeric_table(600).assign(y=lambda table: table["a"] - 2 * table["b"])
    run = evowire.evolve(linear_table, **SETTINGS | {"population": 16})
    assert run.state.student_generation == 0
    assert max(model.synapses for model in run.models) <= 250


@pytest.mark.parametrize(
    "settings",
    [{"teacher": False}, {"error": "mae"}, {"activations": "sin,square"}, {"max_synapses": 250}],
)
def test_runs_that_cannot_have_students_keep_the_small_limit(settings):
    run = evowire.evolve(make_numeric_table(60), **SETTINGS | settings)
    assert run.settings.max_synapses == 250 and run.state.student_generation is None


@pytest.mark.filterwarnings("error::UserWarning:sklearn")
def test_many_classes_of_few_rows_raise_no_library_warning():
    table = make_numeric_table(60).assign(y=[f"class {index % 28}" for index in range(60)])
    run = evowire.evolve(table, **SETTINGS | {"generations": 1})
    assert np.isfinite(run.results.baseline_metrics["gradient boosting"]["holdout_error"])


def test_short_time_budget_postpones_the_students(student_run):
    state = replace(student_run.state, student_generation=None, seconds=5.0)
    for seconds, expected in ((10.0, False), (60.0, True)):
        settings = student_run.settings.model_copy(update={"time": seconds})
        assert distiller.Distiller(None, settings).is_comparison_due(state) == expected


@pytest.mark.parametrize("seed", range(3))
def test_pruning_in_blocks_compensates_for_redundant_synapses(seed):
    """Each input occurs twice, so half of the first layer can go without changing the outputs."""
    rng = np.random.default_rng(seed)
    rows = make_random_rows(2048, (15, 1), seed=seed)
    rows = replace(rows, x=np.hstack([rows.x, rows.x]))
    graph = evowire.random_network(30, 30, 1, probability=1.0, seed=seed)
    graph = filter_synapses(graph, (graph.source <= 30) | (graph.target == graph.node_count - 1))
    graph = replace(graph, activations=np.where(graph.activations, 9, 0).astype(np.uint8))
    graph = graph.replace_weights(rng.normal(0, 0.2, graph.synapses))
    assert graph.synapses > MAX_SECOND_ORDER_SYNAPSES
    trainer = replace(make_trainer(rows), expected_loss=1e-4)
    pruned_graph = saliency.prune_to_size(graph, graph.synapses - 300, trainer)
    outputs = graph.predict(rows.x)
    assert pruned_graph.synapses <= graph.synapses - 300
    assert np.std(pruned_graph.predict(rows.x) - outputs) < 0.05 * np.std(outputs)
