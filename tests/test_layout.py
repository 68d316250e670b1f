import ast
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import evowire

# A module may import only from its own package and from the layers that are listed before it.
LAYERS = [
    "errors algebra stored_fields",
    "files losses settings",
    "data",
    "network",
    "parallel integer",
    "training",
    "genomes laws",
    "search families",
    "evaluation",
    "storage export plots",
    "report",
    "runs",
    "driver",
    "terminal",
    "api blocks",
    "estimators __init__",
    "cli",
    "__main__",
]
LAYER_RANKS = {}
for rank, package_names in enumerate(LAYERS):
    LAYER_RANKS |= dict.fromkeys(package_names.split(), rank)
SOURCE_ROOT = Path(evowire.__file__).parent.parent
MODULE_PATHS = {
    ".".join(path.relative_to(SOURCE_ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (SOURCE_ROOT / "evowire").rglob("*.py")
}


def find_imported_modules(source, package):
    """Return the evowire modules that `source`, a module of `package`, imports.

    Imports within functions and under `TYPE_CHECKING` count too.
    """
    imported_modules = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported_modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                name = f"{parent}.{alias.name}"
                if name in MODULE_PATHS:
                    imported_modules.add(name)
                elif name != "evowire.__version__":
                    imported_modules.add(parent)
    return imported_modules & MODULE_PATHS.keys()


@cache
def build_import_graph():
    """Return the set of imported modules for each module name."""
    graph = {}
    for module_name, path in MODULE_PATHS.items():
        package = ".".join(path.parent.relative_to(SOURCE_ROOT).parts)
        graph[module_name] = find_imported_modules(path.read_text(encoding="utf-8"), package)
    return graph


def get_layer_name(module_name):
    if module_name == "evowire":
        return "__init__"
    return module_name.split(".")[1]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import evowire.runs.run as run, numpy", {"evowire.runs.run"}),
        ("import evowire", {"evowire"}),
        ("from evowire import api, evolve", {"evowire.api", "evowire"}),
        ("from evowire import __version__", set()),
        ("from evowire.runs.run import Run", {"evowire.runs.run"}),
        ("from . import run", {"evowire.runs.run"}),
        ("from .run import Run", {"evowire.runs.run"}),
        ("from ..api import evolve", {"evowire.api"}),
        ("def load():\n    import evowire.api", {"evowire.api"}),
        ("if TYPE_CHECKING:\n    from .. import api", {"evowire.api"}),
    ],
)
def test_every_import_form_is_detected(source, expected):
    assert find_imported_modules(source, "evowire.runs") == expected


def test_modules_import_only_from_lower_layers():
    for module_name, imported_modules in build_import_graph().items():
        layer = get_layer_name(module_name)
        imported_layers = {get_layer_name(name) for name in imported_modules} - {layer}
        assert [
            name for name in imported_layers if LAYER_RANKS[name] >= LAYER_RANKS[layer]
        ] == [], module_name


def test_modules_have_no_import_cycle():
    TopologicalSorter(build_import_graph()).prepare()  # A CycleError lists the cycle's modules.


def test_every_public_name_exists():
    assert all(getattr(evowire, name) for name in evowire.__all__)
