"""The built-in model families. Each module maps architectures to a `ModelFamily` in `FAMILIES`."""
