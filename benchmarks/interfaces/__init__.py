"""Benchmarks the CPU time and memory of the CLI commands and the Python API."""
