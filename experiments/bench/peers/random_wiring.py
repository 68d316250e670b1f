"""Randomly wired networks, which are trained, selected and refitted as in an evowire search."""

from functools import partial

from experiments.bench.peers import evolution

PACKAGES = evolution.PACKAGES
warm_up = evolution.warm_up
run_search = partial(evolution.run_search, strategy="random", max_synapses=200)
