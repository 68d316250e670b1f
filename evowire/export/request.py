"""The argument and result types of each format's `write_export`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from evowire.integer.fixed_point import FixedPoint

# The result of `write_export`. It runs the export on float32 rows and returns the outputs, or
# None if the runtime is not installed.
ExportRuntime = Callable[[Any], Any]


@dataclass(frozen=True)
class ExportRequest:
    """The arguments of `write_export` besides the network, the schema and the temporary path."""

    path: Path
    prefix: str
    build_fixed_point: Callable[[], FixedPoint]
    # `write_export` adds the text of any further file here, by its path.
    extra_files: dict[Path, str] = field(default_factory=dict)
    archive_members: dict[str, str] = field(default_factory=dict)  # texts to add to a Keras file
