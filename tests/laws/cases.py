"""Random laws, and models of given laws."""

from dataclasses import replace

import numpy as np
import pandas as pd

from evowire.laws.network import build_law_network
from evowire.laws.terms import FUNCTIONS, Factor, Sum, Term, evaluate_term, list_variables
from tests.helpers import run_small_search

POSITIVE_VARIABLES = (0, 1, 2)
COLUMN_NAMES = ("mass", "theta", "omega_0", "offset")


def make_inputs(row_count=200, seed=0):
    """Return three positive variables and a signed one, shape (4, `row_count`)."""
    rng = np.random.default_rng(seed)
    return np.vstack([rng.uniform(0.6, 2, (3, row_count)), rng.uniform(-1, 1, row_count)])


def _draw_term(rng, depth):
    factors = []
    for _ in range(rng.integers(0 if depth else 1, 4)):
        exponent = float(rng.choice([1, 1, -1, 2, -2, 3, 0.5, -0.5, 0.37]))
        if depth < 2 and rng.random() < 0.45:
            function = str(rng.choice([*FUNCTIONS, "identity", "identity"]))
            terms = tuple(_draw_term(rng, depth + 1) for _ in range(rng.integers(1, 4)))
            factors.append(Factor(Sum(function, terms), exponent))
        elif rng.random() < 0.15:
            factors.append(Factor(3, float(rng.integers(1, 3))))
        else:
            factors.append(Factor(int(rng.integers(3)), exponent))
    return Term(float(rng.choice([1, 1, -1, 0.5, np.pi / 2, 0.137])), tuple(factors))


@np.errstate(all="ignore")
def make_random_law(seed):
    """Return a random law that is defined and well conditioned on `make_inputs()`."""
    rng = np.random.default_rng(seed)
    x = make_inputs()
    while True:
        law = _draw_term(rng, 0)
        values = evaluate_term(law, x)
        change = np.abs(evaluate_term(law, x * (1 + 1e-6 * rng.normal(size=x.shape))) - values)
        is_nested = any(isinstance(base, Sum) for base, _ in law.factors)
        is_varying = list_variables(law) and 0.01 < values.std() < 30
        if is_nested and is_varying and change.max() < 1e-4 * values.std():
            return law


def make_table(law, row_count=200, seed=0):
    x = make_inputs(row_count, seed)
    return pd.DataFrame(x.T, columns=COLUMN_NAMES).assign(y=evaluate_term(law, x))


def make_law_model(law, table=None, **settings):
    """Return a model whose network is built from `law`, without a search for it."""
    table = make_table(law) if table is None else table
    run = run_small_search(table, generations=1, population=2, refit=False, **settings)
    network = build_law_network(law, run.schema, run.dataset.train_rows.x)
    return replace(run.pick(), network=network)
