"""Converting networks to the encoding of other rows with the same columns."""

from dataclasses import replace

import numpy as np
import pandas as pd

from evowire.data.dataset import Dataset
from evowire.data.parsed_column import WarningNote
from evowire.data.schema import Schema
from evowire.data.schema_fields import UNSEEN_CATEGORY_CODE
from evowire.data.splits import hash_rows
from evowire.errors import InputError
from evowire.network.graph import FeedforwardNetwork, Graph
from evowire.network.graph_editing import assemble_graph, filter_synapses
from evowire.network.stack import Stack

_MAX_ROWS = 2048


def check_same_columns(old_schema: Schema, schema: Schema, origin: str) -> None:
    """Raise InputError, which names `origin`, unless `schema` has the same targets and inputs."""

    def describe_targets(schema: Schema) -> list[tuple[object, ...]]:
        return [(target.name, target.classes, target.is_log_scaled) for target in schema.targets]

    if describe_targets(old_schema) != describe_targets(schema) or schema.axes or old_schema.axes:
        raise InputError(
            f"{origin} had another target, other classes or another --log. It predicts "
            f"{old_schema.output_description}."
        )
    columns_by_name = {column.name: column for column in schema.columns}
    for old_column in old_schema.columns:
        column = columns_by_name.get(old_column.name)
        if old_column.kind != "left out" and (
            not column or column.kind not in (old_column.kind, "left out")
        ):
            raise InputError(
                f"{origin} reads {old_column.name!r} as a {old_column.kind}, and this data has no "
                "such input."
            )


def _translate_rows(dataset: Dataset, row_indices: np.ndarray, old_schema: Schema) -> np.ndarray:
    """Return rows of `dataset` as raw rows of `old_schema`. An absent column is NaN."""
    indices_by_name = {column.name: index for index, column in enumerate(dataset.schema.columns)}
    raw_rows = np.full((len(row_indices), len(old_schema.columns)), np.nan)
    for old_index, old_column in enumerate(old_schema.columns):
        if old_column.kind == "left out":
            continue
        index = indices_by_name[old_column.name]
        column, values = dataset.schema.columns[index], dataset.x[row_indices, index].astype(float)
        if not old_column.categories:
            raw_rows[:, old_index] = values + column.origin - old_column.origin
        elif column.categories:
            codes = pd.Index(old_column.categories).get_indexer(column.categories)
            old_codes = np.append(codes, UNSEEN_CATEGORY_CODE)[np.nan_to_num(values).astype(int)]
            raw_rows[:, old_index] = np.where(np.isnan(values), np.nan, old_codes)
    return raw_rows


def _fit_input_map(old_schema: Schema, dataset: Dataset) -> np.ndarray:
    """Return the affine map from new to old scaled inputs, shape (new inputs + 1, old inputs + 1).

    Each old input is a line through the new input of its column that correlates most with it.
    """
    schema, row_indices = dataset.schema, dataset.train_indices[:_MAX_ROWS]
    old_x = old_schema.encode_inputs(_translate_rows(dataset, row_indices, old_schema))
    x = schema.encode_inputs(dataset.x[row_indices]).astype(float)
    column_names = np.array([schema.columns[item.column_index].name for item in schema.inputs])
    means, stds = x.mean(axis=0), x.std(axis=0) + 1e-12
    matrix = np.zeros((len(schema.inputs) + 1, len(old_schema.inputs) + 1))
    matrix[-1] = [*old_x.mean(axis=0, dtype=float), 1.0]
    for old_index, feature in enumerate(old_schema.inputs):
        indices = np.flatnonzero(column_names == old_schema.columns[feature.column_index].name)
        covariances = old_x[:, old_index] @ (x[:, indices] - means[indices]) / len(x)
        if old_x[:, old_index].std() and len(indices):
            best = np.abs(covariances / stds[indices]).argmax()
            slope = covariances[best] / stds[indices[best]] ** 2
            matrix[indices[best], old_index] = slope
            matrix[-1, old_index] -= slope * means[indices[best]]
    return np.where(np.abs(matrix) > 1e-6, matrix, 0.0)


