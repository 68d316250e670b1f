import itertools
import os
import subprocess
import sys
from dataclasses import replace
from importlib import import_module

import numpy as np
import pandas as pd
import pytest

import evowire
from evowire.losses import LOGISTIC_LOSS, SOFTMAX_LOSS
from evowire.network import backend
from evowire.network.neurons import ACTIVATION_CODES
from evowire.parallel import request_batching
from evowire.training.compiled.engine import CompiledEngine
from evowire.training.engine import TrainingConfig
from evowire.training.keras.engine import KerasEngine
from evowire.training.stacked import engine as stacked_engine
from evowire.training.stacked.engine import StackedEngine
from evowire.training.stacked.stage_layout import round_up_count
from tests.helpers import make_graph_with_all_activations, make_numeric_table, make_random_rows

pytestmark = pytest.mark.keras


def assert_matches_engine(engine, jobs):
    results = StackedEngine().fit_networks(jobs)
    for (network, rows, config), result in zip(jobs, results, strict=True):
        trained_weights = result.network.to_graph().weights
        assert np.abs(trained_weights - network.to_graph().weights).max() > 0.01
        expected = engine.fit(network, rows, config).network.to_graph().weights
        np.testing.assert_allclose(trained_weights, expected, atol=3e-5)


def test_each_network_in_group_matches_keras_engine():
    stack = evowire.random_layers(3, 2, 5, activations="tanh", seed=3)
    stack = replace(stack, layers=tuple(replace(layer, l1=0.01, l2=0.02) for layer in stack.layers))
    networks = [
        make_graph_with_all_activations(),
        evowire.random_network(3, 0, probability=1, seed=0),
        stack,
    ]
    jobs = [
        (
            network,
            make_random_rows(75 + 40 * index, (3, 1)),
            TrainingConfig(20, "adam", 0.01 + index / 100, True, l2=index / 100, seed=index),
        )
        for index, network in enumerate(networks)
    ]
    assert_matches_engine(KerasEngine(), jobs)


@pytest.mark.parametrize(
    ("loss", "output_count", "optimizer"), [(LOGISTIC_LOSS, 1, "sgd"), (SOFTMAX_LOSS, 4, "adam")]
)
def test_full_batch_classification_matches_compiled_engine(loss, output_count, optimizer):
    graphs = [evowire.random_network(3, 3, output_count, biases=2, seed=seed) for seed in range(3)]
    rows = make_random_rows(50, (3, output_count), loss)
    config = TrainingConfig(20, optimizer, 0.05)
    assert_matches_engine(CompiledEngine(), [(graph, rows, config) for graph in graphs])


def test_product_with_zero_and_negative_factors_matches_compiled_engine():
    graph = evowire.random_network(3, 1, probability=1, seed=0)
    activations = np.uint8([ACTIVATION_CODES["product"], ACTIVATION_CODES["linear"]])
    graph = replace(graph, activations=activations).replace_weights(np.ones(graph.synapses))
    x = np.float32(list(itertools.product([-2, -1, 0.5], repeat=3)))  # -1 gives the factor 0.
    rows = replace(make_random_rows(len(x), (3, 1)), x=x)
    assert_matches_engine(CompiledEngine(), [(graph, rows, TrainingConfig(2, "sgd", 0.02))])


def test_memory_limit_splits_groups_and_nan_weights_stay_isolated(monkeypatch):
    rows = make_random_rows(50, (3, 1))
    graphs = [evowire.random_network(3, 2, probability=1, seed=seed) for seed in range(5)]
    graphs[0] = graphs[0].replace_weights(graphs[0].weights * np.nan)
    jobs = [(graph, rows, TrainingConfig(20)) for graph in graphs]
    group_sizes = []
    train_group = StackedEngine._train_group

    def record_group_size(engine, layout, network_count, group_jobs, thread_index):
        group_sizes.append(len(group_jobs))
        return train_group(engine, layout, network_count, group_jobs, thread_index)

    monkeypatch.setattr(stacked_engine, "get_gpu_name", lambda: "a GPU")
    monkeypatch.setattr(stacked_engine, "_MAX_GROUP_BYTES", 40_000)
    monkeypatch.setattr(StackedEngine, "_train_group", record_group_size)
    diverged_result, *results = StackedEngine().fit_networks(jobs)
    assert group_sizes == [2, 2, 1]
    assert np.isnan(diverged_result.network.weights).all()
    for job, result in zip(jobs[1:], results, strict=True):
        expected = CompiledEngine().fit(*job).network.weights
        np.testing.assert_allclose(result.network.weights, expected, atol=3e-5)


