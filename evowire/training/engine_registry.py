"""The registry of training engines."""

from collections.abc import Sequence

from evowire.errors import InputError, build_unknown_name_error
from evowire.training.compiled.engine import CompiledEngine
from evowire.training.engine import Engine
from evowire.training.keras.engine import KerasEngine
from evowire.training.stacked.engine import StackedEngine

# The engines are ordered fastest first. The stacked engine has not been fastest in any benchmark.
ENGINES = {
    engine_class.name: engine_class for engine_class in (CompiledEngine, KerasEngine, StackedEngine)
}


def select_engine_class(name: str, keras_only_features: Sequence[str] = ()) -> type[Engine]:
    """Return the engine class `name`, or for "auto" the fastest with `keras_only_features`.

    Raise InputError if `name` is unknown or its engine does not support those features.
    """
    if name not in ("auto", *ENGINES):
        raise build_unknown_name_error("engine", name, ("auto", *ENGINES))
    for engine_class in ENGINES.values():
        supports_features = engine_class.supports_all_keras_features or not keras_only_features
        if name in ("auto", engine_class.name) and supports_features:
            return engine_class
    raise InputError(
        f"The {name} engine cannot run {keras_only_features[0]}. Use --engine keras or auto."
    )
