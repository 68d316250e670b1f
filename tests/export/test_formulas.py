"""Evaluate formulas with SymPy, LaTeX, NumPy and LibreOffice, and compare with `predict`."""

import re
import runpy
import subprocess
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest
import sympy

import evowire
from tests.export.cases import MODEL_CASES, assert_outputs_close, make_edge_case_rows, require_tool
from tests.helpers import (
    SPECIAL_CHARACTER_NAME,
    make_mixed_table,
    make_numeric_table,
    run_cli,
    run_small_search,
)


def compute_symbol_values_and_outputs(model):
    """Return each symbol's values on rows without missing values, and the model's outputs."""
    table = make_mixed_table().dropna().query("2 < size < 200")[:40]
    values = {name: table[name].to_numpy(float) for name in ("size", SPECIAL_CHARACTER_NAME)}
    values["sold"] = (table["sold"] - pd.Timestamp(0)).dt.days.to_numpy(float)
    values[f"{SPECIAL_CHARACTER_NAME} is missing"] = np.zeros(len(table))
    for feature in model.schema.inputs:
        if isinstance(feature.match_value, int):
            name, label = feature.name.split("=")
            values[feature.name] = 1.0 * (table[name].astype(str).str.lower() == label.lower())
    raw = model.read(table)
    return values, model.schema.decode_outputs(
        model.network.predict(model.schema.encode_inputs(raw))
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", MODEL_CASES)
def test_sympy_expression_matches_predict_in_raw_units(models_by_case, case):
    model = models_by_case[case]
    if case in (
        "binary",
        "two targets",
        "layers",
    ):  # One hidden layer holds all activations, because nesting them is slow to expand.
        additive_activations = [name for name in evowire.ACTIVATIONS if name != "product"]
        dense_network = evowire.random_layers(
            model.schema.network_shape[0], 1, 1, model.schema.network_shape[1], seed=0
        )
        hidden_shape = (len(dense_network.matrices[0]), len(additive_activations) + 1)
        rng = np.random.default_rng(0)
        matrices = (
            rng.normal(0, 0.2, hidden_shape),
            rng.normal(0, 0.2, (hidden_shape[1] + 1, dense_network.shape[1])),
        )
        graph = replace(
            dense_network, matrices=tuple(matrix.astype("f") for matrix in matrices)
        ).to_graph()
        graph.activations[: hidden_shape[1]] = range(hidden_shape[1])
        model = replace(model, network=graph)
    values, expected = compute_symbol_values_and_outputs(model)
    expressions = model.to_sympy()
    if isinstance(expressions, dict):
        assert list(expressions) == list(model.schema.classes or ("price", "cost"))
    formulas = list(expressions.values()) if isinstance(expressions, dict) else [expressions]
    function = sympy.lambdify(list(map(sympy.Symbol, values)), formulas)
    actual = np.broadcast_arrays(*function(*map(np.asarray, values.values())), expected[:, 0])
    assert_outputs_close(model, np.transpose(actual[:-1]), expected)


def test_sympy_folds_scaling_into_linear_coefficients():
    x = np.random.default_rng(0).uniform(100, 200, 100)
    run = run_small_search(
        pd.DataFrame({"volts": x, "y": 3 * x - 7}), max_synapses=2, activations="tanh"
    )
    slope, offset = sympy.Poly(run.pick().to_sympy(), sympy.Symbol("volts")).all_coeffs()
    assert (float(slope), float(offset)) == pytest.approx((3, -7), abs=0.05)


def test_sympy_exponential_of_large_input_does_not_overflow():
    x = 5e4 + np.random.default_rng(0).random(100)
    model = run_small_search(pd.DataFrame({"x": x, "y": np.exp(x - 5e4)}), generations=1).pick()
    network = evowire.random_network(1, 2, probability=1, activations="exponential", seed=0)
    model = replace(model, network=network.replace_weights(0.3 * network.weights))
    actual = sympy.lambdify("x", model.to_sympy())(x)
    np.testing.assert_allclose(actual, model.predict(x[:, None]), 1e-5)


@pytest.mark.parametrize("hidden_count", [2, 9])
def test_latex_evaluates_to_prediction(hidden_count, tmp_path):
    offset_values, unit_values = np.random.default_rng(0).random((2, 100))
    table = pd.DataFrame(
        {"a": 2000 + offset_values, "b": unit_values, "y": offset_values + unit_values}
    )
    activations = ("sin", "tanh", "square", "product")
    network = evowire.random_network(
        2, hidden_count, probability=0.5, activations=activations, seed=1
    )
    model = replace(run_small_search(table, generations=1).pick(), network=network)
    model.export("latex", path := tmp_path / "m.tex")
    text = "\n".join(path.read_text().splitlines()[2:-1])
    for pattern, replacement in (
        (r"\\text\{(\w+)\}", r"\1"),
        (r"h_\{(\d+)\}", r"h\1"),
        (r" \\cdot 10\^\{(-?\d+)\}", r"e\1"),
        (r"\^\{(\d+)\}", r"**\1"),
        (r"\\,", "*"),
        (r"\\left|\\right|[\\{}&]", ""),
    ):
        text = re.sub(pattern, replacement, text)
    exec(
        text, scope := {"a": 2000 + offset_values, "b": unit_values, "sin": np.sin, "tanh": np.tanh}
    )
    outputs = model.schema.decode_outputs(
        network.predict(model.schema.encode_inputs(model.read(table)))
    )
    assert_outputs_close(model, scope["y"][:, None], outputs)


def test_latex_escapes_column_names(models_by_case, tmp_path):
    models_by_case["binary"].export("latex", path := tmp_path / "m.tex")
    assert (
        r"\text{\textless{}b\textgreater{}\&\UseTextSymbol{T1}{\textquotedbl}\$x\$ */ ??/ "
        r"\textless{}/script\textgreater{} [red] \$\textbackslash{}frac\$}"
    ) in path.read_text()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("|x|", r"\textbar{}x\textbar{}"),
        ("a---b", "a-{}-{}-b"),
        ("?`5'", r"?\textasciigrave{}5\textquotesingle{}"),
        ("ΔCO₂", r"\ensuremath{\Delta}CO\ensuremath{{}_2}"),
    ],
)
def test_latex_escapes_characters_that_the_default_font_lacks(name, expected, tmp_path):
    model = run_small_search(make_numeric_table().rename(columns={"y": name}), generations=1).pick()
    model.export("latex", path := tmp_path / "m.tex")
    assert rf"\text{{{expected}}} &=" in path.read_text("utf-8")


