"""Search spaces: how genomes are initialized, mutated and recombined."""
