"""An ablation: evowire's saliency pruning, teacher and model selection, without evolution.

Every generation is sampled in the same way as the initial population.
"""

from unittest import mock

from experiments.bench.peers import evolution

PACKAGES = ("evowire",)
warm_up = evolution.warm_up


def run_search(task, deadline):
    from evowire.search import loop

    spec_class = loop.OffspringSpec

    def build_spec_without_parents(offspring_index, seed_prefix, parents, *other_fields):
        if offspring_index == 0:
            # Index 0 without parents ignores the deadline, so only the first generation keeps it.
            offspring_index = len(parents)
        return spec_class(offspring_index, seed_prefix, (), *other_fields)

    with mock.patch.object(loop, "OffspringSpec", build_spec_without_parents):
        return evolution.run_search(task, deadline)
