"""The hooks through which vLLM calls the plugin: config creation in the front end, and weight loading."""
