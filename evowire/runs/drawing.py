"""Selection of the function and the data for each of a run's plots."""

from collections.abc import Callable
from typing import Any

from evowire.data.dataset import Dataset
from evowire.errors import build_unknown_name_error
from evowire.evaluation.formatting import describe_evaluation_rows
from evowire.plots import effects, fit, fronts
from evowire.plots.summary import RunSummary
from evowire.runs.model import Model
from evowire.storage.run_directory import PLOT_NAMES


def draw_plot(
    name: str, model: Model, summary: RunSummary, get_dataset: Callable[[], Dataset], ax: Any
) -> Any:
    """Draw the plot `name` of `model` and its run's `summary` on `ax`, and return the axes."""
    if name not in PLOT_NAMES:
        raise build_unknown_name_error("plot", name, PLOT_NAMES)
    title = f"Network {model.id} ({model.synapses} synapses)"
    if name == "predictions":
        dataset = get_dataset()
        network = model.get_evaluation_network(dataset)
        return fit.plot_predictions(network, dataset, model.schema, title, ax)
    if name == "inputs":
        title += f"\non the {describe_evaluation_rows(get_dataset())}"
        return effects.plot_feature_effects(
            model.compute_feature_effects(), summary.schema, title, ax
        )
    if name == "wiring":
        return model.draw(ax)
    return getattr(fronts, f"plot_{name}")(summary, ax)
