"""Measure how often the recommended network is the equation that generated a table."""

import runpy
import time
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import sympy
from joblib import Parallel, delayed, parallel_config

import evowire
from experiments.bench.fronts import get_cpu_name
from experiments.output import RESULTS_DIRECTORY, save_page

ROW_COUNT = 10_000
MAX_CPU_SECONDS = 20.0
RESERVED_CPU_SECONDS = 3.0  # for the last generation and the refit
NOISE_LEVELS = (0.0, 0.01, 0.1)
OPERON_STRIDE = 4  # Operon runs on every fourth equation, since it always takes its whole budget.
OPERON_SYMBOLS = "add,sub,mul,div,sin,cos,exp,log,sqrt,square,constant,variable"
OTHER_LAWS_PATH = Path(__file__).with_name("other_laws.csv")


def find_formulas_with_evowire(table):
    """Return the recommended network's formula, if it is a law, from a run with defaults."""
    deadline = time.process_time() + MAX_CPU_SECONDS - RESERVED_CPU_SECONDS
    run = evowire.evolve(table, jobs=1, callback=lambda state: time.process_time() > deadline)
    model = run.pick()
    return [model.to_sympy()] if model.network.is_law else []


def find_formulas_with_operon(table):
    """Return every formula of Operon's front, with constants rounded and tiny ones removed."""
    from pyoperon.sklearn import SymbolicRegressor

    x, y = np.array(table.iloc[:, :-1]), np.array(table["target"])
    model = SymbolicRegressor(
        allowed_symbols=OPERON_SYMBOLS,
        objectives=["r2", "length"],
        optimizer_iterations=1,
        max_evaluations=10**9,
        generations=10**6,
        max_time=int(MAX_CPU_SECONDS),
        random_state=0,
    ).fit(x, y)
    symbols = {f"X{index + 1}": sympy.Symbol(name) for index, name in enumerate(table.columns[:-1])}
    formulas = []
    for entry in model.pareto_front_:
        if entry["length"] <= 30:  # No longer formula can count as recovered in little time.
            text = model.get_model_string(entry["tree"], 8).replace("^", "**")
            formula = sympy.parse_expr(text, symbols)
            for digit_count in (2, 3, 6):
                rounded = {
                    number: sympy.nsimplify(round(float(number), digit_count), rational=True)
                    for number in formula.atoms(sympy.Float)
                }
                formulas += [formula.xreplace(rounded), sympy.N(formula.xreplace(rounded))]
    return formulas


METHODS = {"evowire": find_formulas_with_evowire, "Operon": find_formulas_with_operon}


def run_job(method, equation, noise, definition_path):
    """Return the result of `method` on `equation`, a row of a table of formulas, at `noise`."""
    warnings.simplefilter("ignore")
    definition = runpy.run_path(str(definition_path))
    expression, bounds = definition["parse_equation"](equation["formula"], equation["ranges"])
    table = definition["generate_rows"](expression, bounds, ROW_COUNT, noise, seed=0)
    if method == "evowire":  # This loads the kernels.
        evowire.evolve(table[:30], generations=9, population=2, jobs=1)
    start_time = time.process_time()
    formulas = METHODS[method](table)
    seconds = time.process_time() - start_time
    with np.errstate(all="ignore"):
        is_recovered = any(
            formula.is_finite is not False
            and not formula.has(sympy.zoo, sympy.I)
            and definition["is_recovered"](formula, expression, bounds)
            for formula in formulas
        )
    is_recovered &= method != "evowire" or seconds <= MAX_CPU_SECONDS
    formula = str(formulas[0]) if method == "evowire" and formulas else ""
    print(f"{method}, {equation['name']}, {noise}: {is_recovered}, {seconds:.1f} s", flush=True)
    return method, equation["set"], equation["name"], noise, is_recovered, seconds, formula


def summarize_results(results):
    rows = []
    for (set_name, method), group in results.groupby(["set", "method"], sort=False):
        row = {"equations": f"{set_name} ({group['name'].nunique()})", "method": method}
        for noise, rate in group.groupby("noise")["recovered"].mean().items():
            row[f"noise {noise:g}"] = f"{rate:.0%}"
        rows.append(row | {"median CPU seconds": group["seconds"].median()})
    return pd.DataFrame(rows)


def main(arguments):
    feynman = pd.read_csv(arguments.data / "formulas" / "feynman.csv").assign(set="Feynman")
    other_laws = pd.read_csv(OTHER_LAWS_PATH).assign(set="other fields")
    jobs = [
        *product(["evowire"], feynman.to_dict("records"), NOISE_LEVELS),
        *product(["evowire"], other_laws.to_dict("records"), NOISE_LEVELS[:2]),
        *product(["Operon"], feynman[::OPERON_STRIDE].to_dict("records"), NOISE_LEVELS),
    ]
    definition_path = arguments.data.resolve().parent / "formula_recovery.py"
    with parallel_config("loky", inner_max_num_threads=1):
        rows = Parallel(-1, batch_size=1)(delayed(run_job)(*job, definition_path) for job in jobs)
    columns = ["method", "set", "name", "noise", "recovered", "seconds", "formula"]
    results = pd.DataFrame(rows, columns=columns)
    results.to_csv(RESULTS_DIRECTORY / "laws.csv", index=False, float_format="%.3g")
    subset = results[results["name"].isin(feynman["name"][::OPERON_STRIDE])]
    subset = subset.assign(set="every fourth of Feynman")
    save_page(
        "laws",
        "Recovery of exact laws",
        f"{ROW_COUNT:,} rows of each equation, with noise as a fraction of the target's RMS, on "
        f"one core of an {get_cpu_name()}. A formula is recovered if it equals the equation up to "
        "one factor or offset, with at most four more operations. evowire runs with its defaults, "
        f"only its recommended network counts, and a run of over {MAX_CPU_SECONDS:g} CPU seconds "
        f"fails. Operon gets {MAX_CPU_SECONDS:g} seconds, and any formula of its front counts, "
        "with its constants rounded. [Each result](laws.csv).",
        summarize_results(pd.concat([results[results["method"] == "evowire"], subset])),
    )
