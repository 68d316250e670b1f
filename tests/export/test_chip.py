"""Tests of the integer C and of firmware projects, with real compilers and emulators."""

import ctypes
import pickle
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import evowire
from evowire.families.feedforward import DEFAULT_ACTIVATIONS
from evowire.integer.calibration import CalibrationSet
from evowire.integer.compilation import compile_network
from experiments.chip import toolchain
from tests.export.cases import MODEL_CASES, assert_outputs_close, make_edge_case_rows, require_tool
from tests.helpers import make_mixed_table, make_numeric_table, run_cli, run_small_search

STRICT_COMPILER_FLAGS = ["-Wall", "-Wextra", "-pedantic", "-Werror", "-Os"]
AVR_COMPILER_FLAGS = [
    "-mmcu=atmega2560",
    "-ffunction-sections",
    "-fdata-sections",
    "-Wl,--gc-sections",
]
ARDUINO_CORE_DIRECTORY = Path("/usr/share/arduino/hardware/arduino/avr")
STDIO_MAIN_SOURCE = """
#include <stdio.h>
#include "m.h"
int main(void) {
    int32_t inputs[EVOWIRE_INPUTS], outputs[EVOWIRE_OUTPUTS];
    while (fread(inputs, sizeof inputs, 1, stdin)) {
        evowire_predict(inputs, outputs);
        fwrite(outputs, sizeof outputs, 1, stdout);
    }
    return evowire_self_test();
}
"""
AVR_MAIN_SOURCE = """
#include <avr/io.h>
#include <avr/sleep.h>
#include "integer.h"
#include "floating.h"
static void write_char(char character) { while (!(UCSR0A & 1 << UDRE0)) {} UDR0 = character; }
int main(void) {
    UCSR0B = 1 << TXEN0;
    write_char('=');
    write_char('0' + integer_self_test());
    write_char('0' + floating_self_test());
    write_char('\\n');
    write_char(' ');
    sleep_mode();
    return 0;
}
"""


def run_tool(tool, *arguments, **options):
    require_tool(tool)
    command = [tool, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, timeout=60, **options)


def make_extreme_inputs(valid_inputs):
    """Return int32 rows: `valid_inputs`, boundary values, values of random bit widths, and mixes.

    A mixed row is one of `valid_inputs` with about a third of its values set to boundary values.
    """
    rng = np.random.default_rng(0)
    shape = (1000, *valid_inputs.shape[1:])
    boundary_rows = rng.choice([-(2**31), 1 - 2**31, -1, 0, 1, 2**31 - 1], shape)
    random_rows = rng.integers(-(2**31), 2**31, shape) >> rng.integers(32, size=shape)
    row_count = len(valid_inputs)
    mixed_rows = np.where(random_rows[:row_count] % 3, valid_inputs, boundary_rows[:row_count])
    return np.vstack([valid_inputs, boundary_rows, random_rows, mixed_rows], dtype="i4")


def assert_sanitized_c_matches_fixed_point(model, output_directory, valid_inputs=None):
    model.export("c-fixed", output_directory / "m.c")
    (output_directory / "main.c").write_text(STDIO_MAIN_SOURCE)
    flags = ["-std=c99", "-fsanitize=undefined,bounds-strict", "-fno-sanitize-recover"]
    run_tool("gcc", *STRICT_COMPILER_FLAGS, *flags, "m.c", "main.c", cwd=output_directory)
    fixed_point = model.fixed_point()
    if valid_inputs is None:
        valid_inputs = fixed_point.encode(make_mixed_table(200, seed=1))
    inputs = make_extreme_inputs(valid_inputs)
    actual_bytes = subprocess.check_output([output_directory / "a.out"], input=inputs.tobytes())
    assert actual_bytes == fixed_point.run(inputs).tobytes()


@pytest.mark.toolchain
@pytest.mark.parametrize("case", MODEL_CASES)
def test_c_is_bit_exact_without_undefined_behavior(models_by_case, case, tmp_path):
    assert_sanitized_c_matches_fixed_point(models_by_case[case], tmp_path)
    _, source = (tmp_path / "m.c").read_text().split("*/", 1)
    source = source.replace("FLOAT(address) pgm_read_float", "")
    assert not re.search(r"float|double|math\.h|alloc", source)


