"""ChatGLM and the first GLM-4 checkpoints, which have fused projections and their own module names.

`FAMILIES` has each architecture's handlers for remedies: workarounds, such as zero-padding, for model sizes
that vLLM cannot shard or run.
"""

import copy
from functools import partial
from typing import Any

from shardwright.plugin.change import Built, Change, Linear, ModelFamily, require
from shardwright.plugin.patching import Arguments, override_arguments
from shardwright.plugin.remedies.heads import HeadMapping
from shardwright.plugin.remedies.mlp import get_width_axis
from shardwright.plugin.remedies.vocabulary import create_vocabulary_handler
from shardwright.translator.patch import Remedy
from shardwright.vllm_compat.patch_targets import PatchTarget


def pad_heads(remedy: Remedy, config: Any) -> Change:
    head_count = config.num_attention_heads
    kv_heads = config.multi_query_group_num if config.multi_query_attention else head_count
    require(remedy, heads=head_count, kv_heads=kv_heads, head_dim=config.hidden_size // head_count)
    mapping = HeadMapping.from_remedy(remedy)
    queries, keys = mapping.queries * mapping.head_dim, mapping.keys * mapping.head_dim
    fused = queries + keys + keys
    return Change(
        config={
            "num_attention_heads": mapping.queries.after,
            "multi_query_attention": True,
            "multi_query_group_num": mapping.keys.after,
            "head_dim": mapping.head_dim,
        },
        scope=r"self_attention\.",
        rules=(
            Linear(r"self_attention\.query_key_value", rows=fused),
            Linear(r"self_attention\.dense", columns=queries),
        ),
        built=(
            Built(r"self_attention\.query_key_value", "output_size", fused.before, mapping.count_qkv_rows),
            Built(r"self_attention\.dense", "input_size", queries.before, queries.after),
        ),
        install=partial(preserve_head_size, config.hidden_size, queries.after),
    )


def preserve_head_size(hidden_size: int, query_size: int) -> None:
    """Keep the head size, which `GLMAttention` computes as `hidden_size // num_attention_heads`.

    The attention layer receives `query_size` (padded heads x head size) as its `hidden_size`, and its
    projections receive the model's `hidden_size`.
    """

    def override_config(arguments: Arguments) -> Arguments:
        config = copy.copy(arguments["config"])
        config.hidden_size = query_size
        return {"config": config}

    def restore_hidden_size(module: str, argument: str, arguments: Arguments) -> Arguments:
        return {argument: hidden_size} if arguments["prefix"].endswith(f"self_attention.{module}") else {}

    override_arguments(PatchTarget.GLM_ATTENTION, override_config)
    override_arguments(
        PatchTarget.QKV_PARALLEL_LINEAR, partial(restore_hidden_size, "query_key_value", "hidden_size")
    )
    override_arguments(PatchTarget.ROW_PARALLEL_LINEAR, partial(restore_hidden_size, "dense", "output_size"))


def pad_feed_forward(remedy: Remedy, config: Any) -> Change:
    require(remedy, width=config.ffn_hidden_size)
    width = get_width_axis(remedy)
    return Change(
        config={"ffn_hidden_size": width.after},
        scope=r"mlp\.",
        rules=(
            Linear(r"mlp\.dense_h_to_4h", rows=width + width),
            Linear(r"mlp\.dense_4h_to_h", columns=width),
        ),
        built=(
            Built(r"mlp\.dense_h_to_4h", "output_size", 2 * width.before, 2 * width.after),
            Built(r"mlp\.dense_4h_to_h", "input_size", width.before, width.after),
        ),
    )


HANDLERS = {
    "pad-heads": pad_heads,
    "pad-feed-forward": pad_feed_forward,
    "pad-vocabulary": create_vocabulary_handler("padded_vocab_size"),
}
FAMILIES = dict.fromkeys(
    ("ChatGLMModel", "ChatGLMForConditionalGeneration"),
    ModelFamily(HANDLERS, layer_pattern=r"transformer\.encoder\.layers\.(?P<layer>\d+)\."),
)
