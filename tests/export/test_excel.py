"""Workbooks stay within Excel's limits, and predict the same under a decimal-comma locale."""

import subprocess
from dataclasses import replace

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl.formula import Tokenizer
from openpyxl.formula.translate import Translator

import evowire
from evowire.network.stack import Layer, Stack
from tests.export.cases import assert_outputs_close, require_tool
from tests.helpers import run_small_search

ROW_COUNT = 120
LONG_LABEL = 'a "long" label 😀 ' * 30
LOCALE_SETTING = """<?xml version="1.0"?>
<oor:items xmlns:oor="http://openoffice.org/2001/registry">
<item oor:path="/org.openoffice.Setup/L10N">
<prop oor:name="ooSetupSystemLocale" oor:op="fuse"><value>{}</value></prop></item>
</oor:items>"""


def build_model(table, hidden_count=0, **settings):
    """Return a model of `table` whose network reads every input."""
    model = run_small_search(table, generations=1, **settings).pick()
    network = evowire.random_network(
        model.schema.network_shape[0], hidden_count, probability=1, activations="tanh", seed=0
    )
    return replace(model, network=network.replace_weights(0.1 * network.weights))


def build_locale_case():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "dose": rng.choice([0.5, 1.25, 2, 1e-7], ROW_COUNT),
            "active": rng.random(ROW_COUNT) < 0.5,
            "depth": np.resize([-999.5, *rng.random(9).round(3)], ROW_COUNT),
            "kind": rng.choice([f"{LONG_LABEL}1", f"{LONG_LABEL}2", "mW", "MW"], ROW_COUNT),
            "y": rng.random(ROW_COUNT),
        }
    )
    model = build_model(table, categorical="dose", missing="-999.5")
    rows = table[:30].astype(object)
    rows.loc[1, ["dose", "active", "depth"]] = ["1.25", "true", "1.5"]
    rows.loc[2, ["dose", "active", "depth"]] = [None, None, "-999.5"]
    rows.loc[3, ["active", "kind"]] = [1, " mW "]
    return model, rows


def build_wide_case():
    table = pd.DataFrame(np.random.default_rng(0).random((ROW_COUNT, 401))).add_prefix("x")
    return build_model(table), table[:3]


def build_deep_case():
    table = pd.DataFrame(np.random.default_rng(0).random((ROW_COUNT, 2)), columns=["x", "y"])
    model = build_model(table)
    matrices = [np.eye(model.schema.network_shape[0] + 1, 1, dtype=np.float32)]
    matrices += [np.eye(2, 1, dtype=np.float32)] * 70
    return replace(model, network=Stack((Layer("tanh"),) * 70, tuple(matrices))), table[:3]


@pytest.fixture(scope="module")
def workbooks(tmp_path_factory):
    """Return (model, rows, path) for each case, with the rows filled into the workbook."""
    directory, cases = tmp_path_factory.mktemp("workbooks"), []
    for build_case in (build_locale_case, build_wide_case, build_deep_case):
        model, rows = build_case()
        model.export("excel", path := directory / f"{build_case.__name__}.xlsx")
        workbook = openpyxl.load_workbook(path)
        for header, first_cell in workbook.active.iter_cols(max_row=2):
            for index in range(len(rows)):
                cell = workbook.active.cell(index + 2, header.column)
                if header.value in model.columns:
                    cell.value = rows[header.value][index]
                elif first_cell.data_type == "f":
                    translator = Translator(first_cell.value, first_cell.coordinate)
                    cell.value = translator.translate_formula(cell.coordinate)
        workbook.save(path)
        cases.append((model, rows, path))
    return cases


@pytest.mark.slow
def test_formulas_stay_within_excel_limits(workbooks):
    for _, _, path in workbooks:
        cells = openpyxl.load_workbook(path).active[2]
        formulas = [cell.value for cell in cells if cell.data_type == "f"]
        assert formulas
        for formula in formulas:
            assert len(formula) <= 8192
            depth = 0
            for token in Tokenizer(formula).items:
                if token.type == "FUNC":
                    depth += 1 if token.subtype == "OPEN" else -1
                    assert depth <= 64
                elif token.subtype == "TEXT":
                    literal = token.value[1:-1].replace('""', '"')
                    assert len(literal.encode("utf-16-le")) <= 2 * 255


@pytest.mark.toolchain
@pytest.mark.parametrize(("locale", "expected_text"), [("en-US", "1.5"), ("de-DE", "1,5")])
def test_libreoffice_matches_predict_in_any_locale(workbooks, locale, expected_text, tmp_path):
    require_tool("soffice")
    (tmp_path / "profile/user").mkdir(parents=True)
    (tmp_path / "profile/user/registrymodifications.xcu").write_text(LOCALE_SETTING.format(locale))
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = '=1.5&""'
    workbook.save(tmp_path / "locale.xlsx")
    profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
    command = ["soffice", profile, "--headless", "--convert-to", "xlsx", "--outdir", "out"]
    paths = [path for _, _, path in workbooks]
    subprocess.run([*command, "locale.xlsx", *paths], cwd=tmp_path, check=True)
    converted = openpyxl.load_workbook(tmp_path / "out/locale.xlsx", data_only=True)
    assert converted.active["A1"].value == expected_text
    for model, rows, path in workbooks:
        actual = pd.read_excel(tmp_path / "out" / path.name, engine="calamine")
        expected = model.compute_outputs(model.read(rows))
        assert_outputs_close(model, actual[model.schema.export_output_names].to_numpy(), expected)


def test_label_longer_than_formula_limit_is_rejected(tmp_path):
    table = pd.DataFrame({"kind": ["a" * 9000, "b" * 9000] * 30, "y": np.linspace(0, 1, 60)})
    with pytest.raises(evowire.InputError, match="longest category labels"):
        build_model(table).export("excel", tmp_path / "m.xlsx")
