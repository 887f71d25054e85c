"""The schemas of the custom resources. `make generate` writes crds/ from them."""
