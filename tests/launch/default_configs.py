"""Writes the default config of each architecture in vLLM's registry to the directory in the argument."""

import sys


def write_default_configs(output_directory):
    """Write a config for each current or removed architecture that Transformers has a class for."""
    import transformers
    from vllm.model_executor.models import registry

    for name in (*registry.ModelRegistry.models, *registry._PREVIOUSLY_SUPPORTED_MODELS):
        if model_class := getattr(transformers, name, None):
            model_class.config_class(architectures=[name]).save_pretrained(f"{output_directory}/{name}")


if __name__ == "__main__":
    write_default_configs(sys.argv[1])