@pytest.mark.toolchain
@pytest.mark.parametrize("seed", range(6))
def test_c_is_bit_exact_for_heavy_tailed_weights(regression_run, seed, tmp_path):
    graph = evowire.random_network(
        regression_run.schema.network_shape[0],
        8,
        probability=0.3,
        activations=evowire.ACTIVATIONS,
        seed=seed,
    )
    scales = np.random.default_rng(seed).lognormal(-0.5, 1.5, graph.synapses)
    model = replace(regression_run.pick(), network=graph.replace_weights(graph.weights * scales))
    assert_sanitized_c_matches_fixed_point(model, tmp_path)


@pytest.mark.parametrize("case", MODEL_CASES)
def test_quantization_error_is_small_relative_to_model_error(models_by_case, case):
    model = models_by_case[case]
    table = make_mixed_table(400, seed=2)
    raw_rows = model.read(table)
    expected = model.compute_outputs(raw_rows)
    actual = model.fixed_point().compute_outputs(raw_rows)
    if model.schema.classes:
        assert np.quantile(abs(actual - expected), 0.98) < 0.04
    else:
        y_true = np.c_[table["price"], np.exp(table["price"] / 3)][:, : expected.shape[1]]
        expected, actual, y_true = map(model.schema.encode_targets, (expected, actual, y_true))
        model_error = np.sqrt(((expected - y_true) ** 2).mean())
        assert np.quantile(abs(actual - expected), 0.98) < 0.2 * model_error


@pytest.mark.parametrize("name", evowire.ACTIVATIONS)
def test_large_pre_activation_keeps_precision(name):
    table = make_numeric_table(400)
    edges = np.int32([[0, 1, 4], [4, 4, 5]])
    model = run_small_search(table, generations=1, population=2).pick()
    activation_codes = np.uint8([evowire.ACTIVATIONS.index(name), 0])
    graph = evowire.Graph(3, 1, activation_codes, *edges, np.float32([25, 12, 1]))
    output_std = graph.predict(model.schema.encode_inputs(model.read(table))).std()
    model = replace(model, network=graph.replace_weights([25, 12, 1 / output_std]))
    expected = model.predict(table)
    assert np.std(model.fixed_point().predict(table) - expected) < 0.1 * np.std(
        expected - table["y"]
    )


@pytest.mark.parametrize("gain", [17, 25])
def test_extreme_logit_keeps_precision_in_other_rows(gain):
    table = make_numeric_table().assign(y=lambda frame: np.digitize(frame["y"], [-0.3, 0.3]))
    model = run_small_search(table, generations=1, task="classification").pick()
    activation_codes = np.uint8([evowire.ACTIVATIONS.index("exponential"), 0, 0, 0])
    edges = np.int32([[0, 1, 4, 2], [4, 5, 6, 7]])
    model = replace(
        model, network=evowire.Graph(3, 3, activation_codes, *edges, np.float32([gain, 9, -1, 9]))
    )
    raw_rows = model.read(table)
    assert (
        abs(model.fixed_point().compute_outputs(raw_rows) - model.compute_outputs(raw_rows)).mean()
        < 0.01
    )


def test_only_cancelling_sums_use_64_bits():
    base, difference, noise = np.random.default_rng(0).uniform(-1, 1, (3, 400))
    table = pd.DataFrame(
        {"a": base, "near_a": base + difference / 2000, "c": noise, "y": difference + noise}
    )
    model = run_small_search(table, generations=1).pick()
    x = model.schema.encode_inputs(model.read(table))
    y = model.schema.encode_targets(table[["y"]].to_numpy())
    weights = np.linalg.lstsq(np.c_[x, np.ones(400)].astype(float), y[:, 0])[0]
    model = replace(
        model, network=evowire.random_network(3, 0, probability=1).replace_weights(weights)
    )
    fixed_point = model.fixed_point()
    assert np.std(fixed_point.predict(table) - table["y"]) < 0.005
    assert fixed_point.program.operation_counts["multiply64"]
    small_model = run_small_search(make_numeric_table()).pick(max_synapses=3)
    assert not small_model.fixed_point().program.operation_counts["multiply64"]


