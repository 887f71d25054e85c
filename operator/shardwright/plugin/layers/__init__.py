"""Replacements for vLLM layers. They import torch, so the model families import them only in workers."""
