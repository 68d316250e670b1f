"""The run directory, with an exclusive write lock and atomic file writes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from evowire.data.dataset import Dataset
from evowire.data.schema import Schema
from evowire.errors import InputError
from evowire.files import replace_atomically
from evowire.storage import checkpoint
from evowire.storage.run_state import RunState

PLOT_NAMES = (
    "pareto",
    "objectives",
    "generations",
    "hypervolume",
    "predictions",
    "inputs",
    "wiring",
)
OUTPUT_FILE_NAMES: tuple[str, ...] = (
    "front.csv",
    "history.csv",
    "folds.csv",
    "comparison.csv",
    "model.keras",
    "model.keras.json",
    "report.html",
)
OUTPUT_FILE_NAMES += tuple(f"{name}.png" for name in (*PLOT_NAMES, "comparison"))
logger = logging.getLogger("evowire")


def check_replaceable(path: Path, source_name: str) -> None:
    """Raise InputError if writing `path` would overwrite the run's data or a file of any run.

    The data is matched by `source_name` alone, since it may have been moved with the run.
    """
    resolved_path = path.resolve()
    parent_names = [f"{directory.name}/" for directory in resolved_path.parents]
    if resolved_path.is_file() and source_name in (resolved_path.name, *parent_names):
        raise InputError(
            f"{path} has the name of the run's data, or is inside it. Choose another path."
        )
    for candidate_path in {resolved_path, path.parent.resolve() / path.name}:
        if candidate_path.parent.name == "checkpoint":
            directory = candidate_path.parent.parent
        elif candidate_path.name in OUTPUT_FILE_NAMES:
            directory = candidate_path.parent
        else:
            continue
        if RunDirectory(directory)._state_paths:
            raise InputError(f"{path} is a file of a run directory. Choose another path.")


def find_unused_directory(preferred_path: Path) -> Path:
    """Return the first of `preferred_path`, `preferred_path`-2, -3, ... that has no checkpoint."""
    path = preferred_path
    suffix = 1
    while (path / "checkpoint").exists():
        suffix += 1
        path = preferred_path.with_name(f"{preferred_path.name}-{suffix}")
    return path


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    def _get_checkpoint_path(self, name: str) -> Path:
        return self.path / "checkpoint" / name

    @property
    def _state_paths(self) -> list[Path]:
        """The paths of the existing state files, newest first."""
        paths = map(self._get_checkpoint_path, ("state.npz", "previous.npz"))
        return [path for path in paths if path.exists()]

    def check_unused(self) -> None:
        if self._state_paths:
            raise InputError(
                f"{self.path} contains an earlier run. Choose another --out, or resume it: "
                f"evowire resume {self.path}"
            )
        checkpoint_paths = [
            path
            for path in self._get_checkpoint_path("").glob("*")
            if path.name != "lock" or path.stat().st_size
        ]
        for path in (*checkpoint_paths, *(self.path / name for name in OUTPUT_FILE_NAMES)):
            if path.exists():
                raise InputError(f"A run could overwrite {path}. Move it, or choose another --out.")

    def check_run_exists(self) -> None:
        if not self._state_paths:
            raise InputError(f"There is no run in {self.path}. Start one with: evowire run DATA")

    @contextmanager
    def acquire_write_lock(self) -> Iterator[None]:
        """Hold the directory's write lock, and delete leftover temporary checkpoint files.

        Raise InputError if another process holds the lock or the directory is not writable. The
        operating system releases the lock if the process terminates.
        """
        from filelock import FileLock, Timeout

        lock = FileLock(self._get_checkpoint_path("lock"), blocking=False)
        try:
            self._get_checkpoint_path("").mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(
                f"Another process is running in {self.path}. Wait for it, or stop it first."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to {self.path}: {error.strerror}. Use a writable directory."
            ) from None
        try:
            # A killed process may have left temporary files.
            for temporary_path in self._get_checkpoint_path("").glob(".*.draft.npz"):
                temporary_path.unlink()
            yield
        finally:
            lock.release()

    def save_dataset(self, dataset: Dataset) -> None:
        with (
            replace_atomically(self._get_checkpoint_path("data.npz")) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            checkpoint.write_dataset(file, dataset)

    def save_run_state(self, run_state: RunState, keep_previous: bool = False) -> None:
        """Write `run_state` to `state.npz`, and move the existing file to `previous.npz`.

        With `keep_previous`, an existing `previous.npz` is kept, as `state.npz` may be corrupt.
        """
        backup_path = (
            None
            if keep_previous and len(self._state_paths) == 2
            else self._get_checkpoint_path("previous.npz")
        )
        with (
            replace_atomically(
                self._get_checkpoint_path("state.npz"), backup_path
            ) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            checkpoint.write_run_state(file, run_state)

    def read_schema_and_source(self) -> tuple[Schema, str]:
        self.check_run_exists()
        with self._convert_read_errors(self._get_checkpoint_path("data.npz")):
            return checkpoint.read_schema_and_source(self._get_checkpoint_path("data.npz"))

    def load_dataset(self) -> Dataset:
        with self._convert_read_errors(self._get_checkpoint_path("data.npz")):
            return checkpoint.read_dataset(self._get_checkpoint_path("data.npz"))

    def load_run_state(self, schema: Schema) -> RunState:
        self.check_run_exists()
        state_path = self._get_checkpoint_path("state.npz")
        previous_path = self._get_checkpoint_path("previous.npz")
        try:
            with self._convert_read_errors(state_path):
                return checkpoint.read_run_state(state_path, schema, cache(self.load_dataset))
        except checkpoint.NewerFormatError:
            raise
        except InputError as error:
            if not previous_path.exists():
                raise
            with self._convert_read_errors(previous_path):
                run_state = checkpoint.read_run_state(
                    previous_path, schema, cache(self.load_dataset)
                )
            # Without `state.npz`, a writer is between its two renames, or was killed there.
            if state_path.exists():
                logger.warning(
                    "%s Using the one before, of generation %d.",
                    error,
                    run_state.search_state.generation,
                )
            return run_state

    @contextmanager
    def _convert_read_errors(self, path: Path) -> Iterator[None]:
        """Convert the errors of reading a corrupt file at `path` to InputError."""
        try:
            yield
        except InputError:
            raise
        except checkpoint.CORRUPTION_ERRORS as error:
            cause = (str(error) or type(error).__name__).splitlines()[0]
            raise InputError(f"The checkpoint {path} is damaged ({cause}).") from None
