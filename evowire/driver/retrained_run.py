"""Saving a retrained model as a run whose front is that one network."""

from dataclasses import replace

from evowire.driver.outputs import write_history, write_outputs
from evowire.driver.plan import create_initial_state
from evowire.evaluation.results import RunResults
from evowire.runs.model import Model
from evowire.runs.run import Run
from evowire.search.objectives import DEFAULT_OBJECTIVE_NAMES
from evowire.search.state import to_front_history_entry
from evowire.storage.run_directory import RunDirectory
from evowire.storage.run_state import RunState


def save_retrained_run(model: Model, run_directory: RunDirectory) -> Run:
    """Write the result of `Model.retrain` to `run_directory`, whose lock the caller holds."""
    dataset = model.get_dataset()
    assert dataset
    # The schema keeps any threshold, which the few new rows must not set again.
    cleared_settings = dict.fromkeys(("recall", "precision", "folds", "max_grown_synapses"))
    settings = model.settings.model_copy(
        update=cleared_settings
        | {"is_retrained": True, "objectives": tuple(sorted(DEFAULT_OBJECTIVE_NAMES))}
    )
    state = replace(
        create_initial_state(settings, dataset),
        generation=1,
        evaluations=1,
        front=(model.candidate,),
        history=((1, 1, 0.0, 0.0, 0),),
        front_history=(to_front_history_entry(model.candidate),),
    )
    results = RunResults((model.network,), (model.measures,), model.id, {}, "")
    run_state = RunState(settings, state, results=results)
    run_directory.save_dataset(dataset)
    run_directory.save_run_state(run_state)
    run = Run(run_state, dataset.schema, dataset.source_name, run_directory.path, dataset)
    write_history(state, run_directory.path)
    write_outputs(run, run_directory.path, include_model=True)
    return run
