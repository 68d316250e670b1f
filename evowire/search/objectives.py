"""The built-in objectives, and the transformation of scores to points in objective space."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from evowire.data.dataset import Dataset
from evowire.data.rows import Rows
from evowire.data.schema import Goal, Schema
from evowire.integer.calibration import CalibrationSet
from evowire.integer.compilation import compile_network
from evowire.integer.costs import COST_NAMES, estimate_costs
from evowire.network.base import Network
from evowire.network.graph import get_feedforward_network
from evowire.settings import Settings


@dataclass(frozen=True)
class ObjectiveContext:
    """The data that an objective can access. It excludes the holdout rows."""

    network: Network
    schema: Schema
    # Returns the train and test rows. A saved run loads them only when this is called.
    get_rows: Callable[[], tuple[Rows, Rows]]
    compute_mean_loss: Callable[[Network, Rows], float]
    get_sample: Callable[[], CalibrationSet]

    @classmethod
    def from_saved_network(
        cls, network: Network, schema: Schema, get_dataset: Callable[[], Dataset]
    ) -> ObjectiveContext:
        """Return a context that evaluates `network` without an engine, and loads data lazily."""
        return cls(
            network,
            schema,
            lambda: (get_dataset().train_rows, get_dataset().test_rows),
            lambda network, rows: network.compute_mean_loss(rows, schema),
            lambda: CalibrationSet.from_dataset(schema, get_dataset()),
        )

    @cached_property
    def integer_costs(self) -> dict[str, int]:
        feedforward_network = get_feedforward_network(self.network)
        assert feedforward_network
        return estimate_costs(compile_network(feedforward_network, self.get_sample()))

    @cached_property
    def losses(self) -> list[float]:
        """The train loss and the test loss, each at least the noise floor. NaN is preserved."""
        return [
            max(self.compute_mean_loss(self.network, rows), rows.loss.noise_floor)
            for rows in self.get_rows()
        ]


@dataclass(frozen=True)
class Objective:
    """A score that the search can minimize.

    compute_score: returns the score of the network in a context.
    transform_score: maps scores to the scale on which crowding and hypervolume are computed.
    compute_worst_score: returns a pessimistic score. The hypervolume's reference is twice this.
    goal: if set, the objective applies only to a schema with this `goal`.
    is_expensive: if set, the search computes the score only if it is a selected objective. The
        front reports it for the final networks.
    """

    compute_score: Callable[[ObjectiveContext], float]
    transform_score: Callable[[np.ndarray], np.ndarray]
    compute_worst_score: Callable[[Settings, Dataset], float]
    goal: Goal | None = None
    is_expensive: bool = False


def _compute_constant_error(settings: Settings, dataset: Dataset) -> float:
    """Return the error of a constant prediction: the mean target, or the weighted class prior."""
    if not dataset.schema.classes:
        return dataset.schema.compute_error(
            dataset.test_rows.compute_mean_loss(0.0 * dataset.test_rows.y) + 1e-3
        )
    class_totals = dataset.compute_class_totals(dataset.train_indices) * (
        dataset.schema.class_weights or 1.0
    )
    prior = class_totals[class_totals > 0] / class_totals.sum()
    entropy = float(-prior @ np.log(prior))
    return dataset.schema.compute_error(max(entropy, dataset.schema.loss.noise_floor))


def _compute_max_macs(settings: Settings, dataset: Dataset) -> float:
    """Return an upper bound on multiply-adds: `max_synapses` times the number of input positions.

    For graph data, the number of positions (nodes) is squared.
    """
    uses_per_weight = math.prod(dataset.schema.axes)
    if dataset.schema.layout.name == "graph":
        uses_per_weight **= 2
    return (settings.max_synapses or 0) * uses_per_weight


def _get_integer_cost(name: str, context: ObjectiveContext) -> float:
    return context.integer_costs[name]


def _compute_max_integer_cost(settings: Settings, dataset: Dataset) -> float:
    """Return an upper bound on flash, instructions and RAM.

    It allows 100 for each synapse, including neuron overhead, and 4,000 for the lookup tables.
    """
    return 100 * (settings.max_synapses or 0) * math.prod(dataset.schema.axes) + 4000


# Each objective is a column of front.csv. To add an objective, add an entry.
OBJECTIVES: dict[str, Objective] = {
    "train_error": Objective(
        lambda context: context.schema.compute_error(context.losses[0]),
        np.log,
        _compute_constant_error,
    ),
    "test_error": Objective(
        lambda context: context.schema.compute_error(context.losses[1]),
        np.log,
        _compute_constant_error,
    ),
    "inputs": Objective(
        lambda context: len(context.schema.get_used_columns(context.network.used_inputs)),
        np.positive,
        lambda _, dataset: len(dataset.schema.columns),
    ),
    "synapses": Objective(
        lambda context: context.network.synapses,
        np.log,
        lambda settings, _: settings.max_synapses or 0,
    ),
    # arcsinh is logarithmic but defined at 0, the macs of a bias-only network.
    "macs": Objective(lambda context: context.network.macs, np.arcsinh, _compute_max_macs),
    **{
        name: Objective(
            partial(_get_integer_cost, name),
            np.log,
            _compute_max_integer_cost,
            "targets",
            is_expensive=True,
        )
        for name in COST_NAMES
    },
    "code_size": Objective(
        lambda context: (context.network.encoder or context.network).shape[1],
        np.positive,
        lambda settings, _: max(settings.code or [8]),
        "reconstruction",
    ),
}
DEFAULT_OBJECTIVE_NAMES = frozenset(Settings.model_fields["objectives"].default)
# Only the search reads these scores. The distilled scores are computed on real and synthetic rows
# together, if there is a teacher. The values are keys in checkpoints.
TRAIN_LOSS = "train_loss"
TEST_LOSS = "test_loss"
DISTILLED_ERROR = "taught_error"
DISTILLED_LOSS = "taught_loss"
INTERNAL_SCORE_NAMES = (TRAIN_LOSS, TEST_LOSS, DISTILLED_ERROR, DISTILLED_LOSS)


def get_applicable_objectives(schema: Schema) -> dict[str, Objective]:
    return {
        name: objective
        for name, objective in OBJECTIVES.items()
        if objective.goal in (None, schema.goal)
        and not (objective.is_expensive and not schema.has_flat_inputs)
    }


def find_user_error_name(settings: Settings) -> str | None:
    """Return the first user-defined objective if test_error is no objective, else None."""
    if "test_error" in settings.objectives:
        return None
    return next((name for name in settings.objectives if name not in OBJECTIVES), None)


def complete_scores(
    scores: Mapping[str, float],
    context: ObjectiveContext,
    selected_objectives: Sequence[str] = (),
    include_losses: bool = True,
) -> dict[str, float]:
    """Return a copy of `scores` with the missing scores computed from `context`.

    An objective with `is_expensive` is computed only if it is in `selected_objectives`. TRAIN_LOSS
    and TEST_LOSS are computed only if `include_losses`.
    """
    completed_scores = dict(scores)
    for name, objective in get_applicable_objectives(context.schema).items():
        if name not in scores and (name in selected_objectives or not objective.is_expensive):
            completed_scores[name] = objective.compute_score(context)
    if include_losses and TEST_LOSS not in scores:
        completed_scores[TRAIN_LOSS], completed_scores[TEST_LOSS] = context.losses
    return completed_scores


def to_objective_points(
    scores: Iterable[Mapping[str, float]], objectives: Sequence[str]
) -> np.ndarray:
    """Return `scores` as an array of shape (candidates, objectives).

    Each built-in objective's `transform_score` is applied. User-defined scores are unchanged.
    """
    score_rows = []
    for candidate_scores in scores:
        score_rows.append([candidate_scores[name] for name in objectives])
    points = np.array(score_rows, float).reshape(-1, len(objectives))
    for column_index, name in enumerate(objectives):
        if name in OBJECTIVES:
            points[:, column_index] = OBJECTIVES[name].transform_score(points[:, column_index])
    return points
