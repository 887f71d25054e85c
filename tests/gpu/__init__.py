"""The GPU test tier. `make test-gpu` runs it on one NVIDIA GPU, and `make test` runs it on CPU ranks."""
