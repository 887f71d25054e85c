"""Chooses the layout of each replica of a model and the GPUs that it runs on. Performs no I/O."""