@pytest.mark.parametrize("case", MODEL_CASES)
def test_python_export_matches_predict(models_by_case, case, tmp_path):
    (path,) = models_by_case[case].export("python", tmp_path / "m.py")
    assert re.findall(r"^(?:import|from) (\w+)", path.read_text(), re.M) == ["math", "numpy"]
    raw, expected = make_edge_case_rows(models_by_case[case])
    assert_outputs_close(models_by_case[case], runpy.run_path(path)["predict"](raw), expected)


@pytest.mark.toolchain
def test_workbook_matches_predict_in_libreoffice(models_by_case, tmp_path):
    require_tool("soffice")
    table = make_mixed_table(30, seed=1).astype({"colour": object})
    table.loc[:2, "colour"], table.loc[3:5, "size"] = ["amber", None, "red"], [np.nan, 1e9, -5]
    for case in MODEL_CASES:
        models_by_case[case].export("excel", path := tmp_path / f"{case}.xlsx")
        sheet = (workbook := openpyxl.load_workbook(path)).active
        for header_cell, first_cell in sheet.iter_cols(max_row=2):
            assert header_cell.data_type in "sn"
            for row in range(len(table)) if header_cell.value else ():
                cell = sheet.cell(row + 2, header_cell.column)
                if header_cell.value in models_by_case[case].columns:
                    value = table[header_cell.value].astype(object)[row]
                    cell.value = None if pd.isna(value) else value
                elif row:
                    translator = openpyxl.formula.translate.Translator(
                        first_cell.value, first_cell.coordinate
                    )
                    cell.value = translator.translate_formula(cell.coordinate)
        workbook.save(path)
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", "--convert-to", "xlsx", "--outdir", "out"]
    subprocess.run([*command, *(f"{case}.xlsx" for case in MODEL_CASES)], cwd=tmp_path, check=True)
    for case in MODEL_CASES:
        model, recalculated = (
            models_by_case[case],
            pd.read_excel(tmp_path / f"out/{case}.xlsx", engine="calamine"),
        )
        expected, first_cell = model.compute_outputs(model.read(table)), len(model.columns)
        assert_outputs_close(
            model,
            recalculated.iloc[:, first_cell : first_cell + expected.shape[1]].to_numpy(),
            expected,
        )


def test_small_network_is_one_formula_and_names_stay_text(tmp_path):
    x = np.random.default_rng(0).random((100, 3))
    table = pd.DataFrame(x, columns=["=1+1", "b", "c"]).assign(y=x[:, 0])
    run = run_small_search(table, max_synapses=8, out=tmp_path / "run")
    command = ("export", run.path, "--format", "excel", "--out")
    assert run_cli(*command, tmp_path / "m.xlsx").exit_code == 0
    sheet = openpyxl.load_workbook(tmp_path / "m.xlsx").active
    assert (sheet["A1"].value, sheet["A1"].data_type) == ("=1+1", "s")
    assert [cell.data_type for cell in sheet[2]] == ["n"] * len(run.pick().columns) + ["f"]
    assert "end in .xlsx" in run_cli(*command, tmp_path / "m.csv").stderr


def test_sympy_rejects_too_many_terms(models_by_case):
    dense_network = evowire.random_network(3, 30, probability=1, seed=0)
    with pytest.raises(evowire.InputError, match="name each neuron"):
        replace(models_by_case["evolved"], network=dense_network).to_sympy()
