"""The compiled engine, which trains any network that has a sparse graph in Numba kernels."""

import threading
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import cast

import numpy as np
from joblib import cpu_count

from evowire.data.rows import TILE_SIZE, Rows
from evowire.losses import LINKS, LOSSES, SQUARED_LOSS
from evowire.network.graph import FeedforwardNetwork, Graph
from evowire.network.stack import Stack
from evowire.parallel.fork_pool import open_fork_pool
from evowire.parallel.thread_pool import ParallelMap, open_thread_pool
from evowire.training.compiled import curvature, gradient_descent, lbfgs, passes, thresholds
from evowire.training.compiled.jit import CACHE_DIRECTORY, load_with_cache_repair
from evowire.training.engine import Engine, FitResult, TrainingConfig

# This multiple of the loss is added to the curvature, so steps are short while the loss is high.
DAMPING_FACTOR = 3e-3
_RELATIVE_TOLERANCE = 3e-4  # A smaller decrease changes no displayed digit of an error.
# The curvature is estimated on a sample of the rows. That suffices, since gradients use all rows.
_MIN_CURVATURE_ROWS = 512
_CURVATURE_ROWS_PER_SYNAPSE = 4
_NOISE_OFFSET_COUNT = 8191  # Dropout reads its noise buffer from this many different offsets.
_FORMULA_CODES = {loss.residual_formula: index for index, loss in enumerate(LOSSES.values())}
_LINK_CODES = {link.name: index for index, link in enumerate(LINKS)}

_graph_cache = threading.local()


def _get_kernel_graph(graph: Graph) -> passes.KernelGraph:
    """Return the `KernelGraph` for the topology of `graph`.

    Each thread caches its last one, because an offspring is fitted and scored several times.
    """
    topology = (graph.activations, graph.source, graph.target)
    node_counts = (graph.inputs, graph.biases, graph.outputs)
    key = (*node_counts, *(array.tobytes() for array in topology))
    if getattr(_graph_cache, "key", None) != key:
        _graph_cache.kernel_graph = passes.KernelGraph(
            graph.inputs,
            graph.first_neuron_index,
            graph.first_output_index,
            graph.node_count,
            graph.activations.copy(),
            *passes.build_kernel_arrays(*node_counts, *topology),
        )
        _graph_cache.key = key
    return cast(passes.KernelGraph, _graph_cache.kernel_graph)


