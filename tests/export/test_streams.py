"""Tests of the streaming interface and the class functions of both C formats, and of the sketch."""

import subprocess

import numpy as np
import pandas as pd
import pytest

from tests.export.test_chip import STRICT_COMPILER_FLAGS, run_tool
from tests.families.test_signals import (
    build_model_with_all_feature_kinds,
    make_gait_recording,
    make_sales_table,
)
from tests.helpers import SPECIAL_CHARACTER_NAME, make_numeric_table, run_small_search

pytestmark = pytest.mark.toolchain
SANITIZER_FLAGS = ["-fsanitize=undefined,bounds-strict", "-fno-sanitize-recover"]
STREAM_MAIN_SOURCE = """
#include <stdio.h>
#include "m.h"
int main(void) {
    static evowire_stream stream;
    VALUE sample[EVOWIRE_CHANNELS], outputs[EVOWIRE_OUTPUTS];
    int index, i;
    for (index = 0; fread(sample, sizeof sample, 1, stdin); index++) {
        if (index == RESET_INDEX) evowire_stream_reset(&stream);
        if (!evowire_stream_push(&stream, sample, outputs)) continue;
        printf("%d", index);
        for (i = 0; i < EVOWIRE_OUTPUTS; i++) printf(" %.10g", (double)outputs[i]);
        printf("\\n");
    }
    return 0;
}
"""
CLASS_MAIN_SOURCE = """
#include <stdio.h>
#include "m.h"
int main(void) {
    VALUE inputs[EVOWIRE_INPUTS], outputs[EVOWIRE_OUTPUTS];
    while (fread(inputs, sizeof inputs, 1, stdin)) {
        evowire_predict(inputs, outputs);
        puts(evowire_get_class_name(evowire_get_class(outputs)));
    }
    return *evowire_get_class_name(-1) || *evowire_get_class_name(EVOWIRE_CLASSES);
}
"""
# This replaces Arduino's serial port with standard input and output.
SKETCH_MAIN_SOURCE = """
#include <iostream>
struct {
    void begin(int) {}
    bool available() { return std::cin.peek() != EOF; }
    int read() { return std::cin.get(); }
    template <class T> void println(T value, int = 0) { std::cout << value << "\\n"; }
} Serial;
#include "Lib/examples/Predict/Predict.ino"
int main() { setup(); loop(); }
"""


def run_main_source(model, format_name, source, values, directory, reset_index=-1):
    """Build `source` with the export of `model`, and return its output lines for `values`."""
    model.export(format_name, directory / "m.c")
    (directory / "main.c").write_text(source)
    c_type = "float" if format_name == "c" else "int32_t"
    flags = [*SANITIZER_FLAGS, f"-DVALUE={c_type}", f"-DRESET_INDEX={reset_index}", "-std=c99"]
    run_tool("gcc", *STRICT_COMPILER_FLAGS, *flags, "m.c", "main.c", "-lm", cwd=directory)
    data = np.ascontiguousarray(values, "f" if format_name == "c" else "i4").tobytes()
    return subprocess.check_output([directory / "a.out"], input=data).decode().splitlines()


def run_stream(model, format_name, samples, directory, reset_index=-1):
    """Return the indices of the raw `samples` that complete a window, and the decoded outputs."""
    fixed_point = model.fixed_point()
    if format_name == "c-fixed":
        samples = fixed_point.calibration_set.quantize_inputs(samples)
    lines = run_main_source(model, format_name, STREAM_MAIN_SOURCE, samples, directory, reset_index)
    table = np.array([line.split() for line in lines], float)
    outputs = table[:, 1:] if format_name == "c" else fixed_point.decode(table[:, 1:].astype("i4"))
    return table[:, 0].astype(int), outputs


@pytest.mark.parametrize("format_name", ["c", "c-fixed"])
@pytest.mark.parametrize("stride", [5, 16, 21])
def test_stream_gives_predictions_at_each_stride(format_name, stride, tmp_path):
    run = run_small_search(make_gait_recording(), segment=16, stride=stride, group="who")
    model = build_model_with_all_feature_kinds(run)
    recording = make_gait_recording(1, seed=5)[:200]  # It has a time gap before row 100.
    windows, index_columns = model.read_with_index_columns(recording)
    samples = np.transpose(
        [
            recording[column.name] if column.kind == "number" else np.full(200, np.nan)
            for column in model.schema.columns
        ]
    )
    indices, outputs = run_stream(model, format_name, samples, tmp_path, reset_index=100)
    assert indices.tolist() == [*range(15, 100, stride), *range(115, 200, stride)]
    window_mask = np.isin(index_columns["last_row"], indices)
    predictor = model if format_name == "c" else model.fixed_point()
    np.testing.assert_allclose(outputs, predictor.compute_outputs(windows[window_mask]), atol=1e-4)