def test_integer_inputs_are_unscaled_and_output_saturates():
    counts = np.random.default_rng(0).integers(0, 4096, 300)
    table = pd.DataFrame({"adc": counts, "volts": counts * 3.3 / 4096})
    fixed_point = run_small_search(table, max_synapses=2).pick().fixed_point()
    assert fixed_point.encode(pd.DataFrame({"adc": [17, None]})).tolist() == [[17], [-(2**31)]]
    inputs = np.r_[1 - 2**31, -(10**6), 0, 2048, 10**6, 2**31 - 1][:, None]
    volts = fixed_point.decode(fixed_point.run(inputs))[:, 0]
    assert volts[0] == volts[1] < 0 and volts[4] == volts[5] > 3.3
    assert volts[2:4] == pytest.approx([0, 1.65], abs=0.01)
    with pytest.raises(evowire.InputError, match="int32"):
        fixed_point.run([[0.5]])


@pytest.mark.toolchain
def test_cost_estimates_match_toolchain(regression_run, multiclass_run, tmp_path):
    require_tool("arm-none-eabi-gcc")
    require_tool("qemu-system-arm")
    relative_errors = []
    for run in (regression_run, multiclass_run):
        for model in run.models[:: len(run.models) // 4 + 1]:
            fixed_point = model.fixed_point()
            source = model.export("c-fixed", tmp_path / "m.c")[0]
            inputs = fixed_point.encode(make_mixed_table(12))
            outputs, instructions, stack_bytes = toolchain.run_in_emulator(
                source, inputs, fixed_point.program.output_count
            )
            assert np.array_equal(outputs, fixed_point.run(inputs))
            for name, measured_cost in (
                ("flash", toolchain.measure_flash_bytes(source)),
                ("instructions", instructions),
                ("ram", stack_bytes),
            ):
                relative_errors.append(
                    abs(model.front_row[name] - measured_cost) / (measured_cost + 100)
                )
    assert np.median(relative_errors) < 0.05 and max(relative_errors) < 0.2


def test_costs_work_as_objectives_and_pick_limits(tmp_path):
    run = run_small_search(
        make_numeric_table(),
        objectives="test_error,flash",
        generations=6,
        refit=False,
        out=tmp_path / "r",
    )
    front = run.front.sort_values("flash")
    assert front["test_error"].is_monotonic_decreasing
    for name in ("flash", "instructions", "ram"):
        cost_limit = int(front[name].median())
        model = run.pick(**{f"max_{name}": cost_limit}, tolerance=0)
        assert model.test_error == front["test_error"][front[name] <= cost_limit].min()
        assert model.front_row[name] == model.fixed_point().costs[name]
    assert "the smallest has" in run_cli("show", run.path, "--max-flash", 1).stderr
    arguments = ("--max-flash", 10**6, "--format", "c-fixed", "--out", tmp_path / "m.c")
    stdout = run_cli("export", run.path, *arguments).stdout
    model = run.pick(max_flash=10**6)
    holdout_table = make_numeric_table().iloc[run.dataset.holdout_indices]
    error = np.sqrt(np.mean((model.fixed_point().predict(holdout_table) - holdout_table["y"]) ** 2))
    printed_errors = re.search(r"holdout_error (\S+) in integers, (\S+) in floats", stdout).groups()
    expected = pytest.approx([error, model.holdout_error], rel=1e-3, abs=1e-7)
    assert list(map(float, printed_errors)) == expected


@pytest.mark.toolchain
def test_two_models_link_into_one_cpp_program(models_by_case, tmp_path):
    models_by_case["evolved"].export("c-fixed", tmp_path / "a.c", prefix="first")
    models_by_case["layers"].export("c-fixed", tmp_path / "b.c", prefix="second")
    models_by_case["two targets"].export("c", tmp_path / "c.c", prefix="third")
    self_test_calls = " + ".join(f"{name}_self_test()" for name in ("first", "second", "third"))
    includes = "".join(f'#include "{name}.h"\n' for name in "abca")
    (tmp_path / "main.cpp").write_text(
        f"{includes}int main() {{ return {self_test_calls} + SECOND_OUTPUTS - 3; }}\n"
    )
    run_tool("gcc", *STRICT_COMPILER_FLAGS, "-c", "a.c", "b.c", "c.c", cwd=tmp_path)
    run_tool("g++", *STRICT_COMPILER_FLAGS, "main.cpp", "a.o", "b.o", "c.o", cwd=tmp_path)
    subprocess.run([tmp_path / "a.out"], check=True)


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("format_name", "original", "replacement"),
    [("c", "x += ", "x -= "), ("c-fixed", "(void)inputs;", "outputs[0]++;")],
)
def test_self_test_detects_corrupted_code(
    regression_run, format_name, original, replacement, tmp_path
):
    source = regression_run.export(format_name, tmp_path / "m.c")[0]
    source.write_text(source.read_text().replace(original, replacement))
    run_tool("gcc", "-shared", "-fPIC", source, "-o", tmp_path / "m.so", "-lm")
    assert ctypes.CDLL(tmp_path / "m.so").evowire_self_test() > 0


