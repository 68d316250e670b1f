"""Hold every rewriting of a law, and its kernel, to a direct evaluation of its tree."""

import math

import numpy as np
import pytest

from evowire.laws import kernel
from evowire.laws.arrangement import arrange_law, count_operations, merge_roots
from evowire.laws.normal_form import normalize_term
from evowire.laws.table import LawTable
from evowire.laws.tape import Relaxation
from evowire.laws.terms import Factor, Sum, Term, evaluate_term
from tests.laws.cases import POSITIVE_VARIABLES, make_inputs, make_random_law


def make_fitter(x, y):
    return LawTable(x, y, np.ones(len(y))).create_fitter(1.0)


def test_rewriting_keeps_values():
    x = make_inputs()
    for seed in range(150):
        law = make_random_law(seed)
        normal_law = normalize_term(law, POSITIVE_VARIABLES)
        arranged_law = arrange_law(normal_law, POSITIVE_VARIABLES)
        for form in (normal_law, arranged_law, merge_roots(arranged_law)):
            np.testing.assert_allclose(
                evaluate_term(form, x), evaluate_term(law, x), rtol=1e-8, atol=1e-9
            )


def test_arrangement_clears_common_factors():
    ratio = Term(1.0, (Factor(1, 2.0), Factor(0, -2.0)))
    law = Term(1.0, (Factor(0), Factor(Sum("identity", (Term(1.0), ratio)), 0.5)))
    arranged_law = arrange_law(law, POSITIVE_VARIABLES)
    squares = (Term(1.0, (Factor(0, 2.0),)), Term(1.0, (Factor(1, 2.0),)))
    assert arranged_law == Term(1.0, (Factor(Sum("identity", squares), 0.5),))
    assert count_operations(arranged_law) < count_operations(law)


def test_phase_of_quarter_period_becomes_cosine():
    angle = Term(1.0, (Factor(0),))
    law = Term(1.0, (Factor(Sum("sin", (angle, Term(-math.pi / 2)))),))
    assert normalize_term(law, ()) == Term(-1.0, (Factor(Sum("cos", (angle,))),))


@pytest.mark.parametrize("relaxation", list(Relaxation))
def test_kernel_matches_tree_and_finite_differences(relaxation):
    x = make_inputs()
    for seed in range(25):
        term = make_random_law(seed)
        fitter = make_fitter(x, evaluate_term(term, x))
        law = fitter.build_tape(term, relaxation)
        assert kernel.compute_loss(law.tape, law.parameters, fitter.sample, law.space) < 1e-17
        jacobian = kernel.compute_jacobian(*law.kernel_arguments)
        direction = np.random.default_rng(seed).normal(size=len(jacobian))
        residuals = []
        for step in (-1e-6 * direction, 1e-6 * direction):
            parameters = kernel.apply_step(law.tape, law.parameters, law.is_free, step, law.space)
            kernel.compute_loss(law.tape, parameters, fitter.sample, law.space)
            residuals.append(law.space.residuals.copy())
        expected = (residuals[0] - residuals[1]) / 2e-6
        np.testing.assert_allclose(direction @ jacobian, expected, rtol=1e-4, atol=1e-5)


def test_snapping_finds_simple_constants_and_keeps_others():
    x = make_inputs(2000)
    y = 9.81 * x[0] ** 1.5 * x[2] ** 0.62 * np.sin(2 * np.pi * x[1])
    fitter = make_fitter(x, y + 1e-4 * np.random.default_rng(0).normal(size=len(y)))
    sine = Factor(Sum("sin", (Term(6.2, (Factor(1),)), Term(0.1))))
    law = fitter.fit_and_simplify(Term(5.0, (sine,)), Relaxation.OUTER)
    expected_sine = Factor(Sum("sin", (Term(2 * np.pi, (Factor(1),)),)))
    rounded_law = fitter.round_constants(law.term)
    assert rounded_law.factors[::2] == (Factor(0, 1.5), expected_sine)
    for actual, expected in ((rounded_law.coefficient, 9.81), (rounded_law.factors[1][1], 0.62)):
        assert actual == pytest.approx(expected, abs=1e-4)
        assert len(repr(actual)) <= 8


def test_residual_test_separates_noise_from_misfit():
    x = make_inputs(2000)
    law = Term(1.0, (Factor(0), Factor(1)))
    noise = np.random.default_rng(0).normal(size=2000)
    for residuals, expected in ((noise, True), (np.sin(3 * x[2]), False)):
        table = LawTable(x, evaluate_term(law, x) + 0.01 * residuals, np.ones(2000))
        assert table.has_random_residuals(law) == expected
