"""Run each export in its target runtime, and compare its outputs with `predict`."""

import ctypes
import json
import re
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from ai_edge_litert.interpreter import Interpreter

import evowire
from evowire.network.backend import load_keras
from evowire.network.neurons import ACTIVATION_NAMES, apply_activation
from tests.export.cases import MODEL_CASES, assert_outputs_close, make_edge_case_rows, require_tool
from tests.helpers import (
    SPECIAL_CHARACTER_NAME,
    make_graph_with_all_activations,
    make_mixed_table,
    run_small_search,
)

STRICT_GCC_COMMAND = [
    "gcc",
    "-std=c99",
    "-Wall",
    "-Wextra",
    "-pedantic",
    "-Wdouble-promotion",
    "-Werror",
    "-Os",
]
FILE_SUFFIXES = {"keras": "keras", "onnx": "onnx", "litert": "tflite", "c": "c"}
STANDALONE_KERAS_SCRIPT = """
import sys
sys.modules["evowire"] = None
import keras, numpy as np
for path in sys.argv[1:]:
    model = keras.saving.load_model(path)
    np.save(path + ".out", model(np.load(path + ".npy")))
    print(sum(np.prod(weight.shape) for weight in model.trainable_weights))
"""


def run_gcc(*arguments):
    require_tool("gcc")
    subprocess.run([*STRICT_GCC_COMMAND, *arguments], check=True)


def run_c(path, raw, output_count):
    run_gcc("-shared", "-fPIC", path, "-o", f"{path}.so", "-lm")
    outputs, predict_function = (
        np.zeros((len(raw), output_count), np.float32),
        ctypes.CDLL(f"{path}.so").evowire_predict,
    )
    for row, output_row in zip(raw, outputs, strict=True):
        predict_function(ctypes.c_void_p(row.ctypes.data), ctypes.c_void_p(output_row.ctypes.data))
    return outputs


def run_onnx(path, raw, output_count):
    return onnxruntime.InferenceSession(str(path)).run(None, {"columns": raw})[0]


def run_litert(path, raw, output_count):
    (result,) = Interpreter(str(path)).get_signature_runner()(columns=raw).values()
    return result


@pytest.mark.keras
@pytest.mark.toolchain
@pytest.mark.parametrize("case", MODEL_CASES)
@pytest.mark.parametrize(
    ("format_name", "run_export"), [("c", run_c), ("onnx", run_onnx), ("litert", run_litert)]
)
def test_export_matches_predict(models_by_case, case, format_name, run_export, tmp_path):
    model, path = models_by_case[case], tmp_path / f"model.{FILE_SUFFIXES[format_name]}"
    model.export(format_name, path)
    raw, expected = make_edge_case_rows(model)
    assert_outputs_close(model, run_export(path, raw, expected.shape[1]), expected)


@pytest.mark.keras
@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("format_name", "run_export"), [("c", run_c), ("onnx", run_onnx), ("litert", run_litert)]
)
def test_large_offsets_use_stated_origin(format_name, run_export, tmp_path):
    pressure_fraction, hour_fraction = np.random.default_rng(0).random((2, 200))
    timestamps = pd.Timestamp("2024-05-01") + pd.to_timedelta(3600 * hour_fraction, "s")
    table = pd.DataFrame(
        {
            "p": 1e7 + pressure_fraction,
            "at": timestamps,
            "y": 5e6 + np.sin(3 * pressure_fraction) + hour_fraction,
        }
    )
    model, path = run_small_search(table).pick(), tmp_path / f"model.{FILE_SUFFIXES[format_name]}"
    with pytest.warns(evowire.EvoWireWarning) as caught_warnings:
        model.export(format_name, path)
    input_warning, output_warning = (
        str(warning.message)
        for warning in caught_warnings
        if warning.category is evowire.EvoWireWarning
    )
    assert (
        "takes 'p' minus 10000000, 'at' minus" in input_warning
        and "returns 'y' minus 5000000" in output_warning
    )
    actual = run_export(path, np.ascontiguousarray(model.read(table), np.float32), 1)[:, 0]
    np.testing.assert_allclose(actual, model.predict(table) - 5e6, atol=1e-4 * table["y"].std())


