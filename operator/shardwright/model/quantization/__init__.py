"""Quantization configs and the weight formats that they select."""
