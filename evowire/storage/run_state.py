"""The complete state of a run, except for its dataset."""

from dataclasses import dataclass

from evowire.evaluation.results import RunResults
from evowire.network.base import Network
from evowire.search.state import State
from evowire.settings import Settings


@dataclass(frozen=True)
class RunState:
    settings: Settings  # with every default resolved
    search_state: State
    user_objective_names: tuple[str, ...] = ()  # names of Python functions
    user_mutation_names: tuple[str, ...] = ()
    keras_callback_names: tuple[str, ...] = ()
    initial_networks: tuple[Network, ...] = ()  # a warm start or students, until evaluated
    results: RunResults | None = None  # None while the search runs, or if it was stopped
