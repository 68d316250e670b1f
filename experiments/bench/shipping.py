"""Measure a network's prediction throughput and the code size of its C export."""

import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd

import evowire
from experiments.bench.engines import measure_min_seconds
from experiments.output import save_page

CORTEX_M0_FLAGS = [
    "-mcpu=cortex-m0",
    "-mthumb",
    "-Os",
    "-nostartfiles",
    "-Wl,--gc-sections",
    "-e",
    "evowire_predict",
    "--specs=nano.specs",
]


def measure_code_size(source_path, compiler, *flags):
    """Return the bytes of code and constants as text, or "" if `compiler` is not installed."""
    if not shutil.which(compiler):
        return ""
    object_path = source_path.with_suffix(".o")
    subprocess.run([compiler, source_path, *flags, "-o", object_path], check=True)
    size_output = subprocess.check_output([compiler.replace("gcc", "size"), object_path], text=True)
    return f"{int(size_output.split()[9]):,}"


def find_network_of_size(synapse_count, activations):
    """Return a random network with 10 inputs and exactly `synapse_count` synapses.

    A search is not used, because it would return fewer than `synapse_count` synapses.
    """
    networks = (
        evowire.random_network(
            10, synapse_count // 6, probability=0.3, activations=activations, seed=seed
        )
        for seed in range(10_000)
    )
    return next(network for network in networks if network.synapses == synapse_count)


def main(arguments):
    table = evowire.PROBLEMS["friedman"].table(1_000_000)
    # Centred columns get no logarithm features, so a network has ten inputs.
    x = table.drop(columns="y") - 0.5
    estimator = evowire.EvoWireRegressor(generations=20, max_synapses=100)
    estimator.fit(x[:9000], table["y"][:9000])
    largest_model = estimator.run_.models[-1]
    x_array = x.to_numpy()
    estimator_seconds = measure_min_seconds(lambda: estimator.predict(x, id=largest_model.id))
    model_seconds = measure_min_seconds(lambda: largest_model.predict(x_array))
    throughput_rows = [
        ("estimator, DataFrame", 1 / estimator_seconds),
        ("run object, array", 1 / model_seconds),
    ]
    size_rows = []
    with tempfile.TemporaryDirectory() as directory:
        for synapse_count, activations in (
            (50, ("relu",)),
            (100, ("relu",)),
            (50, ("tanh",)),
            (50, ("gelu", "silu", "softplus", "elu")),
        ):
            model = replace(largest_model, network=find_network_of_size(synapse_count, activations))
            source_path, _ = model.export("c", Path(directory) / "m.c")
            size_rows.append(
                {
                    "synapses": synapse_count,
                    "activations": ", ".join(activations),
                    "x86-64 object, -Os": measure_code_size(source_path, "gcc", "-Os", "-c"),
                    "Cortex-M0, linked": measure_code_size(
                        source_path, "arm-none-eabi-gcc", *CORTEX_M0_FLAGS, "-lm"
                    ),
                }
            )
    save_page(
        "shipping",
        "Prediction speed and C size",
        f"An evolved network of {largest_model.synapses} synapses, on a million rows:",
        pd.DataFrame(throughput_rows, columns=["interface", "million rows per second"]),
        "Float C, in bytes of code and constants. The object file includes the self-test. "
        "The Cortex-M0 figure is linked, with soft floats and libm: "
        f"`arm-none-eabi-gcc {' '.join(CORTEX_M0_FLAGS)} -lm`.",
        pd.DataFrame(size_rows),
    )
