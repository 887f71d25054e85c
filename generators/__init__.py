"""Generates the CRDs, chart values, plain manifests, Prometheus rules, dashboards and reference pages."""
