"""The `shardwright` command-line interface."""
