"""Functions that build and train networks without a search. They do not scale their inputs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from joblib import cpu_count

from evowire.data.rows import Rows
from evowire.errors import InputError, build_unknown_name_error
from evowire.genomes import keras_registry
from evowire.genomes.dense_space import DenseSearchSpace, initialize_weight_matrices
from evowire.genomes.sparse_space import generate_random_graph, initialize_graph_weights
from evowire.losses import LOGISTIC_LOSS, SOFTMAX_LOSS, SQUARED_LOSS
from evowire.network.graph import MAX_SYNAPSES, FeedforwardNetwork, Graph
from evowire.network.graph_editing import extend_graph, filter_synapses
from evowire.network.neurons import ACTIVATION_CODES
from evowire.network.stack import Stack
from evowire.settings import LayerBounds
from evowire.training.compiled.engine import GraphEvaluator
from evowire.training.engine import FitResult, OptimizerName, TrainingConfig, TrainingJob
from evowire.training.engine_registry import select_engine_class

Seed = int | np.random.Generator | None
Task = Literal["regression", "classification"]
_MAX_RANDOM_NODES = 5000  # Sampling allocates memory for each pair of nodes.


def _to_name_tuple(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def random_network(
    inputs: int,
    hidden: int,
    outputs: int = 1,
    *,
    probability: float = 0.2,
    activations: str | Sequence[str] = "tanh",
    biases: int = 1,
    seed: Seed = None,
) -> Graph:
    """Return a random graph in which each node connects to each later neuron with `probability`.

    `inputs`, `hidden`, `outputs` and `biases` are node counts. Each hidden neuron's activation is
    sampled from `activations`. `seed` is an integer or a NumPy generator.
    """
    if min(inputs, outputs, biases) < 1 or hidden < 0 or not 0 <= probability <= 1:
        raise InputError(
            "inputs, outputs and biases must be at least 1, hidden at least 0, and probability "
            f"from 0 to 1. Got {inputs=}, {outputs=}, {biases=}, {hidden=}, {probability=}."
        )
    node_count = inputs + hidden + outputs
    if node_count > _MAX_RANDOM_NODES:
        raise InputError(
            f"inputs + hidden + outputs must be at most {_MAX_RANDOM_NODES:,}, not {node_count:,}."
        )
    activation_names = _to_name_tuple(activations)
    for name in activation_names:
        if name not in ACTIVATION_CODES:
            raise build_unknown_name_error("activation", name, ACTIVATION_CODES)
    activation_codes = np.array([ACTIVATION_CODES[name] for name in activation_names], np.uint8)
    rng = np.random.default_rng(seed)
    return generate_random_graph(
        (inputs, outputs), hidden, probability, activation_codes, rng, biases
    )


def random_layers(
    inputs: int,
    max_depth: int,
    max_width: int,
    outputs: int = 1,
    *,
    activations: str | Sequence[str] = ("relu", "tanh"),
    initializers: str | Sequence[str] = "glorot_uniform",
    seed: Seed = None,
) -> Stack:
    """Return a random stack of 1 to `max_depth` dense hidden layers of up to `max_width` units.

    `inputs` and `outputs` are node counts. Each layer samples one of `activations` and one of
    `initializers`; the value "all" selects every name that Keras provides. `seed` is an integer or
    a NumPy generator.
    """
    if min(inputs, outputs, max_depth, max_width) < 1:
        raise InputError("inputs, outputs, max_depth and max_width must be at least 1.")
    if activations == "all":
        activations = keras_registry.list_keras_activations()
    if initializers == "all":
        initializers = keras_registry.list_keras_initializers()
    activation_names = _to_name_tuple(activations)
    initializer_names = _to_name_tuple(initializers)
    keras_registry.find_keras_only_names(activation_names, initializer_names)  # Validates them.
    layer_bounds = LayerBounds(
        depth=(1, max_depth),
        width=(1, max_width),
        learning_rate=(0.01, 0.01),
        l1=(0, 0),
        l2=(0, 0),
        dropout=(0, 0),
        initializers=initializer_names,
    )
    search_space = DenseSearchSpace(
        (inputs, outputs), MAX_SYNAPSES, activation_names, **dict(layer_bounds)
    )
    return search_space.sample_network(np.random.default_rng(seed))


def reset(network: Graph | Stack, seed: Seed = None) -> Graph | Stack:
    """Return a copy of `network` with the same topology and weights reinitialized from `seed`."""
    rng = np.random.default_rng(seed)
    if isinstance(network, Graph):
        return initialize_graph_weights(network, rng)
    return replace(
        network,
        matrices=initialize_weight_matrices(network.shape, network.layers, network.widths, rng),
    )


def wire(
    graph: Graph, add: Sequence[tuple[int, int, float]] = (), remove: Sequence[int] = ()
) -> Graph:
    """Return a copy of `graph` with synapses added and removed, and dead neurons pruned.

    `add` contains (source node index, target node index, weight) triples. `remove` contains synapse
    indices of `graph`. Raise InputError if `add` makes the graph invalid.
    """
    keep_mask = np.ones(graph.synapses + len(add), bool)
    keep_mask[: graph.synapses][list(remove)] = False
    extended_graph, source_indices = extend_graph(graph, *np.reshape(add, (-1, 3)).T)
    try:
        extended_graph.validate_structure()
    except ValueError as error:
        raise InputError(f"These synapses cannot be added: {error}.") from None
    return filter_synapses(extended_graph, keep_mask[source_indices])


def train(network: FeedforwardNetwork, X: Any, y: Any, **options: Any) -> FitResult:
    """Train a copy of `network` on `X` and `y`. `options` are the keywords of `train_all`."""
    return train_all([network], X, y, **options)[0]


def train_all(
    networks: Sequence[FeedforwardNetwork],
    X: Any,
    y: Any,
    *,
    steps: int = 1000,
    optimizer: OptimizerName = "adam",
    learning_rate: float | None = None,
    decay: bool = False,
    batch_size: int = 128,
    l1: float = 0.0,
    l2: float = 0.0,
    task: Task = "regression",
    engine: Literal["auto", "compiled", "keras", "stacked"] = "auto",
    keras_callbacks: Sequence[Any] = (),
    seed: int = 0,
    jobs: int | None = None,
) -> list[FitResult]:
    """Train a copy of each of `networks` on the same batches of `X` and `y`.

    Return one result for each network, with the trained `network` and its `losses`.

    X, y: arrays of shape (rows, inputs) and (rows, outputs). With `task` "classification", `y`
        contains class indices from 0, and the networks output logits.
    steps, batch_size: the number of optimizer steps, and the rows in each.
    optimizer: its name. "bfgs" uses all rows at each step.
    learning_rate: the default is a stack's own learning rate, or 0.01.
    decay: whether the learning rate follows a cosine decay.
    l1, l2: the coefficients of the weight penalties.
    engine: the training engine. "auto" selects the fastest that supports the networks.
    keras_callbacks: passed to every `fit` call of the keras engine.
    seed: the seed of the row order and the batches.
    jobs: the number of threads or processes. The default is all cores.
    """
    if min(steps, batch_size) < 1:
        raise InputError(f"steps and batch_size must be at least 1. Got {steps=}, {batch_size=}.")
    if optimizer == "bfgs" and l1:
        raise InputError(f"The bfgs optimizer supports no l1 penalty. Got {l1=}; pass l1=0.")
    rows = _build_rows(networks, X, y, task)
    rows = rows.select_rows(np.random.default_rng(seed).permutation(len(X)))
    activation_names: set[str] = set()
    for network in networks:
        activation_names.update(network.hidden_activations)
    keras_only_features = [repr(name) for name in sorted(activation_names - set(ACTIVATION_CODES))]
    keras_only_features.extend("a Keras callback" for _ in keras_callbacks)
    engine_class = select_engine_class(engine, keras_only_features)
    if optimizer not in engine_class.supported_optimizers:
        raise build_unknown_name_error(
            f"optimizer on the {engine_class.name} engine",
            optimizer,
            engine_class.supported_optimizers,
        )

    def build_job(network: FeedforwardNetwork) -> TrainingJob:
        default_rate = getattr(network, "learning_rate", 0.01)
        initial_rate = default_rate if learning_rate is None else learning_rate
        config = TrainingConfig(steps, optimizer, initial_rate, decay, batch_size, l1, l2, seed)
        return network, rows, config

    job_count = min(jobs or cpu_count(), len(networks))
    training_engine = engine_class(job_count, keras_callbacks=keras_callbacks)
    return training_engine.fit_networks([build_job(network) for network in networks])


def gradient_by_depth(
    network: FeedforwardNetwork, X: Any, y: Any, task: Task = "regression"
) -> np.ndarray:
    """Return, for each neuron depth, the RMS loss gradient of the weights into that depth.

    Element 0 is depth 1 of `network`. `X`, `y` and `task` are as for `train_all`.
    """
    graph = network.to_graph()
    gradient = GraphEvaluator(graph, _build_rows([network], X, y, task)).compute_gradient()
    target_depths = graph.compute_depths()[graph.target]
    squared_sums = np.bincount(target_depths, gradient**2)[1:]
    synapse_counts = np.bincount(target_depths)[1:]
    return np.asarray(np.sqrt(squared_sums / synapse_counts))


def _build_rows(networks: Sequence[FeedforwardNetwork], X: Any, y: Any, task: Task) -> Rows:
    """Validate `networks`, `X` and `y`, and return float32 rows with the loss for `task`."""
    if len({network.shape for network in networks}) != 1:
        raise InputError("Pass one or more networks with the same numbers of inputs and outputs.")
    try:
        for network in networks:
            network.from_state_dicts(*network.to_state_dicts())  # Validates the structure.
        x = np.asarray(X, np.float32).reshape(len(X), -1)
        targets = np.asarray(y, np.float32).reshape(len(y), -1)
    except ValueError as error:
        raise InputError(f"Cannot train this network on these rows: {error}.") from None
    if task not in ("regression", "classification"):
        raise build_unknown_name_error("task", task, ("regression", "classification"))
    input_count, output_count = network.shape
    loss = SQUARED_LOSS
    if task == "classification":
        class_count = max(output_count, 2)
        if not np.isin(targets, range(class_count)).all():
            raise InputError(f"y must contain class indices from 0 to {class_count - 1}.")
        loss = LOGISTIC_LOSS if output_count == 1 else SOFTMAX_LOSS
        output_classes = np.arange(output_count) + loss.link.reference_class_count
        targets = (targets[:, :1] == output_classes).astype(np.float32)
    if (x.shape[1], targets.shape[1]) != network.shape or len(x) != len(targets):
        raise InputError(
            f"X has shape {x.shape} and y has shape {targets.shape}, but the network has "
            f"{input_count} inputs and {output_count} outputs."
        )
    if not (np.isfinite(x).all() and np.isfinite(targets).all()):
        raise InputError("X and y must be finite. Only evolve imputes missing values.")
    return Rows(x, targets, np.ones(len(x), np.float32), loss)
