"""Gemma 4, whose layers differ in KV heads, head size and MLP size. Each distinct size has its own remedy.

`FAMILIES` has each architecture's handlers for remedies: workarounds, such as zero-padding, for model sizes
that vLLM cannot shard or run.
"""

from dataclasses import replace
from typing import Any

from shardwright.plugin.change import Change, require
from shardwright.plugin.models.dense import create_dense_family
from shardwright.plugin.patching import Arguments, override_arguments
from shardwright.plugin.remedies.heads import build_heads_change, get_head_sizes
from shardwright.plugin.remedies.mlp import build_mlp_change, create_experts_handler, get_width_axis
from shardwright.plugin.remedies.replication import replicate_linear_layers
from shardwright.translator.patch import Remedy
from shardwright.vllm_compat.patch_targets import PatchTarget


def find_matching_layers(remedy: Remedy, sizes: list[dict[str, int]]) -> set[int]:
    """Return the indices of the layers whose `sizes` match `remedy.before`. Raises if there are none."""
    layers = {index for index, layer in enumerate(sizes) if layer.items() <= remedy.before.items()}
    require(remedy, **sizes[min(layers, default=0)])
    return layers


def pad_heads(remedy: Remedy, config: Any) -> Change:
    layers = find_matching_layers(remedy, [get_head_sizes(layer) for layer in config.per_layer_config])

    def set_kv_heads(vllm_config: Any) -> None:
        text_config = vllm_config.model_config.hf_text_config
        text_config.per_layer_config = {
            index: {
                "head_dim": layer.head_dim,
                "num_key_value_heads": remedy.after["kv_heads"]
                if index in layers
                else layer.num_key_value_heads,
            }
            for index, layer in enumerate(text_config.per_layer_config)
        }

    def replicate_indivisible_projection() -> None:
        from vllm.distributed import get_tensor_model_parallel_world_size

        projection_size = config.num_hidden_layers * (config.hidden_size_per_layer_input or 0)
        if projection_size % get_tensor_model_parallel_world_size():
            replicate_linear_layers("per_layer_model_projection")

    return replace(
        build_heads_change(remedy),
        config={"num_attention_heads": remedy.after["heads"]},
        layers=layers,
        configure=set_kv_heads,
        install=replicate_indivisible_projection,
    )


def pad_feed_forward(remedy: Remedy, config: Any) -> Change:
    """Pad the MLPs of one size. With `use_double_wide_mlp`, KV-sharing layers have twice the size."""
    layer_count = config.num_hidden_layers
    narrow_layer_count = (
        layer_count - config.num_kv_shared_layers if config.use_double_wide_mlp else layer_count
    )
    widths = [
        {"width": config.intermediate_size * (1 if index < narrow_layer_count else 2)}
        for index in range(layer_count)
    ]
    layers = find_matching_layers(remedy, widths)
    module_names = tuple(f"layers.{index}.mlp" for index in layers)

    def override_width(arguments: Arguments) -> Arguments:
        return (
            {"intermediate_size": remedy.after["width"]} if arguments["prefix"].endswith(module_names) else {}
        )

    return replace(
        build_mlp_change("mlp", get_width_axis(remedy)),
        layers=layers,
        install=lambda: override_arguments(PatchTarget.GEMMA4_MLP, override_width),
    )


FAMILIES = dict.fromkeys(
    ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
    create_dense_family(
        {
            "pad-heads": pad_heads,
            "pad-feed-forward": pad_feed_forward,
            "pad-experts": create_experts_handler("moe"),
        }
    ),
)
