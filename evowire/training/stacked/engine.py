"""The stacked engine, which trains many sparse graphs at once in one XLA-compiled Keras program."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, partial
from math import ceil
from typing import Any, NamedTuple

import numpy as np

from evowire.data.rows import TILE_SIZE, Rows
from evowire.errors import emit_warning
from evowire.network.backend import get_gpu_name, load_keras, use_full_float32
from evowire.network.graph import FeedforwardNetwork
from evowire.parallel import request_batching
from evowire.parallel.thread_pool import ParallelMap, open_thread_pool
from evowire.training.compiled.engine import CompiledEngine, load_kernels
from evowire.training.engine import Engine, FitResult, TrainingConfig, TrainingJob
from evowire.training.keras.training_loop import TracedTrainingLoop
from evowire.training.stacked.stage_layout import (
    StageLayout,
    count_required_stages,
    round_up_count,
    select_stage_width,
)

_NOISE_OFFSET_COUNT = 4099  # Dropout reads its noise buffer from this many different offsets.
_MAX_GROUP_BYTES = 2**31  # This limits the GPU memory of one program.
_CPU_GROUP_SIZE = 8  # The values of this many networks fit in the cache of one core.


class _JobGroup(NamedTuple):
    """The jobs that one program trains. They are padded to `network_count` networks."""

    layout: StageLayout
    network_count: int
    job_indices: list[int]


@dataclass(frozen=True)
class StackedEngine(Engine):
    """Trains groups of networks in XLA programs, and scores them on the CPU in Numba kernels.

    A new set of activations requires a new program to be compiled.
    """

    name = "stacked"
    batches_networks = True
    default_population = 64
    default_generations = 30
    compute_loss = CompiledEngine.compute_loss
    predict = CompiledEngine.predict

    _uploaded_rows: list[Rows] = field(default_factory=list)
    # This holds one device tensor: a tile of zeros, followed by the tiles of `_uploaded_rows`.
    _device_tiles: list[Any] = field(default_factory=list)

    @property
    def device_name(self) -> str:
        return get_gpu_name() or "CPU"

    def load_backend(self) -> None:
        use_full_float32()
        load_kernels()

    def open_local_pool(self) -> AbstractContextManager[ParallelMap]:
        self.load_backend()
        if get_gpu_name():
            emit_warning(
                "The summation order on a GPU is nondeterministic, so the same seed may give "
                "another front."
            )
        return nullcontext(partial(request_batching.map_with_batching, jobs=self.jobs))

    def fit(self, network: FeedforwardNetwork, rows: Rows, config: TrainingConfig) -> FitResult:
        """Train `network` on `rows` with `config`.

        Under `map_with_batching`, this blocks until all concurrent calls have submitted a job or
        ended, and one `fit_networks` call trains those jobs together.
        """
        return request_batching.submit_request((network, rows, config), self.fit_networks)

    def fit_networks(self, jobs: Sequence[TrainingJob]) -> list[FitResult]:
        use_full_float32()  # `train` and `train_all` call this method without `load_backend`.
        self._upload_rows([rows for _, rows, _ in jobs])
        indices_by_schedule: dict[Any, list[int]] = defaultdict(list)
        for index, (_, _, config) in enumerate(jobs):
            indices_by_schedule[config.steps, config.optimizer, config.batch_size].append(index)
        groups: list[_JobGroup] = []
        for job_indices in indices_by_schedule.values():
            groups.extend(self._group_jobs(jobs, job_indices))
        thread_count = 1 if get_gpu_name() else min(self.jobs, len(groups))
        results: dict[int, FitResult] = {}

        def train_groups(thread_index: int) -> None:
            for group in groups[thread_index::thread_count]:
                group_jobs = [jobs[index] for index in group.job_indices]
                group_results = self._train_group(
                    group.layout, group.network_count, group_jobs, thread_index
                )
                results.update(zip(group.job_indices, group_results, strict=True))

        with open_thread_pool(thread_count) as parallel_map:
            parallel_map(train_groups, range(thread_count))
        return [results[index] for index in range(len(jobs))]

    def _upload_rows(self, row_sets: Sequence[Rows]) -> None:
        new_row_sets = [rows for rows in dict.fromkeys(row_sets) if rows not in self._uploaded_rows]
        if not new_row_sets:
            return
        self._uploaded_rows.extend(new_row_sets)
        tiles = [rows.tiles for rows in self._uploaded_rows]
        all_tiles = np.concatenate([np.zeros_like(tiles[0][:1]), *tiles])
        self._device_tiles[:] = [load_keras().ops.convert_to_tensor(all_tiles)]

    def _group_jobs(self, jobs: Sequence[TrainingJob], job_indices: list[int]) -> list[_JobGroup]:
        """Partition `job_indices` into groups of similar depth that fit in `_MAX_GROUP_BYTES`."""
        graphs = {}
        activations = set(self.activations)
        has_dropout = False
        for index in job_indices:
            network, _, _ = jobs[index]
            graphs[index] = network.to_graph()
            activations.update(graphs[index].hidden_activations)
            _, dropout_rates = network.get_regularization()
            has_dropout = has_dropout or len(dropout_rates) > 0
        first_network, rows, config = jobs[job_indices[0]]
        stage_width = select_stage_width(list(graphs.values()))
        stage_counts = {
            index: count_required_stages(graph, stage_width) for index, graph in graphs.items()
        }
        build_layout = partial(
            StageLayout,
            *first_network.shape,
            stage_width=stage_width,
            activations=tuple(sorted(activations)),
            loss=rows.loss,
            has_dropout=has_dropout,
        )
        pending_indices = sorted(job_indices, key=lambda index: -stage_counts[index])
        max_group_size = round_up_count(len(job_indices)) if get_gpu_name() else _CPU_GROUP_SIZE
        groups = []
        while pending_indices:
            layout = build_layout(stage_count=stage_counts[pending_indices[0]])
            capacity = max(_MAX_GROUP_BYTES // layout.estimate_memory_bytes(config.batch_size), 1)
            group_size = min(max_group_size, 1 << (capacity.bit_length() - 1))
            groups.append(_JobGroup(layout, group_size, pending_indices[:group_size]))
            pending_indices = pending_indices[group_size:]
        return groups

    def _train_group(
        self, layout: StageLayout, network_count: int, jobs: list[TrainingJob], thread_index: int
    ) -> list[FitResult]:
        _, _, group_config = jobs[0]
        steps = group_config.steps
        neuron_count = layout.stage_count * layout.stage_width
        weights, mask, l1, l2 = np.zeros((4, network_count, layout.matrix_offsets[-1]), np.float32)
        activation_codes = np.zeros((network_count, neuron_count, 1), np.int32)
        dropout_rates = np.zeros((network_count, neuron_count, 1), np.float32)
        learning_rates = np.zeros((steps, network_count, 1), np.float32)
        weight_indices_by_job = []
        for i, (network, _, config) in enumerate(jobs):
            graph = network.to_graph()
            weight_indices, neuron_indices = layout.locate_graph(graph)
            weights[i, weight_indices] = graph.weights
            mask[i, weight_indices] = 1.0
            learning_rates[:, i, 0] = config.compute_learning_rates()
            penalties, network_dropout_rates = network.get_regularization()
            penalties = penalties + np.array([[config.l1], [config.l2]], np.float32)
            l1[i, weight_indices], l2[i, weight_indices] = penalties
            activation_codes[i, neuron_indices, 0] = graph.activations[: graph.hidden_count]
            if len(network_dropout_rates):
                dropout_rates[i, neuron_indices, 0] = network_dropout_rates[: graph.hidden_count]
            weight_indices_by_job.append(weight_indices)
        data, batch_indices = self._build_batch_indices(jobs, network_count)
        is_full_batch = batch_indices is None
        training_loop = get_training_loop(
            layout, network_count, group_config.optimizer, is_full_batch, thread_index
        )
        # Dropout reads a slice of a fixed noise buffer, from a new offset at each step.
        rng = np.random.default_rng(group_config.seed)
        noise_length = 0
        if layout.has_dropout:
            noise_length = group_config.batch_size + TILE_SIZE + _NOISE_OFFSET_COUNT
        noise = rng.random((neuron_count, noise_length), np.float32)
        noise_offsets = rng.integers(_NOISE_OFFSET_COUNT, size=steps, dtype=np.int32)
        step_arrays = (noise_offsets,) if batch_indices is None else (noise_offsets, batch_indices)
        loss_scales = np.array([config.loss_scale for _, _, config in jobs], np.float32)
        loss_scales = np.resize(loss_scales, (network_count, 1, 1))
        constants = (data, mask, l1, l2, activation_codes, dropout_rates, noise, loss_scales)
        initial_carry = learning_rates[0, :, 0]  # Only its shape matters: the losses replace it.
        (weights,), losses = training_loop.run_steps(
            [weights], initial_carry, constants, [(steps, learning_rates, step_arrays)]
        )
        return [
            FitResult(
                network.replace_weights(weights[i, weight_indices_by_job[i]]), losses[i : i + 1]
            )
            for i, (network, _, _) in enumerate(jobs)
        ]

    def _build_batch_indices(
        self, jobs: list[TrainingJob], network_count: int
    ) -> tuple[Any, np.ndarray | None]:
        """Return the device tiles and their indices, shape (steps, networks, tiles per batch).

        Index 0 is a padding tile. If all `jobs` share rows that fit in one batch, return that
        batch, shape (inputs + outputs + 1, rows), and None instead.
        """
        _, first_rows, group_config = jobs[0]
        if len(first_rows) <= group_config.batch_size and all(
            rows is first_rows for _, rows, _ in jobs
        ):
            return np.hstack(list(first_rows.tiles))[:, : len(first_rows)], None
        tile_offsets = np.cumsum([1, *(len(rows.tiles) for rows in self._uploaded_rows)])
        tiles_per_batch = ceil(group_config.batch_size / TILE_SIZE)
        batch_indices = np.zeros((group_config.steps, network_count, tiles_per_batch), np.int32)
        for i, (_, rows, config) in enumerate(jobs):
            local_indices = config.build_batch_indices(rows)
            device_indices = local_indices + tile_offsets[self._uploaded_rows.index(rows)]
            batch_indices[:, i, : local_indices.shape[1]] = np.where(
                local_indices >= 0, device_indices, 0
            )
        batch_indices[:, len(jobs) :] = batch_indices[:, :1]
        return self._device_tiles[0], batch_indices


@lru_cache(maxsize=256)
def get_training_loop(
    layout: StageLayout, network_count: int, optimizer: str, is_full_batch: bool, thread_index: int
) -> TracedTrainingLoop:
    """Return the cached training loop for `network_count` networks with `layout`.

    `thread_index` is only a cache key. On TensorFlow a loop holds its optimizer's state, so threads
    cannot share one.
    """
    shape = (network_count, int(layout.matrix_offsets[-1]))
    return TracedTrainingLoop(
        [partial(_compute_stacked_loss, layout, is_full_batch)], [shape], optimizer, use_xla=True
    )


def _compute_stacked_loss(
    layout: StageLayout,
    is_full_batch: bool,
    model_weights: list[Any],
    _: Any,
    step_arrays: tuple[Any, ...],
    constants: Any,
) -> tuple[Any, Any]:
    data, mask, l1, l2, activation_codes, dropout_rates, noise, loss_scales = constants
    ops = load_keras().ops
    weights = model_weights[0] * mask
    network_count = mask.shape[0]
    if is_full_batch:
        (noise_offset,) = step_arrays
        batch = ops.broadcast_to(data, (network_count, *data.shape))
    else:
        noise_offset, tile_indices = step_arrays
        tiles = ops.swapaxes(ops.take(data, tile_indices, axis=0), 1, 2)
        batch = ops.reshape(tiles, (network_count, data.shape[1], -1))
    dropout_mask = None
    if layout.has_dropout:
        samples = ops.take(noise, noise_offset + ops.arange(batch.shape[2]), axis=1)
        dropout_mask = ops.cast(samples >= dropout_rates, "float32") / (1 - dropout_rates)
    losses = layout.compute_losses(
        weights, mask, batch, activation_codes, dropout_mask, loss_scales
    )
    penalty = l1 * ops.sign(weights) * weights + l2 * ops.square(weights)
    return ops.sum(losses) + ops.sum(penalty), losses
