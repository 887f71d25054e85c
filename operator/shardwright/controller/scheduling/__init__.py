"""Tracks free GPUs, node resources and quota, and plans and reserves replicas on them."""