class GraphEvaluator:
    """Computes the loss, gradient, node values and curvature of `graph` on `rows` in kernels."""

    def __init__(self, graph: Graph, rows: Rows, loss_scale: float = 1.0) -> None:
        data_shape = (rows.x.shape[1], rows.y.shape[1])
        if graph.shape != data_shape:
            raise ValueError(
                f"the network has (inputs, outputs) = {graph.shape}, but the rows have {data_shape}"
            )
        self.graph = graph
        self.tiles = rows.tiles
        loss = rows.loss
        codes = (_LINK_CODES[loss.link.name], _FORMULA_CODES[loss.residual_formula])
        self.loss_code = (*codes, loss.tilt, loss_scale)
        self.kernel_graph = _get_kernel_graph(graph)

    def sample_tiles(self, row_count: int, seed: int) -> None:
        """Restrict `tiles` to a contiguous range of about `row_count` rows, chosen by `seed`."""
        tile_count = min(row_count // TILE_SIZE, len(self.tiles))
        start = seed % (len(self.tiles) - tile_count + 1)
        self.tiles = self.tiles[start : start + tile_count]

    def compute_loss(self, tile_count: int | None = None) -> float:
        """Return the mean loss on the first `tile_count` tiles, or on all tiles if it is None."""
        return self._compute_loss_and_gradient(self.tiles[:tile_count], np.zeros(0))

    def compute_gradient(self) -> np.ndarray:
        gradient = np.zeros(self.graph.synapses)
        self._compute_loss_and_gradient(self.tiles, gradient)
        return gradient

    def _compute_loss_and_gradient(self, tiles: np.ndarray, gradient: np.ndarray) -> float:
        return float(
            passes.compute_loss_and_gradient(
                self.kernel_graph, self.graph.weights, tiles, self.loss_code, gradient
            )
        )

    def compute_node_values(self, tile_count: int = 4, first_node: int = 0) -> np.ndarray:
        """Return the values of the nodes from index `first_node` on, shape (nodes, rows).

        The rows are those of the first `tile_count` tiles, including the last tile's padding rows.
        """
        return np.asarray(
            passes.compute_node_values(
                self.kernel_graph, self.graph.weights, self.tiles[:tile_count], first_node
            )
        )

    def compute_curvature(self, seed: int, synapse_indices: np.ndarray | None = None) -> np.ndarray:
        """Return the Gauss-Newton matrix's upper triangle for `synapse_indices` (default: all).

        It is estimated on a sample of rows that grows with the matrix. `seed` selects the sample.
        """
        graph = self.graph
        if synapse_indices is None:
            synapse_indices = np.arange(graph.synapses)
        row_count = max(_MIN_CURVATURE_ROWS, _CURVATURE_ROWS_PER_SYNAPSE * len(synapse_indices))
        tile_count = min(row_count // TILE_SIZE, len(self.tiles) * graph.outputs)
        first_tile = seed % len(self.tiles)
        return np.asarray(
            curvature.compute_gauss_newton_matrix(
                self.kernel_graph,
                graph.weights,
                self.tiles,
                self.loss_code,
                synapse_indices,
                first_tile,
                tile_count,
            )
        )


class CompiledEngine(Engine):
    name = "compiled"
    supported_optimizers = ("adam", "sgd", "bfgs")
    has_fast_fits = True
    releases_gil = True
    uses_keras = False
    default_population = 32
    default_generations = 200

    def load_backend(self) -> None:
        load_kernels()

    def prepare_rows(self, rows: Rows) -> object:
        return rows.tiles

    def open_local_pool(self) -> AbstractContextManager[ParallelMap]:
        self.load_backend()
        if self.requires_shared_process:
            return open_thread_pool(self.jobs)
        return open_fork_pool(self.jobs)

    def fit(self, network: FeedforwardNetwork, rows: Rows, config: TrainingConfig) -> FitResult:
        evaluator = GraphEvaluator(network.to_graph(), rows, config.loss_scale)
        if config.max_rows:
            evaluator.sample_tiles(config.max_rows, config.seed)
        weights = evaluator.graph.weights.copy()
        common_arguments = (evaluator.kernel_graph, weights, evaluator.tiles, evaluator.loss_code)
        if config.optimizer == "bfgs":
            tile_count = None if rows.loss.is_surrogate else _MIN_CURVATURE_ROWS // TILE_SIZE
            damping = 2 * config.l2 + DAMPING_FACTOR * evaluator.compute_loss(tile_count)
            cholesky_factor = curvature.factorize_damped_matrix(
                evaluator.compute_curvature(config.seed), damping, False
            )
            losses = lbfgs.run_lbfgs(
                *common_arguments,
                cholesky_factor,
                float(config.l2),
                config.steps,
                _RELATIVE_TOLERANCE,
                float(config.early_termination_threshold),
            )
        else:
            penalties, dropout_rates = network.get_regularization()
            l1, l2 = np.ascontiguousarray(
                penalties + np.array([[config.l1], [config.l2]], np.float32)
            )
            noise_size = 0
            if len(dropout_rates):
                noise_size = len(dropout_rates) * TILE_SIZE + _NOISE_OFFSET_COUNT
            dropout_noise = np.random.default_rng(config.seed).random(noise_size, np.float32)
            losses = gradient_descent.run_gradient_descent(
                *common_arguments,
                config.build_batch_indices(rows),
                config.compute_learning_rates(),
                config.optimizer == "adam",
                l1,
                l2,
                dropout_rates,
                dropout_noise,
            )
        return FitResult(network.replace_weights(weights), losses)

    def compute_loss(self, network: FeedforwardNetwork, rows: Rows) -> float:
        if rows.loss.is_surrogate:
            return rows.compute_mean_loss(self.predict(network, rows))
        return GraphEvaluator(network.to_graph(), rows).compute_loss()

    def predict(self, network: FeedforwardNetwork, rows: Rows) -> np.ndarray:
        graph = network.to_graph()
        evaluator = GraphEvaluator(graph, rows)
        padded_outputs = evaluator.compute_node_values(len(rows.tiles), graph.first_output_index)
        return padded_outputs[:, : len(rows)].T


@cache
def load_kernels() -> None:
    """Compile the kernels, or load them from `CACHE_DIRECTORY`."""
    load_with_cache_repair(_call_all_kernels)


def _call_all_kernels() -> None:
    column = np.ones((2, 1), np.float32)
    matrix = np.ones((2, 2), np.float32)
    vector = np.ones(2)
    indices = np.zeros((2, 2), np.int64)
    rows = Rows(column, column, column[:, 0], SQUARED_LOSS)
    graph = Stack((), (column,)).to_graph()
    evaluator = GraphEvaluator(graph, rows)
    kernel_calls = [
        lambda: CompiledEngine().fit(graph, rows, TrainingConfig(1, "bfgs")),
        lambda: CompiledEngine().fit(graph, rows, TrainingConfig(1)),
        lambda: thresholds.find_best_threshold(matrix, indices, indices[0], vector, vector > 0),
        lambda: curvature.prune_by_saliency(np.eye(2), vector.copy(), vector, 1),
        lambda: curvature.select_by_loss_reduction(np.eye(2), vector.copy(), 1, 1),
        evaluator.compute_node_values,
    ]

    def run_kernel_call(index: int) -> None:
        kernel_calls[index]()

    # Worker processes fill an empty cache. Threads would wait for Numba's global compiler lock.
    if CACHE_DIRECTORY and not any(Path(CACHE_DIRECTORY).glob("*/passes.compute_node_values*")):
        with open_fork_pool(cpu_count(), use_thread_fallback=False) as parallel_map:
            parallel_map(run_kernel_call, range(len(kernel_calls)))
    for call_kernel in kernel_calls:
        call_kernel()
