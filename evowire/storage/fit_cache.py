"""A cache in the run directory for arrays fitted for prediction intervals and the report."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from evowire import __version__
from evowire.errors import EvoWireError
from evowire.files import replace_atomically
from evowire.storage.checkpoint import CORRUPTION_ERRORS


def load_or_fit[Fit](
    run_directory: Path | None,
    name: str,
    fit_inputs: object,
    fit: Callable[[], dict[str, Any]],
    deserialize: Callable[[dict[str, np.ndarray]], Fit],
) -> Fit:
    """Return `deserialize(fit())`, with the arrays from `fit` cached under `name`.

    The cache key is a hash of `fit_inputs` and the evowire version. If the cached file is corrupt,
    `fit` runs again. Nothing is cached unless `run_directory` has a writable checkpoint directory.
    """
    if run_directory is None or not (run_directory / "checkpoint").is_dir():
        return deserialize(fit())
    import joblib

    path = run_directory / "checkpoint" / "fits" / f"{name}.npz"
    key = joblib.hash((__version__, fit_inputs))
    with suppress(*CORRUPTION_ERRORS), path.open("rb") as stream, np.load(stream) as archive:
        if str(archive["key"]) == key:
            return deserialize(
                {array_name: archive[array_name] for array_name in archive if array_name != "key"}
            )
    arrays = fit()
    # The run directory may be read-only.
    with suppress(EvoWireError), replace_atomically(path) as temporary_path:
        np.savez(temporary_path, key=key, **arrays)
    return deserialize(arrays)
