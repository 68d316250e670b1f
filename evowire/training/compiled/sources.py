"""Finding the source files that a kernel's machine code can depend on."""

import ast
from collections.abc import Iterator
from pathlib import Path


def find_kernel_sources(package_directory: Path) -> dict[Path, bytes]:
    """Return the source by path of each module with a `@compile_kernel`, and of its imports.

    Imports are followed transitively, but only within `package_directory`.
    """
    pending_paths = [
        path
        for path in package_directory.rglob("[_a-z]*.py")
        if b"\n@compile_kernel" in path.read_bytes()
    ]
    sources = {}
    while pending_paths:
        path = pending_paths.pop()
        if path not in sources:
            sources[path] = path.read_bytes()
            pending_paths.extend(_find_imported_files(sources[path], package_directory))
    return sources


def _find_imported_files(source: bytes, package_directory: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            package_name, *parts = name.split(".")
            if package_name == package_directory.name:
                yield _resolve_module(package_directory, parts)


def _resolve_module(directory: Path, parts: list[str]) -> Path:
    """Return the file that defines the dotted name `parts`, a module or one of its attributes."""
    for part in parts:
        if (directory / f"{part}.py").is_file():
            return directory / f"{part}.py"
        if not (directory / part).is_dir():
            break
        directory /= part
    return directory / "__init__.py"
