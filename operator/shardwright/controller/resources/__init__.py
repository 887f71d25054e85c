"""Pure functions that build the Kubernetes objects which a ModelDeployment owns."""
