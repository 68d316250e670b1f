"""The search space of a network family, in which each gene has a finite set of allowed values."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from typing import Any, ClassVar

import numpy as np

from evowire.errors import InputError
from evowire.genomes.inheritance import inherit_weights, initialize_layer_weights
from evowire.genomes.search_space import SearchSpace
from evowire.network.architecture_spec import ArchitectureSpec, GeneBlock, Genome, GenomeSection
from evowire.network.base import Network
from evowire.network.layer_network import LayerNetwork
from evowire.network.layer_sequence import InputOutputSpec
from evowire.training.keras.layer_trainer import LayerNetworkTrainer
from evowire.training.trainer import Trainer

_MAX_ATTEMPTS = 200  # After this many rejected samples, a limit is treated as unreachable.
# An initial individual is the best of this many samples. The choice 1 preserves diversity.
_INITIAL_SAMPLE_COUNTS = (1, 4, 16)
# The probability of each variation operator, by method name. None leaves the genome unchanged.
_OPERATOR_PROBABILITIES = {
    "_resize_block": 0.35,
    "_resample_gene": 0.3,
    "_insert_block": 0.1,
    "_remove_block": 0.07,
    "_crossover_block": 0.08,
    None: 0.1,
}


@dataclass(frozen=True)
class FamilySearchSpace(SearchSpace[LayerNetwork]):
    """The `SearchSpace` of one family's networks with at most `max_synapses` synapses."""

    trainer_class: ClassVar[type[Trainer]] = LayerNetworkTrainer

    family: ArchitectureSpec
    io_spec: InputOutputSpec
    sections: Mapping[str, GenomeSection]
    max_synapses: int
    fold_count: int = 1

    def __post_init__(self) -> None:
        min_synapses = self.smallest_network.synapses
        if min_synapses > self.max_synapses:
            raise InputError(
                f"The smallest {self.family.name} network for this data has {min_synapses} "
                f"synapses. Raise --max-synapses from {self.max_synapses} to at least that."
            )

    @property
    def smallest_network(self) -> LayerNetwork:
        """The network with the fewest synapses among 50 seeded random genomes, without weights.

        Each genome's widths are first reduced as far as `narrow_to_size` can reduce them.
        """
        rng = np.random.default_rng(0)
        networks = (
            self.narrow_to_size(self._sample_genome(rng), 0) for _ in range(_MAX_ATTEMPTS // 4)
        )
        return min(networks, key=lambda network: network.synapses)

    def sample_network(self, rng: np.random.Generator, sample_count: int = 1) -> LayerNetwork:
        """Return an untrained network with a random size of at most `max_synapses`.

        Of up to `sample_count` samples, it has the highest `_score_architecture`. If no sample is
        within `max_synapses`, it is `smallest_network` with initialized weights.
        """
        target_size = self.max_synapses * rng.uniform(0.2, 1.0) ** 1.5
        networks = (
            self.narrow_to_size(self._sample_genome(rng), target_size) for _ in range(_MAX_ATTEMPTS)
        )
        feasible_networks = (
            network for network in networks if network.synapses <= self.max_synapses
        )
        best_network = max(
            islice(feasible_networks, sample_count), key=_score_architecture, default=None
        )
        return initialize_layer_weights(best_network or self.smallest_network, self.fold_count, rng)

    def mutate_network(
        self, parent: LayerNetwork, mate: LayerNetwork, rng: np.random.Generator
    ) -> LayerNetwork:
        """Return a mutation of `parent`, or a crossover with `mate`, with the weights of `parent`.

        Return `parent` itself if the no-op operator is sampled, or if `_MAX_ATTEMPTS` attempts
        yield no different genome within `max_synapses`.
        """
        operator_names = list(_OPERATOR_PROBABILITIES)
        probabilities = list(_OPERATOR_PROBABILITIES.values())
        for _ in range(_MAX_ATTEMPTS):
            operator_name = operator_names[rng.choice(len(operator_names), p=probabilities)]
            if operator_name is None:  # The offspring only continues its parent's training.
                return parent
            genome = deepcopy(parent.genome)
            getattr(self, operator_name)(genome, mate.genome, rng)
            child = self.narrow_to_size(genome, self.max_synapses)
            if child.genome != parent.genome and child.synapses <= self.max_synapses:
                return inherit_weights(child, parent, rng)
        return parent

    def create_random_network(self, trainer: Trainer) -> LayerNetwork:
        return self.sample_network(trainer.rng)

    def create_initial_network(self, trainer: Trainer) -> LayerNetwork:
        sample_count = _sample_item(_INITIAL_SAMPLE_COUNTS, trainer.rng)
        return trainer.fit_from_scratch(self.sample_network(trainer.rng, sample_count))

    def create_offspring(
        self, parent: LayerNetwork, mate: LayerNetwork, trainer: Trainer
    ) -> LayerNetwork:
        return self.mutate_network(parent, mate, trainer.rng)

    def enforce_limits(self, network: Network, trainer: Trainer) -> LayerNetwork:
        assert isinstance(network, LayerNetwork)
        child = self.narrow_to_size(deepcopy(network.genome), self.max_synapses)
        if child.synapses > self.max_synapses:
            return self.sample_network(trainer.rng)
        return inherit_weights(child, network, trainer.rng)

    def reinitialize_weights(self, network: LayerNetwork, trainer: Trainer) -> LayerNetwork:
        return initialize_layer_weights(network, self.fold_count, trainer.rng)

    def _sample_genome(self, rng: np.random.Generator) -> Genome:
        genome: Genome = {section_name: [] for section_name in self.sections}
        for section_name, section in self.sections.items():
            min_depth, max_depth = section.depth_range
            for _ in range(rng.integers(min_depth, max_depth + 1)):
                block = self._sample_block(section_name, genome, rng)
                if "width" in block:  # Start wide, because `narrow_to_size` only reduces widths.
                    widths = section.gene_choices["width"]
                    block["width"] = _sample_item(widths[len(widths) // 3 :], rng)
                genome[section_name].append(block)
        return genome

    def _sample_block(
        self, section_name: str, genome: Genome, rng: np.random.Generator
    ) -> GeneBlock:
        """Return a block with random genes, and a name that is unused in its section."""
        used_names = {block["name"] for block in genome[section_name]}
        candidate_names = (f"{section_name}_{number}" for number in count(1))
        block: GeneBlock = {
            "name": next(name for name in candidate_names if name not in used_names)
        }
        for gene, choices in self.sections[section_name].gene_choices.items():
            block[gene] = _sample_item(choices, rng)
        return block

    def narrow_to_size(self, genome: Genome, max_synapses: float) -> LayerNetwork:
        """Return the network of `genome`, without weights, with widths reduced to `max_synapses`.

        Each step applies the one width decrement that removes the most synapses. The result exceeds
        `max_synapses` if no decrement reduces its synapse count further.
        """
        network = LayerNetwork(self.family, self.io_spec, genome)
        while network.synapses > max_synapses:
            candidates = [
                replace(network, genome=narrower_genome)
                for narrower_genome in self._iter_narrower_genomes(network.genome)
            ]
            smallest = min(candidates, key=lambda candidate: candidate.synapses, default=network)
            if smallest.synapses >= network.synapses:
                break
            network = smallest
        return network

    def _iter_narrower_genomes(self, genome: Genome) -> Iterator[Genome]:
        """Yield each copy of `genome` in which one block has the next smaller allowed width."""
        for section_name, blocks in genome.items():
            for block_index, block in enumerate(blocks):
                widths = self.sections[section_name].gene_choices.get("width", ())
                smaller_widths = [width for width in widths if width < block["width"]]
                if smaller_widths:
                    yield _replace_width(genome, section_name, block_index, smaller_widths[-1])

    def _resize_block(self, genome: Genome, mate: Genome, rng: np.random.Generator) -> None:
        size_genes = []
        for section_name, blocks in genome.items():
            for block in blocks:
                for gene in ("width", "code"):
                    if gene in block:
                        choices = self.sections[section_name].gene_choices[gene]
                        size_genes.append((block, gene, choices))
        if size_genes:
            block, gene, choices = _sample_item(size_genes, rng)
            max_steps = 3 if gene == "width" else 2
            block[gene] = _sample_nearby_value(choices, block[gene], max_steps, rng)

    def _resample_gene(self, genome: Genome, mate: Genome, rng: np.random.Generator) -> None:
        mutable_genes = []
        for section_name, section in self.sections.items():
            for block in genome[section_name]:
                for gene, choices in section.gene_choices.items():
                    if len(choices) > 1:
                        mutable_genes.append((block, gene, choices))
        block, gene, choices = _sample_item(mutable_genes, rng)
        is_categorical = isinstance(choices[0], str)
        if is_categorical:
            block[gene] = _sample_item(choices, rng)
        else:
            block[gene] = _sample_nearby_value(choices, block[gene], 1, rng)

    def _insert_block(self, genome: Genome, mate: Genome, rng: np.random.Generator) -> None:
        section_name = _sample_item(list(genome), rng)
        blocks = genome[section_name]
        _, max_depth = self.sections[section_name].depth_range
        if len(blocks) < max_depth:
            block = self._sample_block(section_name, genome, rng)
            if blocks and "width" in block:  # A narrower block would be a bottleneck.
                block["width"] = _sample_item(blocks, rng)["width"]
            blocks.insert(rng.integers(len(blocks) + 1), block)

    def _remove_block(self, genome: Genome, mate: Genome, rng: np.random.Generator) -> None:
        section_name = _sample_item(list(genome), rng)
        blocks = genome[section_name]
        min_depth, _ = self.sections[section_name].depth_range
        if len(blocks) > min_depth:
            blocks.pop(rng.integers(len(blocks)))

    def _crossover_block(self, genome: Genome, mate: Genome, rng: np.random.Generator) -> None:
        """Modify a random block of `genome` in place, by uniform crossover with a block of `mate`.

        Both blocks are from one random section. Do nothing if it is empty in either genome.
        """
        section_name = _sample_item(list(genome), rng)
        if genome[section_name] and mate[section_name]:
            block = _sample_item(genome[section_name], rng)
            mate_block = _sample_item(mate[section_name], rng)
            for gene in self.sections[section_name].gene_choices:
                if rng.random() < 0.5:
                    block[gene] = mate_block[gene]


def _score_architecture(network: LayerNetwork) -> float:
    """Return the log of the product of the widths, minus twice the log of `cost_per_row`.

    Higher is better: a bottleneck layer or a high computational cost lowers the score.
    """
    widths = [block.get("width", 1) for block in chain.from_iterable(network.genome.values())]
    return float(np.log(widths).sum() - 2 * np.log(network.main_sequence.cost_per_row))


def _sample_item(items: Any, rng: np.random.Generator) -> Any:
    return items[rng.integers(len(items))]


def _sample_nearby_value(
    choices: tuple[Any, ...], value: Any, max_steps: int, rng: np.random.Generator
) -> Any:
    """Return a random item of the sorted `choices`, 1 to `max_steps` indices away from `value`.

    Return `value` if there is no such item.
    """
    index = int(np.searchsorted(choices, value))
    window = choices[max(index - max_steps, 0) : index + max_steps + 1]
    neighbors = [choice for choice in window if choice != value]
    return _sample_item(neighbors or [value], rng)


def _replace_width(genome: Genome, section_name: str, block_index: int, width: int) -> Genome:
    blocks = list(genome[section_name])
    blocks[block_index] = blocks[block_index] | {"width": width}
    return genome | {section_name: blocks}
