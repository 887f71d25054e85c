"""Checks the translator's verdicts against real vLLM's constructors, without a GPU."""
