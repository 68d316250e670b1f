"""evowire searches for neural networks on the Pareto front of size and error."""

from importlib import import_module
from typing import Any

__version__ = "0.4.0"

# Public names are imported lazily, so that the command line starts quickly.
_EXPORTS_BY_MODULE = {
    "api": ("evolve", "resume", "retrain"),
    "blocks": (
        "gradient_by_depth",
        "random_layers",
        "random_network",
        "reset",
        "train",
        "train_all",
        "wire",
    ),
    "data.problems": ("PROBLEMS",),
    "errors": ("EvoWireError", "EvoWireWarning", "InputError"),
    "estimators": ("EvoWireClassifier", "EvoWireOutlierDetector", "EvoWireRegressor"),
    "network.neurons": ("ACTIVATIONS",),
    "network.graph": ("Graph",),
    "network.stack": ("Layer", "Stack"),
    "plots.wiring": ("draw",),
    "runs.model": ("Model",),
    "runs.comparison": ("compare", "tabulate_fronts"),
    "runs.run": ("Run", "load"),
}
__all__ = [name for names in _EXPORTS_BY_MODULE.values() for name in names]


def __getattr__(name: str) -> Any:
    for module_name, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f"evowire.{module_name}"), name)
    raise AttributeError(f"module 'evowire' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
