"""evowire with no budget, so that it stops on convergence as a user's default run does."""

from experiments.bench.peers import evolution

PACKAGES = ("evowire",)
warm_up = evolution.warm_up


def run_search(task, deadline):
    return evolution.evolve_and_predict(task)
