"""Atomic file writes, and escaping of CSV cells against formula injection."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evowire.errors import EvoWireError


@contextmanager
def replace_atomically(path: Path, backup: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path that atomically replaces `path` when the block succeeds.

    If `backup` is set, an existing file at `path` is first renamed to it. An OSError is raised as
    EvoWireError.
    """
    temporary_path = path.with_name(f".{path.stem}.{os.getpid()}.draft{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            if backup and path.exists():
                path.replace(backup)
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise EvoWireError(
            f"Cannot write {path}: {error.strerror or error}. Previously saved files are intact."
        ) from None


def escape_csv_formula(cell: Any) -> Any:
    """Return `cell`, prefixed with an apostrophe if a spreadsheet would evaluate it as a formula.

    Non-strings, signed decimal numbers and a single sign character are returned unchanged.
    """
    if isinstance(cell, str) and re.match(r"[=@\t\r]|[+-](?![\d.+-]*$)", cell):
        return f"'{cell}"
    return cell
