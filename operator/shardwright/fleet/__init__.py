"""Describes the fleet, a cluster's GPU nodes: GPU specs, the links between GPUs, and the network."""
