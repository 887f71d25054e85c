"""Tiny random checkpoints with their publishers' tensor names. Call these functions in a harness fork."""

import json
import re

from tests.engine.checkpoints import write_random_checkpoint
from tests.plugin.hybrid.configs import TINY_CONFIGS
from tests.plugin.layouts import rewrite_tensors

KIMI, V4 = "KimiK25ForConditionalGeneration", "DeepseekV4ForCausalLM"
# transformers writes DeepSeek-V4 under names that are only partly DeepSeek's.
V4_NAMES = {
    r"^model\.": "",
    r"^embed_tokens": "embed",
    r"^hc_head\.hc_": "hc_head_",
    r"\.attn\.norm\.": ".attn.kv_norm.",
}


def convert_to_deepseek_v4(tensors):
    import torch

    for old, new in V4_NAMES.items():
        tensors = {re.sub(old, new, name): tensor for name, tensor in tensors.items()}
    table = tensors["layers.0.ffn.gate.tid2eid"]  # all zeros would route every token to one expert
    table[:] = torch.rand(len(table), len(tensors["layers.0.ffn.gate.weight"])).argsort()[:, : table.shape[1]]
    return tensors


def write_checkpoint(directory, architecture, config=None, **options):
    config = (config or TINY_CONFIGS[architecture]) | {"architectures": [architecture]}
    if architecture == KIMI:  # a DeepSeek-V3 under a prefix
        write_checkpoint(
            directory, "DeepseekV3ForCausalLM", config["text_config"] | {"model_type": "deepseek_v3"}
        )
        rewrite_tensors(
            directory, lambda tensors: {f"language_model.{name}": part for name, part in tensors.items()}
        )
        (directory / "config.json").write_text(json.dumps(config))
    else:
        write_random_checkpoint(directory, config, **options)
    if architecture == V4:
        rewrite_tensors(directory, convert_to_deepseek_v4)
    return directory


def split_mamba_input(directory):
    """Store the parts of `in_proj` separately, as checkpoints that quantize them differently do."""
    config = TINY_CONFIGS["NemotronHForCausalLM"]
    heads, states = config["mamba_num_heads"], config["n_groups"] * config["ssm_state_size"]
    channels = heads * config["mamba_head_dim"]
    rows = {"z": channels, "x": channels, "B": states, "C": states, "dt": heads}

    def split_projection(tensors):
        parts = tensors.pop("backbone.layers.0.mixer.in_proj.weight").split(list(rows.values()))
        named = zip(rows, parts, strict=True)
        return tensors | {f"backbone.layers.0.mixer.{name}_proj.weight": part.clone() for name, part in named}

    rewrite_tensors(directory, split_projection)


def load_transformers_model(directory, architecture):
    import transformers

    return getattr(transformers, architecture).from_pretrained(directory, experts_implementation="eager")