@pytest.mark.toolchain
def test_export_mismatch_raises_error(regression_run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "evowire.export.c_source._format_float", lambda value: f"{1.1 * value + 0.1:e}f"
    )
    run_gcc("--version")
    with pytest.raises(evowire.EvoWireError, match=r"self-test|differs from predict"):
        regression_run.export("c", tmp_path / "m.c")


@pytest.mark.keras
def test_keras_file_matches_to_keras(models_by_case, tmp_path):
    layers = (evowire.Layer("sin", l2=0.01, dropout=0.25), evowire.Layer("mish", l1=0.5))
    (input_count, output_count), rng = (
        models_by_case["evolved"].schema.network_shape,
        np.random.default_rng(0),
    )
    shapes = ((input_count + 1, 3), (4, 2), (3, output_count))
    stack = evowire.Stack(layers, tuple(rng.normal(0, 0.3, shape).astype("f") for shape in shapes))
    for model in (replace(models_by_case["evolved"], network=stack), models_by_case["binary"]):
        model.export("keras", path := tmp_path / "m.keras")
        loaded_model, built_model = load_keras().saving.load_model(path), model.to_keras()
        rows, expected = make_edge_case_rows(model)
        assert_outputs_close(model, np.asarray(loaded_model(rows)), expected)
        assert [type(layer) for layer in loaded_model.layers] == [
            type(layer) for layer in built_model.layers
        ]
        assert np.allclose(sum(loaded_model.losses), sum(built_model.losses))
        for loaded_weight, built_weight in zip(
            loaded_model.weights, built_model.weights, strict=True
        ):
            assert (
                np.array_equal(loaded_weight, built_weight)
                and loaded_weight.trainable == built_weight.trainable
            )


@pytest.mark.keras
def test_keras_files_load_without_evowire(models_by_case, regression_run, tmp_path):
    paths = {case: tmp_path / f"{case}.keras" for case in MODEL_CASES}
    for case, path in paths.items():
        models_by_case[case].export("keras", path)
        np.save(f"{path}.npy", make_edge_case_rows(models_by_case[case])[0])
    paths["evolved"].write_bytes((regression_run.path / "model.keras").read_bytes())
    command = [sys.executable, "-c", STANDALONE_KERAS_SCRIPT, *paths.values()]
    for path in paths.values():
        modules = re.findall(
            r'"module": "(.*?)"', zipfile.ZipFile(path).read("config.json").decode()
        )
        assert {name for name in modules if ".src" in name} <= {"keras.src.models.functional"}
    weight_counts = subprocess.run(
        command, cwd=tmp_path, check=True, capture_output=True, text=True
    ).stdout.split()
    for (case, path), weight_count in zip(paths.items(), weight_counts, strict=True):
        assert int(weight_count) == models_by_case[case].synapses
        assert_outputs_close(
            models_by_case[case],
            np.load(f"{path}.out.npy"),
            make_edge_case_rows(models_by_case[case])[1],
        )


def test_json_description_documents_inputs(regression_run):
    inputs = json.loads((regression_run.path / "model.keras.json").read_text())["inputs"]
    assert [entry["name"] for entry in inputs] == list(make_mixed_table().columns[:-1])
    assert [entry["name"] for entry in inputs if entry["read"]] == regression_run.pick().columns
    assert inputs[3]["codes"] == {"blue": 0, "green": 1, "red": 2}
    assert (
        inputs[2]["training_range"][1]
        == make_mixed_table()["size"].iloc[regression_run.dataset.train_indices].max()
    )
    assert "1970" in inputs[5]["unit"]


def measure_compiled_export(model, path, **options):
    model.export("c", path, **options)
    run_gcc("-c", "-ffunction-sections", "-fdata-sections", path, "-o", f"{path}.all")
    entry_symbol = options.get("prefix", "evowire") + "_predict"  # without the self-test
    subprocess.run(
        ["ld", "-r", "--gc-sections", "-e", entry_symbol, f"{path}.all", "-o", f"{path}.o"],
        check=True,
    )
    tool_outputs = (
        subprocess.check_output([tool, f"{path}.o"], text=True) for tool in ("size", "nm")
    )
    return int(next(tool_outputs).split()[9]), next(tool_outputs)