@pytest.mark.toolchain
def test_c_formats_run_on_avr_with_tables_in_flash(models_by_case, tmp_path):
    models_by_case["binary"].export("c-fixed", tmp_path / "integer.c", prefix="integer")
    models_by_case["binary"].export("c", tmp_path / "floating.c", prefix="floating")
    (tmp_path / "main.c").write_text(AVR_MAIN_SOURCE)
    run_tool(
        "avr-gcc",
        "-std=c99",
        *STRICT_COMPILER_FLAGS,
        *AVR_COMPILER_FLAGS,
        "main.c",
        "integer.c",
        "floating.c",
        "-lm",
        cwd=tmp_path,
    )
    assert run_tool("avr-size", "a.out", cwd=tmp_path).stdout.split()[7:9] == [b"0", b"0"]
    result = run_tool("simavr", "-m", "atmega2560", "-f", "16000000", "a.out", cwd=tmp_path)
    assert b"=00" in result.stdout + result.stderr


@pytest.mark.toolchain
def test_arduino_sketch_builds_and_passes_self_test(regression_run, tmp_path):
    require_tool("avr-g++")
    require_tool("simavr")
    library_directory = tmp_path / "Price"
    paths = regression_run.export("arduino", library_directory)
    assert {path.name for path in paths} == {
        "library.properties",
        "Price.c",
        "Price.h",
        "Predict.ino",
    }
    sketch = (library_directory / "examples/Predict/Predict.ino").read_text()
    (tmp_path / "sketch.cpp").write_text(
        sketch.replace("void loop() {", 'void loop() { Serial.flush(); cli(); __asm__("sleep");')
    )
    core_directory = ARDUINO_CORE_DIRECTORY / "cores/arduino"
    core_sources = [
        core_directory / f"{name}.cpp"
        for name in ("main", "HardwareSerial", "HardwareSerial0", "Print", "abi")
    ]
    board_flags = [
        "-Os",
        "-w",
        "-DF_CPU=16000000L",
        "-DDECIMAL_DIG=17",
        f"-I{core_directory}",
        f"-I{ARDUINO_CORE_DIRECTORY}/variants/mega",
        *AVR_COMPILER_FLAGS,
    ]
    run_tool(
        "avr-gcc",
        *board_flags,
        "-c",
        library_directory / "src/Price.c",
        core_directory / "wiring.c",
        core_directory / "hooks.c",
        cwd=tmp_path,
    )
    arguments = [
        "-std=gnu++11",
        "-include",
        "Arduino.h",
        f"-I{library_directory}/src",
        "sketch.cpp",
        *core_sources,
    ]
    run_tool("avr-g++", *board_flags, *arguments, "Price.o", "wiring.o", "hooks.o", cwd=tmp_path)
    result = run_tool("simavr", "-m", "atmega2560", "-f", "16000000", "a.out", cwd=tmp_path)
    assert b"self-test passed" in result.stdout + result.stderr


