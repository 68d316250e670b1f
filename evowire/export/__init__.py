"""Exports of a network for use without evowire. Each format is a module with `write_export`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from evowire.errors import InputError, build_unknown_name_error
from evowire.files import replace_atomically

if TYPE_CHECKING:
    from evowire.data.schema import Schema
    from evowire.export.request import ExportRequest
    from evowire.network.base import Network

# For each format: its module's name, and its default file extension.
FORMATS = {
    "c": ("c_source", ".c"),
    "c-fixed": ("c_fixed", ".c"),
    "arduino": ("arduino", ""),
    "keras": ("keras_file", ".keras"),
    "onnx": ("onnx_file", ".onnx"),
    "litert": ("litert_file", ".tflite"),
    "python": ("python_file", ".py"),
    "excel": ("excel_file", ".xlsx"),
    "latex": ("symbolic", ".tex"),
}
FIXED_POINT_FORMATS = ("c-fixed", "arduino")


def get_supported_formats(network: Network, schema: Schema) -> list[str]:
    excluded_formats = ("python", "excel") if schema.has_window_features else ()
    return [name for name in network.export_formats or FORMATS if name not in excluded_formats]


def export_network(
    network: Network, schema: Schema, format_name: str, request: ExportRequest
) -> list[Path]:
    """Write `network` in `format_name` to `request.path`, and return the paths of all its files.

    Raise `InputError` if the format is unknown or does not support `network`, and `EvoWireError`
    if the export fails verification.
    """
    from evowire.export import interface
    from evowire.export.verification import verify_export

    if format_name not in FORMATS:
        raise build_unknown_name_error("format", format_name, FORMATS)
    supported_formats = get_supported_formats(network, schema)
    if format_name not in supported_formats:
        raise InputError(
            f"The {format_name} format cannot hold this network. "
            f"Use --format {' or '.join(supported_formats)}."
        )
    module_name, _ = FORMATS[format_name]
    module = import_module(f"evowire.export.{module_name}")
    path = request.path / getattr(module, "MAIN_FILE_NAME", "")
    if path.is_dir():
        raise InputError(f"{path} is a directory. Give --out the path of a file.")
    if not getattr(module, "IS_SELF_DESCRIBING", False):
        request.extra_files[interface.get_sidecar_path(path)] = interface.format_interface_json(
            network, schema
        )
    # No file is replaced until the export has passed verification and all files are written.
    with ExitStack() as exit_stack:
        exit_stack.enter_context(_remove_new_directories_on_error(path))
        temporary_path = exit_stack.enter_context(replace_atomically(path))
        verify_export(
            module.write_export(network, schema, temporary_path, request), network, schema
        )
        for extra_path, text in request.extra_files.items():
            exit_stack.enter_context(_remove_new_directories_on_error(extra_path))
            exit_stack.enter_context(replace_atomically(extra_path)).write_text(text, "utf-8")
    return [path, *request.extra_files]


@contextmanager
def _remove_new_directories_on_error(path: Path) -> Iterator[None]:
    new_directories = [parent for parent in path.parents if not parent.exists()]
    try:
        yield
    except BaseException:
        for directory in new_directories:
            with suppress(OSError):
                directory.rmdir()
        raise
