"""The catalog of GPU products, and the resolution of names and reported attributes against it."""
