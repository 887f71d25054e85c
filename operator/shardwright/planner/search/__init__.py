"""The search for replicas: generate, filter, score and allocate."""
