"""neat-python, with network evaluation vectorized over the rows."""

import random
import tempfile
import time
from pathlib import Path

import neat
import numpy as np

from experiments.bench.tasks import BestCandidates

PACKAGES = ("neat-python",)
FITNESS_ROW_COUNT = 2000  # Fitness is computed on at most this many training rows.
CONFIG_SECTIONS = {
    "NEAT": "fitness_criterion=max fitness_threshold=0 no_fitness_termination=True pop_size=150 "
    "reset_on_extinction=True",
    "DefaultGenome": "num_inputs={input_count} num_hidden=1 num_outputs=1 feed_forward=True "
    "initial_connection=full_direct activation_default=tanh activation_options=tanh "
    "activation_mutate_rate=0 aggregation_default=sum aggregation_options=sum "
    "aggregation_mutate_rate=0 compatibility_disjoint_coefficient=1 "
    "compatibility_weight_coefficient=0.5 conn_add_prob=0.3 conn_delete_prob=0.15 "
    "node_add_prob=0.15 node_delete_prob=0.08 enabled_default=True enabled_mutate_rate=0.01 "
    + " ".join(
        f"{gene}_init_mean={mean} {gene}_init_stdev={standard_deviation} {gene}_max_value=30 "
        f"{gene}_min_value=-30 {gene}_mutate_power=0.1 {gene}_mutate_rate={mutation_rate} "
        f"{gene}_replace_rate={mutation_rate / 20}"
        for gene, mean, standard_deviation, mutation_rate in (
            ("weight", 0, 0.4, 0.3),
            ("bias", 0, 0.4, 0.3),
            ("response", 1, 0, 0),
        )
    ),
    "DefaultSpeciesSet": "compatibility_threshold=3",
    "DefaultStagnation": "species_fitness_func=max max_stagnation=20 species_elitism=2",
    "DefaultReproduction": "elitism=2 survival_threshold=0.2 min_species_size=2",
}


def warm_up():
    pass


def _compute_outputs(network, x):
    """Return the outputs for `x`, shape (rows,), with tanh hidden neurons and a linear output."""
    activations = dict(zip(network.input_nodes, x.T, strict=True))
    for node, _, _, bias, _, links in network.node_evals:
        weighted_inputs = (weight * activations[source] for source, weight in links)
        weighted_sum = sum(weighted_inputs, np.full(len(x), bias))
        activations[node] = weighted_sum if node in network.output_nodes else np.tanh(weighted_sum)
    return activations.get(network.output_nodes[0], np.zeros(len(x)))


def _create_population(input_count):
    lines = []
    for section_name, options in CONFIG_SECTIONS.items():
        lines += [f"[{section_name}]", *options.split()]
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory) / "neat.ini"
        config_path.write_text("\n".join(lines).format(input_count=input_count))
        config = neat.Config(
            neat.DefaultGenome,
            neat.DefaultReproduction,
            neat.DefaultSpeciesSet,
            neat.DefaultStagnation,
            str(config_path),
        )
        return neat.Population(config)


def run_search(task, deadline):
    random.seed(task.seed)
    inputs = task.input_variants[1]
    train_indices, validation_indices = task.split_indices
    best_candidates = BestCandidates()
    x = np.asfortranarray(inputs.x[train_indices[:FITNESS_ROW_COUNT]])
    y = task.scaled_y[train_indices[:FITNESS_ROW_COUNT]]
    population = _create_population(x.shape[1])

    def evaluate_genomes(genomes, config):
        train_losses = {}
        for _, genome in genomes:
            network = neat.nn.FeedForwardNetwork.create(genome, config)
            train_losses[network] = float(np.mean((_compute_outputs(network, x) - y) ** 2))
            genome.fitness = -train_losses[network]
        for network in sorted(train_losses, key=lambda network: train_losses[network])[:10]:
            size = sum(len(links) + 1 for *_, links in network.node_evals)
            outputs = _compute_outputs(network, inputs.x[validation_indices])
            validation_error = task.compute_validation_error(task.decode_outputs(outputs))
            best_candidates.add_candidate(size, validation_error, network)

    while time.monotonic() < deadline:
        population.run(evaluate_genomes, 1)
    return best_candidates.collect_predictions(
        lambda network: task.decode_outputs(_compute_outputs(network, inputs.x_holdout))
    )
