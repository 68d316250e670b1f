"""Add an objective, a loss and a neuron to a copy of the package, as architecture.md describes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import evowire

pytestmark = pytest.mark.slow

SOURCE_PATCHES = {
    "search/objectives.py": (
        '    "macs": Objective(',
        '    "neurons": Objective(lambda context: len(context.network.hidden_activations), '
        'np.positive, lambda *_: 50),\n    "macs": Objective(',
    ),
    "losses.py": (
        "SQUARED_LOSS, LOGISTIC_LOSS,",
        'SQUARED_LOSS, Loss("quartic", "L4", 4, '
        "lambda residual, algebra: residual * residual * residual * residual), LOGISTIC_LOSS,",
    ),
    "network/neurons.py": (
        "}\nACTIVATIONS =",
        '    "bump": NeuronType(lambda x, algebra: algebra.exp(x * x * -1.0)),\n}\nACTIVATIONS =',
    ),
}
USAGE_SCRIPT = """
import sys, warnings
import numpy as np, evowire

warnings.simplefilter("error", evowire.EvoWireWarning)  # Fail if an export differs from predict.
x = np.random.default_rng(0).uniform(-2, 2, (200, 2))
y = np.exp(-x[:, 0] ** 2)
settings = dict(objectives="test_error,neurons", error="quartic", activations="bump", teacher=False)
evowire.evolve(x, y, generations=2, population=8, max_synapses=20, jobs=1, out="run", **settings)
evowire.resume("run", generations=3)
run = evowire.load("run")
model = run.pick(max_synapses=20)
assert set(model.network.hidden_activations) == {"bump"} and run.schema.error_name == "L4"
assert model.front_row["neurons"] == model.network.hidden_count
residuals = (model.predict(x) - y)[run.dataset.holdout_indices]
assert np.isclose(model.holdout_error, np.mean(residuals**4) ** 0.25, 0.01, 1e-6)
assert model.holdout_error < 0.1
for format_name in ("c", "onnx", "litert", "keras"):
    model.export(format_name, f"model.{format_name}")
stack = evowire.random_layers(2, 1, 3, activations="bump", seed=0)
engines = ("compiled", "keras", "stacked")
fits = (evowire.train(stack, x, y, steps=10, engine=name) for name in engines)
expected, *other_predictions = (fit.network.predict(x) for fit in fits)
np.testing.assert_allclose(other_predictions, [expected] * 2, atol=1e-4)
saved_run = evowire.load(sys.argv[1])
hidden_counts = [model.network.hidden_count for model in saved_run.models]
assert list(saved_run.front["neurons"]) == hidden_counts
"""


def test_objective_loss_and_neuron_are_each_added_with_one_line(tmp_path):
    package_copy = shutil.copytree(Path(evowire.__file__).parent, tmp_path / "evowire")
    for relative_path, (original_text, patched_text) in SOURCE_PATCHES.items():
        source = (package_copy / relative_path).read_text("utf-8")
        assert source.count(original_text) == 1
        (package_copy / relative_path).write_text(
            source.replace(original_text, patched_text), "utf-8"
        )
    saved_run_directory = Path(__file__).parent / "commands/format-1/synapses"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels"), "NUMBA_OPT": "1"}
    command = [sys.executable, "-c", USAGE_SCRIPT, saved_run_directory]
    process = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stderr
