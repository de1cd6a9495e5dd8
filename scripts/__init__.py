"""Benchmarks and runnable examples."""
