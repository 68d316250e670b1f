"""Callbacks and user-defined functions of a run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from evowire.errors import InputError
from evowire.evaluation.model_selection import SELECTION_SCORE
from evowire.runs.run import Run
from evowire.search.objectives import INTERNAL_SCORE_NAMES, OBJECTIVES
from evowire.search.offspring import UserMutation
from evowire.search.scorer import UserObjective
from evowire.search.state import State


class RunCallback:
    """The base class of displays and loggers, with one method for each event of a run."""

    def on_search_begin(self, run: Run, job_count: int, device: str | None) -> None:
        """Handle the start of the search, after loading the data and before any training."""

    def on_generation_end(self, state: State) -> None:
        """Handle a completed generation, whose result is `state`."""

    def on_search_end(self) -> None:
        """Handle the end of the search, before the refit and before the outputs are written."""

    def on_fold_begin(self, fold_index: int, fold_count: int) -> None:
        """Handle the start of the search of one cross-validation fold, after `on_search_end`."""

    def on_results_saved(self, run: Run) -> None:
        """Handle `run` after its final checkpoint, before `write_outputs` writes its files."""

    def close(self) -> None:
        """Release resources. This is called last, also after an error or an interrupt."""

    def on_run_end(self, run: Run) -> None:
        """Handle the end of `run`, after all outputs are written."""


@dataclass(frozen=True)
class Hooks:
    """The Python objects that the user passes to a run. A checkpoint stores only function names."""

    objectives: dict[str, UserObjective] = field(default_factory=dict)
    mutations: Sequence[UserMutation] = ()
    keras_callbacks: Sequence[Any] = ()
    callback: Callable[[State], object] | None = None
    run_callbacks: Sequence[RunCallback] = ()
    dask_client: Any = None  # A `distributed.Client`, or None.

    @property
    def function_names(self) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
        """The names of the objectives, of the mutations and of the Keras callbacks."""
        mutation_names = tuple(map(get_callable_name, self.mutations))
        callback_names = tuple(map(get_callable_name, self.keras_callbacks))
        return tuple(self.objectives), mutation_names, callback_names


def get_callable_name(function: Any) -> str:
    function = getattr(function, "func", function)  # Unwrap a `functools.partial`.
    return str(getattr(function, "__name__", type(function).__name__))


def resolve_objectives(objectives: Any) -> tuple[Any, dict[str, UserObjective]]:
    """Return `objectives` with each function replaced by its name, and those functions by name.

    None or a string is returned unchanged. Raise InputError for a duplicate or reserved name.
    """
    if objectives is None or isinstance(objectives, str):
        return objectives, {}
    entries = [objectives] if callable(objectives) else list(objectives)
    user_objectives = {get_callable_name(entry): entry for entry in entries if callable(entry)}
    reserved_names = {
        *OBJECTIVES,
        *INTERNAL_SCORE_NAMES,
        "id",
        "recommended",
        "generation",
        SELECTION_SCORE,
        "<lambda>",
    }
    reserved_names |= {
        name for name in user_objectives if name.startswith(("holdout_", "test_error_"))
    }
    functions = [entry for entry in entries if callable(entry)]
    if len(user_objectives) < len(functions) or user_objectives.keys() & reserved_names:
        raise InputError(
            "Each objective function needs a unique name that is not a column of front.csv. "
            f"Got: {', '.join(map(get_callable_name, functions))}. Define each with def."
        )
    return [
        get_callable_name(entry) if callable(entry) else entry for entry in entries
    ], user_objectives