def test_export_does_not_overwrite_user_files(regression_run, tmp_path):
    (tmp_path / "m.h").write_text("user content")
    with pytest.warns(evowire.EvoWireWarning, match="No header"):
        assert regression_run.export("c", tmp_path / "m.c") == [tmp_path / "m.c"]
    *_, sketch = regression_run.export("arduino", tmp_path / "Lib")
    sketch.write_text("user content")
    regression_run.export("arduino", tmp_path / "Lib")
    (tmp_path / "Lib/src/Lib.c").write_text("user content")
    with pytest.raises(evowire.InputError, match="would replace"):
        regression_run.export("arduino", tmp_path / "Lib")
    assert {
        path.read_text() for path in (tmp_path / "m.h", sketch, tmp_path / "Lib/src/Lib.c")
    } == {"user content"}


def test_pickled_model_quantizes_without_dataset(regression_run):
    model = pickle.loads(pickle.dumps(regression_run.pick()))
    assert model.get_dataset() is None
    differences = model.fixed_point().predict(make_mixed_table()) - model.predict(
        make_mixed_table()
    )
    assert np.quantile(abs(differences), 0.9) < 0.01


@pytest.mark.keras
@pytest.mark.parametrize("case", ["evolved", "binary", "two targets", "layers"])
def test_litert_runs_in_tflite_micro(models_by_case, case, tmp_path):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")  # only for Linux
    assert set(DEFAULT_ACTIVATIONS["synapses"]) <= set(
        models_by_case["binary"].network.hidden_activations
    )
    path = tmp_path / "m.tflite"
    models_by_case[case].export("litert", path)
    interpreter = runtime.Interpreter.from_file(str(path))
    raw_rows, expected = make_edge_case_rows(models_by_case[case])
    actual = []
    for row in raw_rows:
        interpreter.set_input(row[None], 0)
        interpreter.invoke()
        actual.append(interpreter.get_output(0)[0].copy())
    assert_outputs_close(models_by_case[case], np.array(actual), expected)


@pytest.mark.slow
def test_sum_of_4000_terms_compiles():
    x = np.random.default_rng(0).normal(size=(40, 4000))
    model = run_small_search(x, x[:, 0], generations=1, population=2).pick()
    linear_network = evowire.Stack((), (np.full((4001, 1), 0.01, "f"),))
    model = replace(model, network=linear_network)
    assert np.std(model.fixed_point().predict(x) - model.predict(x)) < 0.05


@pytest.fixture(scope="module")
def count_table_and_model():
    """Return a table of categorical and small-integer inputs, and a model trained on it.

    The inputs' resolution of 1 is much lower than that of the network's constants.
    """
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "flag": rng.integers(2, size=400),
            "kind": rng.choice(list("abc"), 400),
            "level": rng.integers(5, size=400),
            "count": rng.lognormal(1, 1.5, 400).astype(int),
        }
    )
    table["y"] = np.log1p(table["count"]) + table["flag"] * table["level"]
    return table, run_small_search(table, target="y").pick()


# Indicators give exact zeros here, at which log and reciprocal are singular.
@pytest.mark.parametrize("neuron", sorted({*evowire.ACTIVATIONS} - {"log", "reciprocal"}))
def test_integer_inputs_do_not_round_constants(count_table_and_model, neuron):
    table, model = count_table_and_model
    assert any(feature.log_offset for feature in model.schema.inputs)
    calibration_set = replace(
        CalibrationSet.from_dataset(model.schema, model.get_dataset()), y=None
    )
    raw_rows = calibration_set.raw_rows
    for seed in range(12):
        graph = evowire.random_network(
            model.schema.network_shape[0], 3, probability=0.25, activations=(neuron,), seed=seed
        )
        graph = graph.replace_weights(np.random.default_rng(seed).normal(0, 0.4, graph.synapses))
        program = compile_network(graph, calibration_set)
        actual = calibration_set.dequantize_outputs(
            program.compute_outputs(calibration_set.quantize_inputs(raw_rows))
        )
        assert (
            abs(actual - graph.predict_targets(raw_rows, model.schema)).max()
            < 0.02 * table["y"].std()
        )
