"""Lazy import and configuration of Keras, which takes seconds to load and logs at start-up."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from evowire.errors import InputError


@contextmanager
def suppress_output() -> Iterator[None]:
    """Discard writes to `sys.stdout` and to file descriptor 2, which includes C++ logs."""
    sys.stderr.flush()
    saved_stderr_fd = os.dup(2)
    try:
        with Path(os.devnull).open("w") as null_file, redirect_stdout(null_file):
            os.dup2(null_file.fileno(), 2)
            yield
    finally:
        os.dup2(saved_stderr_fd, 2)
        os.close(saved_stderr_fd)


def check_backend() -> None:
    """Raise InputError if KERAS_BACKEND is unsupported, or is jax and JAX is not installed."""
    backend_name = os.environ.get("KERAS_BACKEND") or "tensorflow"
    if backend_name not in ("tensorflow", "jax"):
        raise InputError(f"KERAS_BACKEND is {backend_name!r}, but evowire needs tensorflow or jax.")
    if backend_name == "jax" and not find_spec("jax"):
        raise InputError("KERAS_BACKEND is jax, which is not installed: pip install '.[jax]'")


@cache
def load_keras() -> Any:
    """Import and return the `keras` module, with its start-up logs suppressed."""
    check_backend()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # Both backends would otherwise preallocate all GPU memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not find_spec("tensorflow"):
        os.environ.setdefault("KERAS_BACKEND", "jax")
    with suppress_output():
        import keras

        keras.ops.zeros(1)  # This triggers device discovery, which also logs.
    # Keras emits this warning for every masked recurrent layer, although it applies the mask.
    warnings.filterwarnings("ignore", r"Layer '(cells_\d+|\w+ward_cell)' .* mask attached")
    if tensorflow := sys.modules.get("tensorflow"):
        # TensorFlow would otherwise warn about retracing for each new model.
        tensorflow.get_logger().setLevel("ERROR")
    return keras


@contextmanager
def use_float32_policy(keras: Any) -> Iterator[None]:
    """Set Keras's global dtype policy and `floatx` to float32, and restore both on exit."""
    previous_policy = keras.config.dtype_policy()
    previous_floatx = keras.config.floatx()
    keras.config.set_dtype_policy("float32")
    keras.config.set_floatx("float32")
    try:
        yield
    finally:
        keras.config.set_floatx(previous_floatx)
        keras.config.set_dtype_policy(previous_policy)


def is_jax_backend() -> bool:
    return bool(load_keras().backend.backend() == "jax")


@cache
def get_gpu_name() -> str | None:
    """Return the name of the GPU that Keras uses, or None if it runs on the CPU."""
    if is_jax_backend():
        device = import_module("jax").devices()[0]
        return None if device.platform == "cpu" else str(device.device_kind)
    config = import_module("tensorflow").config
    gpus = config.get_visible_devices("GPU")
    if not gpus:
        return None
    return str(config.experimental.get_device_details(gpus[0]).get("device_name", "GPU"))


def use_full_float32() -> None:
    """Disable TensorFloat-32 on GPUs, whose 10-bit mantissa is too imprecise for scoring."""
    if is_jax_backend():
        import_module("jax").config.update("jax_default_matmul_precision", "highest")
    else:
        import_module("tensorflow").config.experimental.enable_tensor_float_32_execution(False)


def limit_threads(thread_count: int) -> None:
    """Limit TensorFlow's thread pools to `thread_count` threads each.

    TensorFlow reads the limits once, so call this before `load_keras`.
    """
    for variable_name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"):
        os.environ[variable_name] = str(thread_count)


def trace_function(function: Callable[..., Any], use_xla: bool = False) -> Callable[..., Any]:
    """Return `function` wrapped in `tf.function` or `jax.jit`, which trace it per input shape.

    `use_xla` enables XLA compilation in TensorFlow. JAX always compiles with XLA.
    """
    if is_jax_backend():
        return import_module("jax").jit(function)
    tensorflow = import_module("tensorflow")
    return tensorflow.function(function, autograph=False, jit_compile=use_xla)


def compute_aux_and_gradient(
    function: Callable[[Any], tuple[Any, Any]], parameters: Any
) -> tuple[Any, Any]:
    """Return the auxiliary output of `function` and the gradient of its loss at `parameters`.

    `function` takes `parameters` and returns (loss, auxiliary output).
    """
    if is_jax_backend():
        gradient, auxiliary_output = import_module("jax").grad(function, has_aux=True)(parameters)
        return auxiliary_output, gradient
    with import_module("tensorflow").GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(parameters)
        loss, auxiliary_output = function(parameters)
    return auxiliary_output, tape.gradient(loss, parameters)
