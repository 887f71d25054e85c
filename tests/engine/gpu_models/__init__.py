"""vLLM's GPU model classes on a CPU. Importing a module replaces their kernels with reference ones."""
