"""Read graphs in the text format of the TU Dortmund collection (Morris et al. 2020)."""

from pathlib import Path

import numpy as np
import pandas as pd

from evowire.data.tensors.array_dataset import ArrayDataset, check_array_size
from evowire.errors import InputError

_INDICATOR_SUFFIX = "_graph_indicator.txt"


def is_tu_directory(path: Path) -> bool:
    return any(path.glob(f"*{_INDICATOR_SUFFIX}")) or any(path.glob("*_A.txt"))


def read_tu_directory(path: Path) -> ArrayDataset:
    """Return the graphs in the directory `path`, padded to the largest node count."""
    indicator_files = [
        file for file in path.glob(f"*{_INDICATOR_SUFFIX}") if not file.name.startswith(".")
    ]
    if len(indicator_files) != 1:
        raise InputError(
            f"{path} needs one file NAME{_INDICATOR_SUFFIX}, and has {len(indicator_files)}."
        )
    dataset_name = indicator_files[0].name.removesuffix(_INDICATOR_SUFFIX)

    def read_optional_matrix(suffix: str, line_count: int) -> np.ndarray | None:
        file = path / f"{dataset_name}_{suffix}.txt"
        return _read_matrix(file, line_count) if file.exists() else None

    # Each node has the index of its graph, and its own index within that graph.
    _, graph_indices = np.unique(_read_matrix(indicator_files[0])[:, 0], return_inverse=True)
    node_indices = pd.Series(graph_indices).groupby(graph_indices).cumcount().to_numpy()
    total_node_count = len(graph_indices)
    graph_count = int(graph_indices.max()) + 1
    max_node_count = int(node_indices.max()) + 1

    node_labels = read_optional_matrix("node_labels", total_node_count)
    node_attributes = read_optional_matrix("node_attributes", total_node_count)
    matrices = [matrix for matrix in (node_labels, node_attributes) if matrix is not None]
    features = np.hstack(matrices or [np.ones((total_node_count, 1))])
    check_array_size(graph_count, max_node_count, max_node_count + features.shape[1])
    x = np.full((graph_count, max_node_count, features.shape[1]), np.nan, np.float32)
    x[graph_indices, node_indices] = features

    sources, targets = _read_edges(path / f"{dataset_name}_A.txt", graph_indices)
    adjacency = np.zeros((graph_count, max_node_count, max_node_count), np.float32)
    adjacency[graph_indices[sources], node_indices[sources], node_indices[targets]] = 1.0

    graph_labels = read_optional_matrix("graph_labels", graph_count)
    graph_attributes = read_optional_matrix("graph_attributes", graph_count)
    y = graph_attributes if graph_labels is None else graph_labels
    notes = ("Labels and attributes of edges are not used.",) if any(path.glob("*_edge_*")) else ()
    return ArrayDataset(
        x, y, adjacency, layout="graph", has_node_labels=node_labels is not None, notes=notes
    )


def _read_matrix(file: Path, line_count: int | None = None) -> np.ndarray:
    """Return the comma-separated `file` as a float matrix.

    Raise InputError if it is unreadable, has a non-finite value, or has a number of lines other
    than `line_count`, unless that is None.
    """
    try:
        matrix = pd.read_csv(file, header=None, dtype=float, skipinitialspace=True).to_numpy()
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {file} as lines of numbers: {str(error).strip()}") from None
    is_invalid_row = ~np.isfinite(matrix).all(axis=1)
    if is_invalid_row.any():
        raise InputError(f"{file} lacks a number in entry {is_invalid_row.argmax() + 1}.")
    if line_count not in (None, len(matrix)):
        raise InputError(f"{file} has {len(matrix):,} lines, but should have {line_count:,}.")
    return np.asarray(matrix)


def _read_edges(file: Path, graph_indices: np.ndarray) -> np.ndarray:
    """Return the 0-based source and target nodes of the edges in `file`, shape (2, edges)."""
    edges = _read_matrix(file).astype(int) - 1
    node_count = len(graph_indices)
    if edges.shape[1] != 2 or edges.min() < 0 or edges.max() >= node_count:
        raise InputError(f"Each line of {file} must be two node numbers, from 1 to {node_count:,}.")
    crosses_graphs = graph_indices[edges[:, 0]] != graph_indices[edges[:, 1]]
    if crosses_graphs.any():
        raise InputError(
            f"Entry {crosses_graphs.argmax() + 1} of {file} connects nodes of different graphs."
        )
    return edges.T
