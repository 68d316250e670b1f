"""The interface that each genome type implements for the search."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

from evowire.network.base import Network
from evowire.training.trainer import Trainer


class SearchSpace[N: Network](Protocol):
    """The initialization and variation operators of one genome type.

    All randomness comes from `trainer.rng`. Every returned network is within the space's limits.
    """

    trainer_class: ClassVar[type[Trainer]]  # the class that trains this space's networks

    def create_random_network(self, trainer: Trainer) -> N:
        """Return an untrained network, sampled without regard to the data."""

    def create_initial_network(self, trainer: Trainer) -> N:
        """Return a trained network for the initial population."""

    def build_linear_networks(self) -> Sequence[N]:
        """Return the untrained linear models to add to the initial population, by default none."""
        return ()

    def create_offspring(self, parent: N, mate: N, trainer: Trainer) -> N:
        """Return an offspring of `parent` and `mate` that inherits weights and needs training."""

    def enforce_limits(self, network: Network, trainer: Trainer) -> N:
        """Return `network` reduced to this space's size limits. It may come from another search.

        If it cannot be reduced, the result may be a random untrained network.
        """

    def shrink_network(self, network: Network, trainer: Trainer) -> N:
        """Return `network` after `enforce_limits` and training. It may come from another search.

        An override may also prune it by a random amount before training.
        """
        return trainer.fit(self.enforce_limits(network, trainer))

    def reinitialize_weights(self, network: N, trainer: Trainer) -> N:
        """Return a network with the genes of `network` and newly initialized weights."""
