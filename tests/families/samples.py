"""Small synthetic datasets for each family, with easily separable classes."""

import numpy as np
import pandas as pd


def make_images(row_count=60, seed=0, shape=(9, 8)):
    """Return images with a bright row (class 0) or a bright column (class 1), and the labels."""
    rng = np.random.default_rng(seed)
    x = rng.integers(60, size=(row_count, *shape), dtype=np.uint8)
    y = np.arange(row_count) % 2
    for image, is_vertical, line_index in zip(x, y, rng.integers(1, 7, row_count), strict=True):
        if is_vertical:
            image[:, line_index] = 250
        else:
            image[line_index] = 250
    return x, y


def make_sequences(row_count=60, seed=0, max_length=12):
    """Return variable-length sequences that fall (class 0) or rise (class 1), and the labels."""
    rng = np.random.default_rng(seed)
    y = np.arange(row_count) % 2
    lengths = np.r_[max_length, rng.integers(4, max_length, row_count - 1)]
    sequences = []
    for length, is_rising in zip(lengths, y, strict=True):
        ramp = np.linspace(-1, 1, length)[:, None] * (1 if is_rising else -1)
        sequences.append((5 + ramp + 0.1 * rng.normal(size=(length, 2))).astype("f"))
    return sequences, y


def pad_sequences(sequences, fill_value, at_end=True):
    max_length = max(map(len, sequences))
    padded_sequences = []
    for sequence in sequences:
        pad_length = max_length - len(sequence)
        pad_width = (0, pad_length) if at_end else (pad_length, 0)
        padded_sequences.append(np.pad(sequence, [pad_width, (0, 0)], constant_values=fill_value))
    return np.stack(padded_sequences)


def make_graphs(row_count=60, seed=0, max_node_count=7):
    """Return the arrays of path graphs (class 0) and complete graphs (class 1)."""
    rng = np.random.default_rng(seed)
    y = np.arange(row_count) % 2
    node_counts = np.r_[max_node_count, rng.integers(4, max_node_count, row_count - 1)]
    x = np.zeros((row_count, max_node_count, 2), "f")
    adjacency = np.zeros((row_count, max_node_count, max_node_count), "f")
    for index, node_count in enumerate(node_counts):
        x[index, :node_count] = np.eye(2)[rng.integers(2, size=node_count)]
        if y[index]:
            edges = 1 - np.eye(node_count)
        else:
            edges = np.eye(node_count, k=1) + np.eye(node_count, k=-1)
        adjacency[index, :node_count, :node_count] = edges
    return {"x": x, "adjacency": adjacency, "y": y}


def write_tu_dataset(output_directory, graph_arrays):
    output_directory.mkdir()
    graph_indices, node_indices = np.nonzero(graph_arrays["x"].any(axis=2))
    node_ids = np.zeros(graph_arrays["x"].shape[:2], int)
    node_ids[graph_indices, node_indices] = np.arange(1, len(graph_indices) + 1)
    edge_graphs, sources, targets = np.nonzero(graph_arrays["adjacency"])
    values_by_name = {
        "A": np.c_[node_ids[edge_graphs, sources], node_ids[edge_graphs, targets]],
        "graph_indicator": graph_indices + 1,
        "node_labels": 3 + graph_arrays["x"][graph_indices, node_indices, 1],
        "graph_labels": 2 * graph_arrays["y"] - 1,
    }
    for name, values in values_by_name.items():
        np.savetxt(output_directory / f"DS_{name}.txt", values, "%d", ", ")
    return output_directory


def make_time_series(row_count=300):
    steps = np.arange(row_count)
    days = pd.date_range("2024-01-01", periods=row_count)
    return pd.DataFrame(
        {"day": days, "heat": np.cos(steps / 3), "load": 50 + 9 * np.sin(steps / 2)}
    )


def make_curve_table(row_count=300, seed=0):
    """Return three differently scaled functions of one latent variable, and a constant column."""
    latent = np.random.default_rng(seed).uniform(-1, 1, row_count)
    return pd.DataFrame(
        {"a": latent, "k": 7.0, "b": 100 + 20 * latent**2, "c": np.sin(2 * latent) / 10}
    )
