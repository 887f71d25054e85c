"""Helpers that every layer may import: the base schema, byte units, and YAML input and output."""