def test_dropout_loss_matches_expected_value():
    identity_weights = np.float32([[1], [0]])
    ones = np.ones((4096, 1), np.float32)
    stack = evowire.Stack(
        (evowire.Layer("linear", dropout=0.2),), (identity_weights, identity_weights)
    )
    options = {"steps": 2, "learning_rate": 1e-9, "batch_size": 4096, "engine": "stacked"}
    assert evowire.train(stack, ones, ones, **options).losses[0] == pytest.approx(0.25, rel=0.1)


def test_round_up_count_produces_few_buckets():
    bucket_sizes = {round_up_count(count) for count in range(1, 33)}
    assert sorted(bucket_sizes) == [1, 2, 4, 6, 8, 12, 16, 24, 32]
    assert all(count <= round_up_count(count) <= 1.5 * count + 1 for count in range(1, 500))


def test_concurrent_requests_are_batched_in_item_order():
    batches = []

    def handle_batch(requests):
        batches.append(list(requests))
        return [10 * request for request in requests]

    def sum_responses(item):
        return sum(request_batching.submit_request(item, handle_batch) for _ in range(item % 3))

    assert request_batching.map_with_batching(sum_responses, range(6), 2) == [0, 10, 40, 0, 40, 100]
    assert batches == [[1, 2, 4, 5], [2, 5]]

    def fail_in_handler(item):
        return request_batching.submit_request(item, lambda _: 1 / 0)

    def fail_in_caller(item):
        return sum_responses(item) / item

    for failing_function in (fail_in_handler, fail_in_caller):
        with pytest.raises(ZeroDivisionError):
            request_batching.map_with_batching(failing_function, range(6), 2)


JAX_ONLY_SCRIPT = """
import sys, warnings
sys.modules["tensorflow"] = None
import numpy as np, pandas as pd, evowire
from evowire.network.backend import load_keras

warnings.filterwarnings("ignore", "A GPU |The recommended network is worse")
table = pd.read_csv("data.csv")
options = dict(engine="stacked", population=8, max_synapses=10, activations="tanh", teacher=False)
evowire.evolve(table, generations=1, jobs=2, out="run", **options)
resumed = evowire.resume("run", generations=3)
uninterrupted = evowire.evolve(table, generations=3, jobs=1, **options)
pd.testing.assert_frame_equal(resumed.front, uninterrupted.front)
model = load_keras().saving.load_model("run/model.keras")
np.testing.assert_allclose(model(table.to_numpy()[:, :3])[:, 0], resumed.predict(table), atol=1e-4)
graph = evowire.random_network(3, 3, seed=0)
x, y = table.iloc[:, :3], table["y"]
results = [evowire.train(graph, x, y, steps=40, engine=name) for name in ("stacked", "keras")]
np.testing.assert_allclose(*(result.network.weights for result in results), atol=3e-5)
print(load_keras().backend.backend(), sys.modules["jax"].config.jax_default_matmul_precision)
"""


def test_search_resume_and_export_work_without_tensorflow(tmp_path):
    make_numeric_table().to_csv(tmp_path / "data.csv", index=False)
    environment = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    process = subprocess.run(
        [sys.executable, "-c", JAX_ONLY_SCRIPT],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert (process.stdout, process.stderr) == ("jax highest\n", "")
    front = pd.read_csv(tmp_path / "run/front.csv")
    assert front["test_error"].min() < 0.6 * make_numeric_table()["y"].std()


def set_tf32(enabled):
    if backend.is_jax_backend():
        precision = "tensorfloat32" if enabled else "highest"
        import_module("jax").config.update("jax_default_matmul_precision", precision)
    else:
        import_module("tensorflow").config.experimental.enable_tensor_float_32_execution(enabled)


def is_tf32_enabled():
    if backend.is_jax_backend():
        return import_module("jax").config.jax_default_matmul_precision != "highest"
    return import_module("tensorflow").config.experimental.tensor_float_32_execution_enabled()


def test_standalone_training_disables_tf32():
    set_tf32(True)
    table = make_numeric_table()
    network = evowire.random_network(3, 0, probability=1, seed=0)
    evowire.train(network, table[["a", "b", "c"]], table["y"], steps=1, engine="stacked")
    assert not is_tf32_enabled()


def test_gpu_run_prints_device_disables_tf32_and_warns_of_nondeterminism(monkeypatch, capsys):
    assert StackedEngine().device_name == (backend.get_gpu_name() or "CPU")
    monkeypatch.setattr(stacked_engine, "get_gpu_name", lambda: "Some GPU")
    monkeypatch.setattr(
        StackedEngine, "fit_networks", lambda _, jobs: CompiledEngine().fit_networks(jobs)
    )
    set_tf32(True)
    with pytest.warns(evowire.EvoWireWarning, match="same seed may give another front"):
        evowire.evolve(
            make_numeric_table(), engine="stacked", generations=1, population=2, verbose=True
        )
    assert "stacked engine (Some GPU)" in capsys.readouterr().err
    assert not is_tf32_enabled()
