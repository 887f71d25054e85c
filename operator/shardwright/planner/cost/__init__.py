"""The cost model: the memory, latency and throughput of one replica. `estimator.py` is the entry point.

Units are in the names: `_bytes`, `_s` (seconds), `_ms` and `_per_s`. A `start` and an `end` are layer
indices that delimit the half-open range of one pipeline stage.
"""
