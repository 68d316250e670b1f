"""Hold a law's network, its formula and its exports equal to each other."""

import numpy as np
import pandas as pd
import pytest
import sympy

from evowire.laws.normal_form import normalize_term
from evowire.laws.terms import Factor, Sum, Term, evaluate_term
from tests.export.test_chip import assert_sanitized_c_matches_fixed_point
from tests.laws.cases import (
    COLUMN_NAMES,
    POSITIVE_VARIABLES,
    make_law_model,
    make_random_law,
    make_table,
)


def build_variable(index, exponent=1.0):
    return Term(1.0, (Factor(index, exponent),))


RADICAND = Sum("identity", (Term(1.0), Term(-0.05, (Factor(0, 2.0), Factor(2, -2.0)))))
# offset * asin(theta / 3) * log(mass + omega_0) / (omega_0 * sqrt(1 - 0.05 mass² / omega_0²))
LAW = Term(
    1.0,
    (
        Factor(2, -1.0),
        Factor(3),
        Factor(RADICAND, -0.5),
        Factor(Sum("asin", (build_variable(1).scale(1 / 3),))),
        Factor(Sum("log", (build_variable(0), build_variable(2)))),
    ),
)


@pytest.fixture(scope="module")
def model():
    return make_law_model(LAW)


def evaluate_formula(model, table):
    expression = model.to_sympy()
    symbols = list(expression.free_symbols)
    return sympy.lambdify(symbols, expression)(*(table[symbol.name] for symbol in symbols))


@pytest.mark.parametrize("seed", range(12))
def test_network_and_formula_equal_random_law(seed):
    law = normalize_term(make_random_law(seed), POSITIVE_VARIABLES)
    model, table = make_law_model(law), make_table(law)
    tolerance = 1e-4 * table["y"].std()
    np.testing.assert_allclose(model.predict(table), table["y"], atol=tolerance)
    np.testing.assert_allclose(evaluate_formula(model, table), table["y"], atol=1e-9)


def test_law_extrapolates_as_its_formula(model):
    rows = [[50, -2.5, 400, 3000], [0.01, 0.1, 0.02, -80], [30, 1, -10, 5]]
    table = pd.DataFrame(rows, columns=COLUMN_NAMES, dtype=float)
    np.testing.assert_allclose(model.predict(table), evaluate_formula(model, table), rtol=1e-4)


def test_prediction_is_finite_outside_domain(model):
    rows = [[9, 1, 0.1, 1], [1, 50, 1, 1], [-5, 1, 1, 1], [1, 1, 0, 1], [1e30, 1e30, -1e30, 1e30]]
    assert np.isfinite(model.predict(pd.DataFrame(rows, columns=COLUMN_NAMES, dtype=float))).all()


@pytest.mark.parametrize("log_columns", [(), ("y",), ("y", "mass")])
def test_law_keeps_relative_precision_over_decades(log_columns):
    law = Term(6.674e-11, (Factor(0), Factor(1, -2.0)))
    x = 10 ** np.random.default_rng(0).uniform([[20], [6]], [[22], [9]], (2, 300))
    table = pd.DataFrame({"mass": x[0], "distance": x[1], "y": evaluate_term(law, x)})
    model = make_law_model(law, table, log=log_columns)
    floor = 0 if log_columns else 1e-6 * table["y"].std()
    np.testing.assert_allclose(model.predict(table), table["y"], rtol=1e-4, atol=floor)


@pytest.mark.keras
@pytest.mark.toolchain
@pytest.mark.parametrize("format_name", ["c", "onnx", "litert", "keras", "python"])
def test_export_equals_formula_beyond_training_range(model, format_name, tmp_path):
    import runpy

    from evowire.network.backend import load_keras
    from tests.export.test_exports import FILE_SUFFIXES, run_c, run_litert, run_onnx

    runtimes = {
        "c": run_c,
        "onnx": run_onnx,
        "litert": run_litert,
        "keras": lambda path, rows, _: load_keras().saving.load_model(path)(rows),
        "python": lambda path, rows, _: runpy.run_path(str(path))["predict"](rows),
    }
    path = tmp_path / f"law.{FILE_SUFFIXES.get(format_name, 'py')}"
    model.export(format_name, path)
    table = make_table(LAW, 40, seed=1)
    table.loc[:9, ["mass", "omega_0", "offset"]] *= 30
    raw_rows = np.ascontiguousarray(model.read(table), np.float32)
    outputs = np.asarray(runtimes[format_name](path, raw_rows, 1))[:, 0]
    np.testing.assert_allclose(outputs, evaluate_formula(model, table), rtol=1e-4, atol=1e-5)


@pytest.mark.toolchain
def test_integer_law_is_bit_exact_and_accurate(model, tmp_path):
    table = make_table(LAW, seed=1)
    fixed_point = model.fixed_point()
    assert_sanitized_c_matches_fixed_point(model, tmp_path, fixed_point.encode(table))
    assert np.std(fixed_point.predict(table) - table["y"]) < 2e-3 * table["y"].std()


def test_latex_has_roots_and_greek_letters(model, tmp_path):
    model.export("latex", tmp_path / "law.tex")
    text = (tmp_path / "law.tex").read_text()
    for expected in (r"\sqrt{", r"\frac{\theta}{3}", r"\omega_{0}", r"\text{mass}", "0.05"):
        assert expected in text
    assert "e^" not in text
