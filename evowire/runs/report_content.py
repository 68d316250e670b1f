"""The networks and picks of a front, as the plain data that the report takes."""

from collections.abc import Sequence

from evowire.data.dataset import Dataset
from evowire.report.networks import ReportedNetwork
from evowire.report.page import SIZE_NAMES, PicksBySizeName
from evowire.runs.model import Model
from evowire.runs.picks import list_picks_by_limit
from evowire.search.state import State


def collect_report_content(
    models: Sequence[Model], state: State, dataset: Dataset
) -> tuple[dict[int, ReportedNetwork], PicksBySizeName]:
    """Return the networks of `models` by id, and the picks for each size that they have."""
    networks = {
        model.id: ReportedNetwork(
            model.network, model.get_evaluation_network(dataset), model.schema
        )
        for model in models
    }
    picks = {name: list_picks_by_limit(models, state, name) for name in SIZE_NAMES}
    return networks, {name: steps for name, steps in picks.items() if steps}
