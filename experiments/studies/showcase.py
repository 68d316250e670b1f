"""Record the README's example: the output of its command, and a figure of that run."""

import subprocess
import tempfile
from pathlib import Path

import evowire
from experiments.bench.processes import EVOWIRE_COMMAND
from experiments.output import create_figure, save_figure, save_page

ARGUMENTS = ["run", "examples/lever.csv", "--target", "torque"]


def main():
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory) / "lever"
        command = [*EVOWIRE_COMMAND, *ARGUMENTS, "--out", run_directory]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        run = evowire.load(run_directory)
        figure = create_figure(12, 4.2)
        front_ax, network_ax = figure.subplots(1, 2)
        run.draw("pareto", front_ax)
        model = run.pick()
        model.draw(network_ax).set_title(f"The recommended network: {model.synapses} synapses")
    summary, _, _ = output.partition("\nSaved in")
    save_page(
        "showcase",
        "A lever",
        "`examples/lever.csv` has 2,000 rows of radius × force × sin(angle), with noise of 0.2. "
        f"`evowire {' '.join(ARGUMENTS)}` prints:",
        "\n".join(["```text", *map(str.rstrip, summary.splitlines()), "```"]),
    )
    save_figure("showcase", figure)
