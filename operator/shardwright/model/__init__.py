"""Model metadata, read from a checkpoint's config.json and safetensors headers."""
