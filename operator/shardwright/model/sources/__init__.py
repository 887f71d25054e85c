"""Readers of checkpoint metadata: a local directory, or the Hugging Face Hub."""