@pytest.mark.parametrize("format_name", ["c", "c-fixed"])
def test_forecast_stream_fills_missing_values_like_predict(format_name, tmp_path):
    table = make_sales_table().drop(columns=["offer", "date"])
    table.loc[[50, 51, 120, 333], "sold"] = np.nan
    model = build_model_with_all_feature_kinds(run_small_search(table, window=7))
    samples = table[40:140].to_numpy()
    indices, outputs = run_stream(model, format_name, samples, tmp_path)
    predictor = model if format_name == "c" else model.fixed_point()
    expected = predictor.predict(table[40:141])
    assert indices.tolist() == list(range(6, 100)) and np.isfinite(expected[7:]).all()
    np.testing.assert_allclose(outputs[:, 0], expected[7:], rtol=1e-5)


@pytest.mark.parametrize("format_name", ["c", "c-fixed"])
@pytest.mark.parametrize(
    ("labels", "settings"),
    [
        (["größer 1", SPECIAL_CHARACTER_NAME, "a@b%s"], {}),
        (["no", "yes"], {"recall": 0.99, "positive": "no"}),
    ],
)
def test_class_names_equal_predict(format_name, labels, settings, tmp_path):
    table = make_numeric_table(300)
    table["y"] = pd.qcut(table["y"] + 0.3 * table.pop("c"), len(labels), labels).astype(str)
    model = run_small_search(table, **settings).pick()
    is_float = format_name == "c"
    inputs = model.read(table) if is_float else model.fixed_point().encode(table)
    names = run_main_source(model, format_name, CLASS_MAIN_SOURCE, inputs, tmp_path)
    assert names == (model if is_float else model.fixed_point()).predict(table).tolist()
    assert set(names) == set(labels)


def run_sketch(model, text, directory):
    model.export("arduino", directory / "Lib")
    (directory / "main.cpp").write_text(SKETCH_MAIN_SOURCE)
    run_tool("gcc", "-c", "Lib/src/Lib.c", cwd=directory)
    run_tool("g++", *SANITIZER_FLAGS, "-ILib/src", "main.cpp", "Lib.o", cwd=directory)
    return subprocess.check_output([directory / "a.out"], input=text, text=True).splitlines()


def test_sketch_parses_rows_and_rejects_malformed_lines(tmp_path):
    model = run_small_search(make_numeric_table()).pick()
    valid_lines = ["1,-2000,3", "900 800  -7\r", "5, ,7", ",2000,", "\n4 , 5,6"]
    invalid_lines = ["1,2", "1,2,3,4", "1,x,3", "1,2,99999999999", "1.5,2,3"]
    missing = -(2**31)
    rows = [[1, -2000, 3], [900, 800, -7], [5, missing, 7], [missing, 2000, missing], [4, 5, 6]]
    lines = run_sketch(model, "\n".join([*invalid_lines, *valid_lines, ""]), tmp_path)
    assert lines[:6] == ["self-test passed"] + ["expected 3 integers"] * len(invalid_lines)
    fixed_point = model.fixed_point()
    expected = fixed_point.decode(fixed_point.run(np.int32(rows)))[:, 0]
    np.testing.assert_allclose(np.array(lines[6:], float), expected, atol=1e-4)


def test_sketch_replays_a_recording(tmp_path):
    recording = make_gait_recording().drop(columns="time")
    model = run_small_search(recording, segment=20, stride=10, group="who").pick()
    fixed_point = model.fixed_point()
    windows = fixed_point.encode(recording[:400].drop(columns="gait"))
    samples = windows[::2].reshape(400, -1)
    text = "".join(",".join(map(str, sample)) + "\n" for sample in samples.clip(-(2**30)))
    names = run_sketch(model, text, tmp_path)[1:]
    assert names == fixed_point.predict(recording[:400].drop(columns="gait")).tolist()
