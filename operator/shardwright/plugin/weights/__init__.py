"""Pads checkpoint tensors while they are loaded."""
