"""Mistral, Ministral and Devstral.

If a repository also has Mistral's consolidated format, vLLM loads that one, which has different tensor and
architecture names.

`FAMILIES` has each architecture's handlers for remedies: workarounds, such as zero-padding, for model sizes
that vLLM cannot shard or run. In remedy names, a "tower" is a multimodal encoder.
"""

from dataclasses import replace

from shardwright.plugin.models.dense import create_dense_family
from shardwright.plugin.remedies.heads import create_heads_handler
from shardwright.plugin.remedies.mlp import create_mlp_handler
from shardwright.plugin.remedies.replication import create_encoder_replication_handler

PROJECTOR_LAYERS = "multi_modal_projector.linear_1", "multi_modal_projector.linear_2"
TEXT_HANDLERS = {
    "pad-heads": create_heads_handler("self_attn|attention"),
    "pad-feed-forward": create_mlp_handler("mlp|feed_forward"),
}

FAMILIES = {
    "MistralForCausalLM": create_dense_family(TEXT_HANDLERS),
    "Ministral3ForCausalLM": replace(create_dense_family(TEXT_HANDLERS), aliases=("MistralForCausalLM",)),
    "Mistral3ForConditionalGeneration": replace(
        create_dense_family(
            TEXT_HANDLERS | {"replicate-towers": create_encoder_replication_handler(*PROJECTOR_LAYERS)}
        ),
        aliases=("PixtralForConditionalGeneration",),
    ),
}
