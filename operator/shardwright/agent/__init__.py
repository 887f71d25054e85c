"""The node agent: discovers a node's GPUs and interconnect, and publishes them in its GPUNode."""
