import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from evowire import __version__

pytestmark = pytest.mark.slow

REPOSITORY_ROOT = Path(__file__).parents[1]


def test_wheel_runs_without_warnings_or_writes_to_its_install_directory(tmp_path):
    build_command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build_command, cwd=REPOSITORY_ROOT, check=True, capture_output=True)
    install_directory = tmp_path / "site"
    with zipfile.ZipFile(tmp_path / f"evowire-{__version__}-py3-none-any.whl") as wheel:
        wheel.extractall(install_directory)
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"evowire"}
    (entry_points_path,) = install_directory.glob("*.dist-info/entry_points.txt")
    assert "evowire = evowire.cli:main" in entry_points_path.read_text()
    installed_paths = set(install_directory.rglob("*"))
    program = (
        "import evowire.cli as cli; print(cli.__file__); "
        "cli.main('run friedman --generations 2 --no-teacher --out run'.split()); "
        "cli.main('report run'.split())"
    )
    process = subprocess.run(
        [sys.executable, "-B", "-c", program],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(install_directory)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert (
        process.stdout.startswith(str(install_directory))
        and set(install_directory.rglob("*")) == installed_paths
    )
    assert {"model.keras", "report.html"} <= {path.name for path in (tmp_path / "run").iterdir()}
    expected_prefixes = (
        "column",
        "x",
        "y ",
        "Task",
        "Evolving",
        "Evaluating",
        "generation",
        "Finishing",
    )
    assert [
        line
        for line in process.stderr.splitlines()
        if line and not line.startswith(expected_prefixes)
    ] == []
