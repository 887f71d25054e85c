"""Checks a layout against vLLM's constraints, and chooses a remedy for each one that it violates.

To "translate" is to turn a model and a layout that vLLM rejects into an equivalent pair that it accepts, for
example by padding attention heads with zeros until the TP size divides them. This package only describes the
change, as a `Patch`; `shardwright.plugin` applies it. The entry point is `checker.check`.

A layout is a replica's TP, PP and DP sizes, and whether it uses expert parallelism. A remedy is a vLLM flag
or a plugin change, such as zero padding, that satisfies a violated vLLM constraint.
"""
