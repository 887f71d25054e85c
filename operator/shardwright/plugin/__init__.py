"""The vLLM plugin that applies remedies. It has no effect unless `--additional-config` contains a patch.

In the front-end process it writes the padded sizes into the model config, so that vLLM's divisibility checks
pass. In each worker it patches the layers that no config field controls, validates the sizes of the built
modules, and pads the checkpoint's tensors as they are loaded.

The patch is the planner's list of remedies: workarounds, such as zero-padding, for model sizes that vLLM
cannot shard or run.
"""

from shardwright.plugin.hooks.config import install_config_hooks


def register() -> None:
    """Install the plugin. vLLM calls this `vllm.general_plugins` entry point once in each process."""
    install_config_hooks()
