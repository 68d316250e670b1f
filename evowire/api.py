"""The Python entry points that start, resume and retrain a run."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from evowire.data.parsed_column import WarningNote
from evowire.driver.execution import Execution
from evowire.driver.hooks import Hooks, RunCallback, resolve_objectives
from evowire.driver.plan import Plan, create_run
from evowire.driver.retrained_run import save_retrained_run
from evowire.errors import InputError, emit_warning, import_optional_module
from evowire.runs.run import Run, load
from evowire.search.offspring import UserMutation
from evowire.search.progress import should_stop_early
from evowire.search.scorer import UserObjective
from evowire.search.state import State
from evowire.settings import parse_settings
from evowire.storage.run_directory import RunDirectory, logger
from evowire.storage.run_state import RunState
from evowire.terminal.progress import LiveDisplay

GenerationCallback = Callable[[State], object]


def evolve(
    X: Any,
    y: Any = None,
    *,
    sample_weight: Any = None,
    out: str | Path | None = None,
    config: str | Path | None = None,
    mutations: Sequence[UserMutation] = (),
    callback: GenerationCallback | None = None,
    keras_callbacks: Sequence[Any] = (),
    verbose: bool = False,
    **settings: Any,
) -> Run:
    """Search for the smallest network at each level of error, and return the finished run.

    X: an array, a DataFrame, a file, a directory or the name of a built-in problem. Without `y`,
        it includes the target. A dictionary is read like an .npz file.
    y: the targets, one for each row of `X`.
    sample_weight: a weight for each row of `X`.
    out: the directory for the checkpoint and the results. If None, nothing is written.
    config: a TOML file of settings. Keyword arguments override it.
    mutations: functions `(network, rng) -> network`, used in addition to the built-in mutations.
    callback: called with the search state after each generation. Returning True stops the search.
    keras_callbacks: passed to every `fit` call of the keras engine.
    verbose: print the same progress and results as the command line.
    settings: any option of `evowire run`, with underscores. `objectives` may also contain
        functions `(network, train_rows, test_rows) -> float`, `start` may be a Keras model, and
        `dask` may be a Client.
    """
    settings["objectives"], user_objectives = resolve_objectives(settings.get("objectives"))
    keras_model = None
    if not isinstance(settings.get("start"), str | os.PathLike | None):
        keras_model = settings.pop("start")
    dask_client = None if isinstance(settings.get("dask"), str) else settings.pop("dask", None)
    parsed_settings = parse_settings(settings, config)
    run_directory = RunDirectory(Path(out)) if out else None
    if run_directory:
        run_directory.check_unused()
    if parsed_settings.tensorboard:
        import_optional_module("tensorboard", "tensorboard")
        if not run_directory:
            raise InputError("tensorboard=True writes logs to the run directory. Set it with out=.")
    with ExitStack() as exit_stack:
        dask_client = _connect_dask_client(dask_client or parsed_settings.dask, exit_stack)
        displays = _create_displays(verbose)
        hooks = Hooks(user_objectives, mutations, keras_callbacks, callback, displays, dask_client)
        plan, run_state = create_run(X, y, sample_weight, parsed_settings, keras_model, hooks)
        for note in plan.dataset.notes:
            if isinstance(note, WarningNote) and not verbose:  # LiveDisplay prints all notes.
                emit_warning(note)
        if run_directory:
            exit_stack.enter_context(run_directory.acquire_write_lock())
            run_directory.check_unused()  # Another process may have used it before the lock.
            run_directory.save_dataset(plan.dataset)
        run = Execution(plan, run_state, run_directory).run_search()
    if not verbose:
        for warning in run.cautions:
            emit_warning(warning)
    return run


def resume(
    path: str | Path,
    *,
    generations: int | None = None,
    time: float | str | None = None,
    jobs: int | None = None,
    dask: Any = None,
    objectives: Sequence[str | UserObjective] = (),
    mutations: Sequence[UserMutation] = (),
    callback: GenerationCallback | None = None,
    keras_callbacks: Sequence[Any] = (),
    verbose: bool = False,
) -> Run:
    """Resume the run saved in the directory `path`, and return the finished run.

    generations: the total number of generations to reach.
    time: additional search time, in seconds or as a string such as "5m". Without `generations`
        and `time`, the run continues to its original budget.
    jobs: the number of threads or processes. The default is all cores.
    dask: a Dask Client or the address of a scheduler.
    objectives, mutations, keras_callbacks: the functions and Keras callbacks that the run was
        started with. A checkpoint stores only their names, so they must be passed again.
    callback, verbose: as for `evolve`.
    """
    _, user_objectives = resolve_objectives(objectives)
    run_directory = RunDirectory(Path(path))
    overrides = parse_settings({"generations": generations, "time": time, "jobs": jobs})
    schema, _ = run_directory.read_schema_and_source()
    with run_directory.acquire_write_lock(), ExitStack() as exit_stack:
        dask_client = _connect_dask_client(dask, exit_stack)
        displays = _create_displays(verbose)
        hooks = Hooks(user_objectives, mutations, keras_callbacks, callback, displays, dask_client)
        run_state = run_directory.load_run_state(schema)
        _check_hook_names(path, run_state, hooks)
        settings = run_state.settings
        if settings.is_retrained:
            raise InputError(
                f"{path} holds a retrained network, which has no search to resume. To search from "
                f"it, use: evowire run DATA --start {path}"
            )
        state = run_state.search_state
        if overrides.generations or overrides.time:
            total_seconds = state.seconds + overrides.time if overrides.time else None
            settings = settings.model_copy(
                update={
                    "generations": overrides.generations,
                    "time": total_seconds,
                    "early_stop": False,
                }
            )
        max_generations = settings.generations or math.inf
        if state.generation >= max_generations or should_stop_early(state, settings):
            advice = "To extend it, increase --generations or pass --time."
            logger.warning("The run has reached generation %d. %s", state.generation, advice)
        plan = Plan.from_settings(run_directory.load_dataset(), settings, hooks, overrides.jobs)
        return Execution(plan, replace(run_state, settings=settings), run_directory).run_search()


def retrain(path: str | Path, data: Any, out: str | Path, **pick: Any) -> Run:
    """Retrain a network of the run in `path` on `data`, and save it as a new run in `out`.

    `pick` takes the arguments of `Run.pick`. See `Model.retrain`.
    """
    run_directory = RunDirectory(Path(out))
    run_directory.check_unused()
    model = load(path).pick(**pick).retrain(data)
    with run_directory.acquire_write_lock():
        run_directory.check_unused()
        return save_retrained_run(model, run_directory)


def _check_hook_names(path: str | Path, run_state: RunState, hooks: Hooks) -> None:
    """Raise InputError if the function names in `hooks` differ from those in `run_state`."""
    saved_names_by_parameter = {
        "objectives": run_state.user_objective_names,
        "mutations": run_state.user_mutation_names,
        "keras_callbacks": run_state.keras_callback_names,
    }
    for (parameter, saved_names), passed_names in zip(
        saved_names_by_parameter.items(), hooks.function_names, strict=True
    ):
        if saved_names != passed_names:
            name_list = ", ".join(saved_names)
            raise InputError(
                f"This run was started with these custom {parameter}: {name_list or 'none'}. Pass "
                f"the same in Python: evowire.resume({str(path)!r}, {parameter}=[{name_list}])"
            )


def _create_displays(verbose: bool) -> list[RunCallback]:
    return [LiveDisplay()] if verbose else []


def _connect_dask_client(client_or_address: Any, exit_stack: ExitStack) -> Any:
    """Return a Dask client for `client_or_address`, or None if that is None.

    A client that is created from an address is closed when `exit_stack` exits.
    """
    if client_or_address is None:
        return None
    import_optional_module("distributed", "dask")
    from evowire.parallel.cluster import connect_client

    return exit_stack.enter_context(connect_client(client_or_address))
