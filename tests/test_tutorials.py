"""Run each tutorial's code on generated data, with 1/50 of its generations."""

import io
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import evowire
from evowire.training.compiled.engine import CompiledEngine
from tests.export.cases import require_tool
from tests.helpers import run_cli

pytestmark = pytest.mark.slow

TUTORIAL_SECTIONS = (
    (Path(__file__).parents[1] / "docs/tutorials.md").read_text("utf-8").split("\n## ")[1:]
)


def run_tutorial(section):
    """Run the code blocks of `section`. Return the stdout of each line of the last shell block."""
    namespace = {}
    outputs = []
    for language, text in re.findall(r"```(\w+)\n(.*?)```", section, re.DOTALL):
        text = re.sub(r"(?<=generations[ =])\d+", lambda match: str(int(match[0]) // 50), text)
        if language == "python":
            exec(text, namespace)
        elif language == "c":
            Path("main.c").write_text(text)
        else:
            outputs = [run_shell_line(line) for line in text.splitlines()]
    return outputs


def run_shell_line(line):
    if "Ctrl-C" in line:
        command = [sys.executable, "-m", *line.split("#")[0].split()]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            next(text for text in process.stderr if text.startswith("generation"))
            os.kill(process.pid, signal.SIGINT)
            assert "is saved" in process.stderr.read() and process.wait() == 130
        return ""
    if line.startswith("evowire"):
        result = run_cli(*line.split()[1:])
        assert result.exit_code == 0, result.stderr
        return result.stdout
    return subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout


@pytest.fixture(autouse=True)
def use_temporary_directory_and_short_budget(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        CompiledEngine, "default_generations", CompiledEngine.default_generations // 50
    )


@pytest.mark.toolchain
def test_c_tutorial_output_matches_predict():
    x = np.random.default_rng(0).uniform(0.5, 1.5, (200, 8)) * [1, 500, 300, 100, 7, 2, 0.1, 1]
    table = pd.DataFrame(x, columns=[f"X{column_index + 1}" for column_index in range(8)])
    table.assign(Y1=x[:, 0] * x[:, 4], Y2=x[:, 1] / 20).to_excel("ENB2012_data.xlsx", index=False)
    _, c_output, _, predict_output = run_tutorial(TUTORIAL_SECTIONS[0])
    loads = np.array(c_output.split(), float)
    np.testing.assert_allclose(
        loads, np.array(predict_output.split()[1].split(","), float), atol=2e-3
    )
    np.testing.assert_allclose(loads, [0.98 * 7, 514.5 / 20], rtol=0.05)


def test_pipeline_tutorial_exports_onnx():
    rng = np.random.default_rng(0)
    job = rng.choice(["admin.", "retired", "unknown"], 300)
    age = rng.integers(18, 90, 300)
    y = np.where((job == "retired") | (age > 70), "yes", "no")
    table = pd.DataFrame({"age": age, "job": job, "duration": rng.integers(900, size=300), "y": y})
    table.to_csv("bank.csv", sep=";", index=False)
    run_tutorial(TUTORIAL_SECTIONS[1])
    description_json = Path("bank.onnx.json").read_text()
    assert "retired" in description_json and "duration" not in description_json


def test_long_run_tutorial_resumes_extends_and_writes_report():
    run_tutorial(TUTORIAL_SECTIONS[2])
    run = evowire.load("long")
    assert run.is_finished and run.state.generation == 16 and Path("long/report.html").exists()


@pytest.mark.toolchain
def test_firmware_tutorial_prints_temperature_in_simulator():
    require_tool("avr-gcc")
    require_tool("simavr")
    adc, supply = np.random.default_rng(0).integers([100, 3000], [900, 3600], (400, 2)).T
    celsius = 1 / (1 / 298 + np.log(adc / (1024 - adc)) / 3950) - 273 + (supply - 3300) / 500
    pd.DataFrame({"adc": adc, "supply": supply, "celsius": celsius}).to_csv(
        "probe.csv", index=False
    )
    _, simulator_output = run_tutorial(TUTORIAL_SECTIONS[3])
    fixed_point_model = evowire.load("probe").pick(max_flash=800).fixed_point()
    (output,) = fixed_point_model.run([512, 3300])[0]
    assert str(output) in simulator_output and fixed_point_model.decode([output]) == pytest.approx(
        25, abs=3
    )


@pytest.mark.toolchain
def test_recording_tutorial_classifies_window_in_c():
    rng = np.random.default_rng(0)
    exercise = np.tile(np.repeat(["curl", "rest"], 300), 8)
    amplitudes = np.where(exercise == "curl", 1, 0.05)[:, None]
    channel_names = ["ax", "ay", "az", "wx", "wy", "wz"]
    table = pd.DataFrame((rng.normal(size=(4800, 6)) * amplitudes).round(3), columns=channel_names)
    table.assign(subject=np.arange(4800) // 600, exercise=exercise).to_csv("watch.csv", index=False)
    *_, c_output, predict_output = run_tutorial(TUTORIAL_SECTIONS[4])
    expected_classes = pd.read_csv(io.StringIO(predict_output))["exercise"].tolist()
    assert c_output.split() == expected_classes == ["curl"] * 5
