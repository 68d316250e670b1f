"""Keras models and files compute in float32, whatever the program's global dtypes are."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

import evowire
from evowire.network.backend import load_keras
from tests.export.cases import assert_outputs_close, make_edge_case_rows
from tests.export.test_exports import run_litert
from tests.families.test_genomes import make_random_inputs, make_search_space

pytestmark = pytest.mark.keras

GLOBAL_DTYPES = [("mixed_float16", "float32"), ("bfloat16", "float16")]


@contextmanager
def set_global_dtypes(policy, floatx):
    config = load_keras().config
    config.set_dtype_policy(policy)
    config.set_floatx(floatx)
    try:
        yield
        assert (config.dtype_policy().name, config.floatx()) == (policy, floatx)
    finally:
        config.set_floatx("float32")
        config.set_dtype_policy("float32")


@pytest.mark.parametrize("dtypes", GLOBAL_DTYPES)
@pytest.mark.parametrize("case", ["evolved", "stack"])
def test_table_model_ignores_global_dtypes(models_by_case, case, dtypes, tmp_path):
    model = models_by_case["evolved"]
    if case == "stack":
        rng, (input_count, output_count) = np.random.default_rng(0), model.schema.network_shape
        shapes = ((input_count + 1, 3), (4, output_count))
        matrices = tuple(rng.normal(0, 0.3, shape).astype("f") for shape in shapes)
        model = replace(model, network=evowire.Stack((evowire.Layer("sin"),), matrices))
    raw, expected = make_edge_case_rows(model)
    with set_global_dtypes(*dtypes):
        model.export("keras", path := tmp_path / "model.keras")
        for keras_model in (load_keras().saving.load_model(path), model.to_keras()):
            assert_outputs_close(model, np.asarray(keras_model(raw)), expected)


def test_litert_export_ignores_global_dtypes(models_by_case, tmp_path):
    model = models_by_case["evolved"]
    with set_global_dtypes(*GLOBAL_DTYPES[1]):
        model.export("litert", path := tmp_path / "model.tflite")
    raw, expected = make_edge_case_rows(model)
    assert_outputs_close(model, run_litert(path, raw, 1), expected)


@pytest.mark.parametrize("case", ["images", "padded steps", "graphs"])
def test_layered_network_ignores_global_dtypes(case, tmp_path):
    rng, family_space = np.random.default_rng(0), make_search_space(case)
    network, x = family_space.sample_network(rng), make_random_inputs(family_space.io_spec, rng)
    expected = np.asarray(network.to_keras()(x))
    with set_global_dtypes(*GLOBAL_DTYPES[0]):
        network.to_keras().save(path := tmp_path / "model.keras")
        actual = load_keras().saving.load_model(path)(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