@pytest.mark.toolchain
@pytest.mark.parametrize("case", ["binary", "two targets"])
def test_relu_network_needs_no_library_and_accepts_prefix(models_by_case, case, tmp_path):
    network = evowire.random_network(
        models_by_case[case].schema.network_shape[0],
        5,
        models_by_case[case].schema.network_shape[1],
        probability=0.9,
        activations="relu",
        seed=0,
    )
    symbols = measure_compiled_export(
        replace(models_by_case[case], network=network), tmp_path / "m.c", prefix="pump"
    )[1]
    assert " T pump_predict" in symbols and "evowire" not in symbols
    assert set(re.findall(r" U (\w+)", symbols)) <= {"__stack_chk_fail"}


@pytest.mark.toolchain
def test_fifty_synapses_compile_to_under_2_kb(models_by_case, tmp_path):
    model = models_by_case["binary"]
    assert model.synapses >= 50 and set(model.network.hidden_activations) == set(ACTIVATION_NAMES)
    code_sizes = []
    for max_synapses in (50, 15):
        network = model.network
        while network.synapses > max_synapses:
            network = evowire.wire(
                network, remove=[np.flatnonzero(network.source < network.inputs)[0]]
            )
        code_sizes.append(
            measure_compiled_export(replace(model, network=network), tmp_path / "m.c")[0]
        )
    assert code_sizes[1] < code_sizes[0] < 2000


def test_special_characters_stay_inside_c_comment(models_by_case, tmp_path):
    models_by_case["binary"].export("c", tmp_path / "m.c")
    comment, _ = (tmp_path / "m.c").read_text().split("*/", 1)
    assert json.loads(re.search(r'\[4\] (".*?"): ', comment)[1]) == SPECIAL_CHARACTER_NAME
    with pytest.raises(evowire.InputError, match="not a C name"):
        models_by_case["binary"].export("c", tmp_path / "m.c", prefix="a;b")


def test_missing_extra_error_names_install_command(regression_run, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(evowire.InputError, match=r"pip install '\.\[onnx\]'"):
        regression_run.export("onnx", tmp_path / "m.onnx")


def test_equations_evaluate_to_prediction():
    table = make_mixed_table()[["size", "colour", "price"]]
    model = run_small_search(table).pick()
    model = replace(model, network=make_graph_with_all_activations(*model.schema.network_shape))
    functions = {
        name: (lambda x, name=name: apply_activation(name, np.float64(x)))
        for name in ACTIVATION_NAMES
    }
    scope = functions | {"log": np.log} | table.iloc[0].drop("price").to_dict()
    exec(
        re.sub(
            r"(`[^`]*`|\b(?:log_)?size)'",
            lambda name: "_" + re.sub(r"\W", "", name[1]),
            model.equations(),
        ),
        scope,
    )
    assert scope["price"] == pytest.approx(model.predict(table[:1])[0], rel=1e-5)


def test_equations_keep_precision_and_distinct_symbols():
    offset_values, underscore_values, h1_values = np.random.default_rng(0).random((3, 100))
    table = pd.DataFrame(
        {
            "a b": 1e9 + offset_values,
            "a_b": underscore_values,
            "h1": h1_values,
            "y": offset_values + underscore_values + h1_values,
        }
    )
    model = replace(
        run_small_search(table, generations=1).pick(), network=make_graph_with_all_activations()
    )
    scope = {
        name: (lambda x, name=name: apply_activation(name, np.float64(x)))
        for name in ACTIVATION_NAMES
    }
    scope |= {
        "log": np.log,
        "spaced": table["a b"][0],
        "a_b": underscore_values[0],
        "h1": h1_values[0],
    }
    exec(model.equations().replace("`a b`", "spaced").replace("'", "_"), scope)
    assert scope["y"] == pytest.approx(model.predict(table[:1])[0], rel=1e-5)
    assert scope["h1"] == h1_values[0]
