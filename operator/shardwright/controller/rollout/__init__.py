"""Pure rollout logic: from observed replicas and desired counts to the replicas to start and stop."""
