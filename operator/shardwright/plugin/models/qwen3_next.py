"""Qwen3-Next and Qwen3.5: Gated DeltaNet layers, interleaved with gated attention layers.

A key head and its value heads are independent of the other heads, and the norm is per head. So whole zero key
heads can be appended: their state and their output stay zero.

`FAMILIES` has each architecture's handlers for remedies: workarounds, such as zero-padding, for model sizes
that vLLM cannot shard or run.
"""

from typing import Any

from shardwright.plugin.change import Built, Change, Keep, Linear, Plain, RemedyHandler, require
from shardwright.plugin.models.dense import create_dense_family
from shardwright.plugin.remedies.heads import create_heads_handler, get_group_axes
from shardwright.plugin.remedies.mlp import create_experts_handler, create_shared_experts_handler
from shardwright.translator.patch import Remedy

PREFIX = r"linear_attn\."


def pad_delta_heads(remedy: Remedy, config: Any) -> Change:
    require(remedy, key_heads=config.linear_num_key_heads, value_heads=config.linear_num_value_heads)
    key_heads, value_heads = get_group_axes(remedy, "key_heads", "value_heads")
    keys, values = key_heads * config.linear_key_head_dim, value_heads * config.linear_value_head_dim
    convolved = keys + keys + values
    projected = convolved + values
    return Change(
        config={"linear_num_key_heads": key_heads.after, "linear_num_value_heads": value_heads.after},
        scope=PREFIX,
        rules=(
            Linear(PREFIX + "(?:in_proj_qkv|conv1d)", rows=convolved),
            Linear(PREFIX + "in_proj_z", rows=values),
            Linear(PREFIX + "in_proj_[ab]", rows=value_heads),
            # Qwen3-Next fuses these projections, with the rows grouped by key head.
            Linear(PREFIX + "in_proj_qkvz", rows=key_heads * (projected.before // key_heads.before)),
            Linear(PREFIX + "in_proj_ba", rows=value_heads * 2),
            Linear(PREFIX + "out_proj", columns=values),
            Plain(PREFIX + "(?:A_log|dt_bias)", value_heads),
            Keep(PREFIX + r"norm\.weight"),
        ),
        built=(
            Built(PREFIX + "in_proj_qkvz", "output_size", projected.before, projected.after),
            Built(PREFIX + "in_proj_ba", "output_size", 2 * value_heads.before, 2 * value_heads.after),
            Built(PREFIX + "conv1d", "output_size", convolved.before, convolved.after),
            Built(PREFIX + "out_proj", "input_size", values.before, values.after),
        ),
    )


def pad_gated_heads(remedy: Remedy, config: Any) -> Change:
    return create_heads_handler(gated=getattr(config, "attn_output_gate", True))(remedy, config)


ATTENTION_HANDLERS: dict[str, RemedyHandler] = {
    "pad-heads": pad_gated_heads,
    "pad-delta-heads": pad_delta_heads,
}
DENSE = create_dense_family(ATTENTION_HANDLERS)
MOE = create_dense_family(
    ATTENTION_HANDLERS
    | {"pad-experts": create_experts_handler(), "pad-shared-experts": create_shared_experts_handler()}
)

FAMILIES = {
    "Qwen3NextForCausalLM": MOE,
    "Qwen3_5ForCausalLM": DENSE,
    "Qwen3_5ForConditionalGeneration": DENSE,
    "Qwen3_5MoeForCausalLM": MOE,
    "Qwen3_5MoeForConditionalGeneration": MOE,
}
