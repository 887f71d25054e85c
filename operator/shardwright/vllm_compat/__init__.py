"""Data and rules that describe one vLLM release. Importing this package does not import vLLM.

`python -m generators.vllm_tables` writes the tables in `generated/` and lists what changed.
"""
