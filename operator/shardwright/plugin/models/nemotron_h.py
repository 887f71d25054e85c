"""Nemotron-H, where each layer's `mixer` is Mamba2, attention, an MLP or an MoE block.

Mamba2's gated norm computes one RMS per group of heads. Appending whole zero groups keeps each original group
intact and on one rank, so the norm is unchanged and needs no collective.

`FAMILIES` has each architecture's handlers for remedies: workarounds, such as zero-padding, for model sizes
that vLLM cannot shard or run.
"""

from typing import Any

from shardwright.plugin.change import Built, Change, LayerSelector, Linear, Plain, require
from shardwright.plugin.models.dense import create_dense_family
from shardwright.plugin.remedies.heads import create_heads_handler, get_group_axes
from shardwright.plugin.remedies.mlp import (
    create_experts_handler,
    create_mlp_handler,
    create_shared_experts_handler,
)
from shardwright.translator.patch import Remedy

PREFIX = r"mixer\."


def create_layer_selector(symbol: str) -> LayerSelector:
    """Return a selector for the layers that have `symbol` in `hybrid_override_pattern`."""
    return lambda config: {
        layer for layer, layer_symbol in enumerate(config.hybrid_override_pattern) if layer_symbol == symbol
    }


def pad_mamba_heads(remedy: Remedy, config: Any) -> Change:
    require(remedy, heads=config.mamba_num_heads, groups=config.n_groups)
    groups, heads = get_group_axes(remedy, "groups", "heads")
    channels, states = heads * config.mamba_head_dim, groups * config.ssm_state_size
    convolved = channels + states + states  # x, B and C
    projected = channels + convolved + heads  # z, then x, B and C, then dt
    return Change(
        config={"mamba_num_heads": heads.after, "n_groups": groups.after},
        layers=create_layer_selector("M")(config),
        scope=PREFIX,
        rules=(
            Linear(PREFIX + "in_proj", rows=projected),
            # Checkpoints that quantize the parts of in_proj differently store them separately.
            Linear(PREFIX + "[zx]_proj", rows=channels),
            Linear(PREFIX + "[BC]_proj", rows=states),
            Linear(PREFIX + "dt_proj", rows=heads),
            Linear(PREFIX + "conv1d", rows=convolved),
            Linear(PREFIX + "out_proj", columns=channels),
            Plain(PREFIX + "(?:A_log|D|dt_bias)", heads),
            Plain(PREFIX + r"norm\.weight", channels),
        ),
        built=(
            Built(PREFIX + "in_proj", "output_size", projected.before, projected.after),
            Built(PREFIX + "conv1d", "output_size", convolved.before, convolved.after),
            Built(PREFIX + "norm", "n_groups", groups.before, groups.after),
            Built(PREFIX + "out_proj", "input_size", channels.before, channels.after),
        ),
    )


FAMILIES = {
    "NemotronHForCausalLM": create_dense_family(
        {
            "pad-mamba-heads": pad_mamba_heads,
            "pad-heads": create_heads_handler("mixer", layers=create_layer_selector("*")),
            "pad-feed-forward": create_mlp_handler("mixer", layers=create_layer_selector("-")),
            "pad-experts": create_experts_handler("mixer"),
            "pad-shared-experts": create_shared_experts_handler(
                PREFIX + "shared_experts", "moe_shared_expert_intermediate_size"
            ),
        }
    )
}
