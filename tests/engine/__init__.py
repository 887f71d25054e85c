"""Runs real vLLM without a GPU: reference CPU operators, and a harness that compares logprobs."""
