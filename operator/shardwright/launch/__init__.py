"""Translates a planned replica into `vllm serve` commands, and supervises them in an engine pod."""
