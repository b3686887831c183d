"""Real brokers and real Tidegate processes, for the tests and the benchmarks."""
