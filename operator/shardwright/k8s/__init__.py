"""Kubernetes API client and timestamp helpers."""