def _convert_graph(
    graph: Graph, input_map: np.ndarray, output_scales: np.ndarray, output_shifts: np.ndarray
) -> Graph:
    """Return `graph` on the inputs of `input_map`. A neuron may gain a bias."""
    input_count = len(input_map) - 1
    node_offset = input_count + 1 - graph.first_neuron_index
    weights_by_edge: dict[tuple[int, int], float] = {}

    def add_weight(source: int, target: int, weight: float) -> None:
        edge = (source, target + node_offset)
        weights_by_edge[edge] = weights_by_edge.get(edge, 0.0) + weight

    node_scales = np.append(np.ones(graph.first_output_index), output_scales)
    for node, activation, synapse_slice in graph.iter_neurons():
        constant_factor = 1.0
        for source, weight in zip(
            graph.source[synapse_slice], graph.weights[synapse_slice], strict=True
        ):
            weight *= node_scales[node]
            if source >= graph.first_neuron_index:
                add_weight(source + node_offset, node, weight)
                continue
            *slopes, intercept = weight * input_map[:, min(source, graph.inputs)]
            divisor = 1.0
            if activation == "product":  # 1 + b + ax = (1 + b)(1 + ax / (1 + b))
                divisor = 1 + intercept
                constant_factor *= divisor
            elif intercept:
                add_weight(input_count, node, intercept)
            for index in np.flatnonzero(slopes).tolist():
                add_weight(index, node, slopes[index] / divisor)
        if constant_factor != 1:
            add_weight(input_count, node, constant_factor - 1)
    for node, shift in enumerate(output_shifts, graph.first_output_index):
        if shift:
            add_weight(input_count, node, shift)
    source, target = np.reshape(list(weights_by_edge), (-1, 2)).T
    template = replace(graph, inputs=input_count, biases=1)
    weights = list(weights_by_edge.values())
    return filter_synapses(assemble_graph(template, graph.activations, source, target, weights)[0])


def transfer_networks(
    networks: tuple[FeedforwardNetwork, ...], old_schema: Schema, dataset: Dataset
) -> tuple[FeedforwardNetwork, ...]:
    """Return `networks` of `old_schema`, converted to predict the same under `dataset.schema`."""
    input_map = _fit_input_map(old_schema, dataset)
    _, output_count = old_schema.network_shape
    scales, shifts = np.ones(output_count), np.zeros(output_count)
    if not old_schema.classes:
        pairs = list(zip(old_schema.targets, dataset.schema.targets, strict=True))
        scales = np.array([old.scale / new.scale for old, new in pairs])
        shifts = np.array([(old.shift - new.shift) / new.scale for old, new in pairs])

    def convert_network(network: FeedforwardNetwork) -> FeedforwardNetwork:
        if not isinstance(network, Stack):
            return _convert_graph(network.to_graph(), input_map, scales, shifts)
        matrices = [input_map @ network.matrices[0], *network.matrices[1:]]
        matrices[-1] = matrices[-1] * scales
        matrices[-1][-1] += shifts
        return replace(network, matrices=tuple(matrix.astype(np.float32) for matrix in matrices))

    return tuple(map(convert_network, networks))


def keep_seen_rows_out_of_holdout(dataset: Dataset, old_dataset: Dataset) -> Dataset:
    """Return `dataset` with no row in a later split than its copy has in `old_dataset`.

    A row moves together with its cluster. Raise InputError if that leaves no test row.
    """
    old_schema = old_dataset.schema
    used_mask = [column.kind != "left out" for column in old_schema.columns]

    def hash_examples(raw_rows: np.ndarray, y: np.ndarray) -> np.ndarray:
        values = np.c_[raw_rows[:, used_mask].astype(np.float32), y]
        return hash_rows(list(np.nan_to_num(values, nan=np.inf).T), len(y))

    all_indices = np.arange(len(dataset.y))
    hashes = hash_examples(_translate_rows(dataset, all_indices, old_schema), dataset.y)
    old_hashes = hash_examples(old_dataset.x[:], old_dataset.y)
    max_split_ids = np.full(len(hashes), 2)
    max_split_ids[np.isin(hashes, old_hashes[old_dataset.test_indices])] = 1
    max_split_ids[np.isin(hashes, old_hashes[old_dataset.train_indices])] = 0
    clusters = pd.Series(max_split_ids).groupby(dataset.get_cluster_ids(all_indices))
    split_indices = list(dataset.split_indices.values())
    order = np.concatenate(split_indices)
    split_ids = np.repeat(range(3), list(map(len, split_indices)))
    new_split_ids = np.minimum(split_ids, clusters.transform("min").to_numpy()[order])
    moved_count = np.count_nonzero(new_split_ids != split_ids)
    if not moved_count:
        return dataset
    train, test, holdout = (order[new_split_ids == split_id] for split_id in range(3))
    if not len(test):
        raise InputError(
            "The run of --start has trained on all the test rows. Use a larger --test."
        )
    note = WarningNote(
        f"{moved_count:,} rows are moved out of the test and holdout rows, because the run of "
        "--start has seen them."
    )
    return replace(
        dataset,
        train_indices=train,
        test_indices=test,
        holdout_indices=holdout,
        notes=(*dataset.notes, note),
    )
