"""The interface of a training engine, with the configuration and the result of a fit."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from math import ceil
from typing import Any, ClassVar, Literal

import numpy as np
from threadpoolctl import threadpool_limits

from evowire.data.rows import TILE_SIZE, Rows
from evowire.network.base import Network
from evowire.network.graph import FeedforwardNetwork
from evowire.parallel.thread_pool import ParallelMap, open_thread_pool

FINAL_LEARNING_RATE_FRACTION = 0.02  # Cosine decay ends at this fraction of the initial rate.
OptimizerName = Literal["adam", "sgd", "bfgs"]


@dataclass(frozen=True)
class TrainingConfig:
    """The hyperparameters of one fit. Equal configurations give every engine the same batches.

    Attributes:
        batch_size: The row count per batch, which is rounded up to a multiple of `TILE_SIZE`.
        l1: The L1 penalty on every synapse, in addition to its layer's penalty.
        l2: The L2 penalty on every synapse, in addition to its layer's penalty.
        loss_scale: The residual scale of a surrogate loss. See `Loss.compute_residual_scale`.
        early_termination_threshold: "bfgs" stops if its extrapolated final loss exceeds this.
        max_rows: If set, "bfgs" trains on a sample of about this many rows, chosen by `seed`.
    """

    steps: int
    optimizer: OptimizerName = "adam"
    learning_rate: float = 0.01
    use_cosine_decay: bool = False
    batch_size: int = 64
    l1: float = 0.0
    l2: float = 0.0
    seed: int = 0
    loss_scale: float = 1.0
    early_termination_threshold: float = np.inf
    max_rows: int | None = None

    def build_batch_indices(self, rows: Rows) -> np.ndarray:
        """Return int32 indices into `rows.tiles`, shape (steps, tiles per batch); -1 is padding.

        A tile is a block of `TILE_SIZE` rows. The tiles are reshuffled for each epoch.
        """
        tile_count = len(rows.tiles)
        tiles_per_batch = min(ceil(self.batch_size / TILE_SIZE), tile_count)
        steps_per_epoch = ceil(tile_count / tiles_per_batch)
        epoch_count = ceil(self.steps / steps_per_epoch)
        tile_indices = np.full((epoch_count, steps_per_epoch * tiles_per_batch), -1, np.int32)
        sort_keys = np.random.default_rng(self.seed).random((epoch_count, tile_count))
        tile_indices[:, :tile_count] = sort_keys.argsort(axis=1)
        return tile_indices.reshape(-1, tiles_per_batch)[: self.steps]

    def compute_learning_rates(self) -> np.ndarray:
        if not self.use_cosine_decay:
            return np.full(self.steps, float(self.learning_rate))
        cosine = (1 + np.cos(np.pi * np.arange(self.steps) / self.steps)) / 2
        return np.asarray(
            self.learning_rate
            * (FINAL_LEARNING_RATE_FRACTION + (1 - FINAL_LEARNING_RATE_FRACTION) * cosine)
        )


TrainingJob = tuple[FeedforwardNetwork, Rows, TrainingConfig]


@dataclass(frozen=True)
class FitResult:
    """A trained network and its loss curve.

    `losses` is sampled at even intervals. The stacked engine returns only the final loss.
    """

    network: Network
    losses: np.ndarray


@dataclass(frozen=True)
class Engine(ABC):
    """A training backend. Callers branch on its capability flags, and never on its name.

    Attributes:
        has_fast_fits: Whether a fit takes milliseconds, so that an offspring can have several.
        releases_gil: Whether threads can run fits in parallel.
        batches_networks: Whether it trains a whole generation in one call.
        supports_all_keras_features: Whether it runs any Keras activation, initializer and callback.
        default_population: The default population size. It and `default_generations` are chosen so
            that a run takes one to a few minutes.
        activations: The names of the activations that networks may use.
        requires_shared_process: Whether workers must be threads of this process instead of forked
            processes.
    """

    name: ClassVar[str]
    supported_optimizers: ClassVar[tuple[OptimizerName, ...]] = ("adam", "sgd")
    has_fast_fits: ClassVar[bool] = False
    releases_gil: ClassVar[bool] = False
    batches_networks: ClassVar[bool] = False
    uses_keras: ClassVar[bool] = True
    supports_all_keras_features: ClassVar[bool] = False
    default_population: ClassVar[int]
    default_generations: ClassVar[int]

    jobs: int = 1
    activations: tuple[str, ...] = ()
    keras_callbacks: Sequence[Any] = ()
    has_image_inputs: bool = False
    requires_shared_process: bool = False

    @property
    def device_name(self) -> str | None:
        """The name of the training device, or None if the engine does not select a device."""
        return None

    @abstractmethod
    def load_backend(self) -> None:
        """Load the libraries and kernels that would otherwise delay the first fit."""

    def prepare_rows(self, rows: Rows) -> object:
        """Cache the engine's layout of `rows` in this process, so that workers share one copy."""
        return None

    @abstractmethod
    def open_local_pool(self) -> AbstractContextManager[ParallelMap]:
        """Return a context manager that yields a parallel map over workers on this machine."""

    @contextmanager
    def open_worker_pool(self, client: Any = None) -> Iterator[ParallelMap]:
        """Yield a map over initialized workers, on the Dask `client` or else on this machine.

        The workers are released when the context exits.
        """
        pool: AbstractContextManager[ParallelMap]
        if client:
            from evowire.parallel.cluster import ClusterMap

            pool = ClusterMap(client, self.load_backend, requires_lock=not self.releases_gil)
        else:
            pool = self.open_local_pool()
        # More than one BLAS thread per worker would oversubscribe the cores and change rounding.
        with threadpool_limits(1), pool as parallel_map:
            yield parallel_map

    @abstractmethod
    def fit(self, network: Any, rows: Rows, config: TrainingConfig) -> FitResult:
        """Train `network` on `rows` with `config`, starting from its current weights.

        `network` is not modified. On divergence, the result's losses or weights contain NaN or inf.
        """

    def fit_networks(self, jobs: Sequence[TrainingJob]) -> list[FitResult]:
        self.load_backend()
        with open_thread_pool(self.jobs if self.releases_gil else 1) as parallel_map:
            return parallel_map(lambda job: self.fit(*job), jobs)

    @abstractmethod
    def compute_loss(self, network: Any, rows: Rows) -> float:
        """Return the mean loss of `network` on `rows`, without penalties or dropout."""

    @abstractmethod
    def predict(self, network: Any, rows: Rows) -> np.ndarray:
        """Return the float32 outputs of `network` for `rows`, shape (rows, outputs).

        Training and exported models use the same precision.
        """
