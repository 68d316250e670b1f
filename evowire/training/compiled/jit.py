"""Decorators that compile Numba kernels and cache them."""

import hashlib
import inspect
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numba
from platformdirs import user_cache_path

from evowire.training.compiled.sources import find_kernel_sources

# The fast-math flags that assume finite values are omitted, since NaN and inf signal divergence.
_JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}
_KERNEL_SOURCES = find_kernel_sources(Path(__file__).parents[2])


def _find_cache_directory() -> str:
    """Create and return a cache directory named after the hash of `_KERNEL_SOURCES`.

    Return "" if no location is writable. The hash is needed because Numba invalidates a cached
    kernel only when its own file changes, and not when an imported module does.
    """
    digest = hashlib.sha256(b"".join(_KERNEL_SOURCES[path] for path in sorted(_KERNEL_SOURCES)))
    preferred_parent = Path(numba.config.CACHE_DIR or user_cache_path("evowire"))
    for parent in (preferred_parent, Path(__file__).parent / "__pycache__"):
        directory = parent / digest.hexdigest()[:16]
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=directory).close()
            return str(directory)
    return ""


CACHE_DIRECTORY = _find_cache_directory()


def load_with_cache_repair(call_kernels: Callable[[], object]) -> None:
    """Run `call_kernels`. On an exception, delete `CACHE_DIRECTORY` and retry once."""
    try:
        call_kernels()
    except Exception:  # A corrupt cache can raise anything. Any other error recurs on the retry.
        shutil.rmtree(CACHE_DIRECTORY, ignore_errors=True)
        call_kernels()


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls, and cache it in `CACHE_DIRECTORY` if possible."""
    config = numba.config
    previous_config = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
    # Numba's other locators use directories without the hash, where a kernel can be stale.
    config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = CACHE_DIRECTORY, "UserProvidedCacheLocator"
    try:
        is_hashed = Path(inspect.getfile(function)) in _KERNEL_SOURCES
        return numba.njit(cache=is_hashed, **_JIT_OPTIONS)(function)
    except RuntimeError:  # No cache directory is writable.
        return numba.njit(**_JIT_OPTIONS)(function)
    finally:
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = previous_config


def compile_inline_function(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call, and inline it into each caller.

    The function cannot allocate arrays. Reference counting is off, since Numba does not remove all
    of its calls from the loop over tiles.
    """
    return numba.njit(forceinline=True, _nrt=False, **_JIT_OPTIONS)(function)
