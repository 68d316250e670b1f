"""Studies, benchmarks and stress tests. Some benchmarks also use evowire's internals."""
