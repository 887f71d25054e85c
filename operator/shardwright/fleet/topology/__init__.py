"""The interconnect between the GPUs of a node: parsing, defaults and bandwidths."""
