"""Editing any source file that a kernel depends on invalidates its cache, in every location."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import evowire
from evowire.training.compiled.sources import find_kernel_sources

PACKAGE_DIRECTORY = Path(evowire.__file__).parent
KERNEL_SOURCE = """
from evowire.scale import SCALE
from evowire.training.compiled.jit import compile_kernel

@compile_kernel
def get_scale():
    return SCALE
"""
SCRIPT = """
from evowire.example import get_scale
print(get_scale(), len(get_scale.stats.cache_hits))
"""


def test_kernel_sources_include_only_transitive_imports():
    sources = find_kernel_sources(PACKAGE_DIRECTORY)
    relative_paths = {path.relative_to(PACKAGE_DIRECTORY).as_posix() for path in sources}
    assert relative_paths >= {
        "algebra.py",
        "losses.py",
        "data/rows.py",
        "training/stacked/stages.py",
    }
    assert not relative_paths & {"cli.py", "settings.py", "training/compiled/engine.py"}


@pytest.mark.slow
@pytest.mark.parametrize("writable_location", ["cache", "package", "nothing"])
def test_edited_dependency_triggers_recompilation(writable_location, tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    package_directory = shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "evowire", ignore=ignore)
    (package_directory / "example.py").write_text(KERNEL_SOURCE)
    (package_directory / "scale.py").write_text("from evowire.constant import SCALE")
    # A file in place of a directory is unwritable for root too.
    if writable_location != "cache":
        (tmp_path / "cache").touch()
    if writable_location == "nothing":
        (package_directory / "training/compiled/__pycache__").touch()
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def run_kernel(scale):
        """Return the kernel's result and its count of cache hits."""
        (package_directory / "constant.py").write_text(f"SCALE = {scale}")
        command = [sys.executable, "-B", "-c", SCRIPT]
        output = subprocess.check_output(command, cwd=tmp_path, env=environment)
        return tuple(map(int, output.split()))

    assert run_kernel(1) == (1, 0)
    assert run_kernel(2) == (2, 0)
    if writable_location != "nothing":
        (package_directory / "cli.py").write_text("")
        assert run_kernel(2) == (2, 1)
