"""Reconciles one ModelDeployment. The entry point is `reconciler`, and every write goes through `writer`."""
