"""The remedies that the plugin implements: padded shapes, overhead, and verified architectures."""
