"""`shardwright bench`: measures a running deployment from a pod that uses the engine's image."""
