import sys

import matplotlib
import numpy as np
import pytest

from tests.helpers import make_mixed_table, run_small_search

matplotlib.use("Agg")
SLOWEST_TEST_FILES = ("test_runs.py", "test_keras_runs.py", "test_stacked.py", "test_faults.py")
KERAS_MODULES = {"keras", "tensorflow", "jax"}


def check_keras_imports(node):
    """Wrap a hook, and fail if it imports KERAS_MODULES for a `node` without the keras marker.

    Only the first import in this process is visible. `make test-quick` runs no marked test, so
    there any import is the first.
    """
    unloaded_modules = KERAS_MODULES - sys.modules.keys()
    result = yield
    imported_modules = sorted(unloaded_modules & sys.modules.keys())
    if imported_modules and not node.get_closest_marker("keras"):
        pytest.fail(f"{node.nodeid} imports {imported_modules} without @pytest.mark.keras.")
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    return (yield from check_keras_imports(item))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    return (yield from check_keras_imports(item))


def pytest_collection_finish():
    if imported_modules := sorted(KERAS_MODULES & sys.modules.keys()):
        raise pytest.UsageError(f"Collection imported {imported_modules}. Import within the test.")


def pytest_collection_modifyitems(items):
    """Run SLOWEST_TEST_FILES first, so that no worker is idle while another finishes one."""
    items.sort(key=lambda item: item.path.name not in SLOWEST_TEST_FILES)


@pytest.fixture(scope="session")
def regression_run(tmp_path_factory):
    """Return a saved regression run on `make_mixed_table`. Tests must not modify it."""
    return run_small_search(
        make_mixed_table(),
        generations=12,
        population=16,
        out=tmp_path_factory.mktemp("regression_run") / "my run",
    )


@pytest.fixture(scope="session")
def multiclass_run(tmp_path_factory):
    """Return a saved three-class run with the layer genome."""
    table = make_mixed_table()
    table["price"] = np.select([table["price"] < 6, table["price"] < 8], ["=low", "mid"], "high")
    return run_small_search(
        table, genome="layers", max_synapses=150, out=tmp_path_factory.mktemp("multiclass_run")
    )
