"""Dense decoders with grouped-query attention and one MLP per layer. Most other families extend these.

A family is a set of architectures that share module names. `FAMILIES` has each architecture's handlers for
remedies: workarounds, such as zero-padding, for model sizes that vLLM cannot shard or run. In remedy names, a
"tower" is a multimodal encoder.
"""

from dataclasses import replace
from typing import Any

from shardwright.plugin.change import Change, ModelFamily, RemedyHandler
from shardwright.plugin.remedies.heads import HeadMapping, add_qk_norm_rules, create_heads_handler
from shardwright.plugin.remedies.mlp import create_mlp_handler
from shardwright.plugin.remedies.replication import create_encoder_replication_handler
from shardwright.plugin.remedies.vocabulary import create_vocabulary_handler
from shardwright.translator.patch import Remedy


def create_dense_family(handlers: dict[str, RemedyHandler] | None = None) -> ModelFamily:
    """Return a family with the handlers for Llama's module names, updated with `handlers`."""
    default_handlers = {
        "pad-heads": create_heads_handler(),
        "pad-feed-forward": create_mlp_handler(),
        "pad-vocabulary": create_vocabulary_handler(),
    }
    return ModelFamily(default_handlers | (handlers or {}))


def pad_cohere_heads(remedy: Remedy, config: Any) -> Change:
    """Pad the heads and the QK norms, whose weights have one row per head."""
    mapping = HeadMapping.from_remedy(remedy)
    return add_qk_norm_rules(create_heads_handler()(remedy, config), mapping.queries, mapping.keys)


DEFAULT_LAYOUT_ARCHITECTURES = (
    "ArceeForCausalLM",
    "Cohere2ForCausalLM",
    "Ernie4_5ForCausalLM",
    "GemmaForCausalLM",
    "Gemma2ForCausalLM",
    "Gemma3ForCausalLM",
    "GlmForCausalLM",
    "Glm4ForCausalLM",
    "GraniteForCausalLM",
    "LlamaForCausalLM",
    "Phi3ForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen2VLForConditionalGeneration",
    "Qwen2_5_VLForConditionalGeneration",
    "Qwen3ForCausalLM",
    "Qwen3VLForConditionalGeneration",
    "SeedOssForCausalLM",
    "SmolLM3ForCausalLM",
    "Starcoder2ForCausalLM",
)
MULTIMODAL = create_dense_family({"replicate-towers": create_encoder_replication_handler()})
OMNI = replace(MULTIMODAL, aliases=("Qwen2_5OmniThinkerForConditionalGeneration",))

FAMILIES = {
    **dict.fromkeys(DEFAULT_LAYOUT_ARCHITECTURES, create_dense_family()),
    "CohereForCausalLM": create_dense_family({"pad-heads": pad_cohere_heads}),
    "Gemma3ForConditionalGeneration": MULTIMODAL,
    "Qwen2_5OmniForConditionalGeneration": OMNI,
    "Qwen2_5OmniModel": OMNI,
}
