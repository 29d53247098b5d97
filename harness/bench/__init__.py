"""Benchmarks of the optimized implementations against reference implementations. Ray is not required."""
