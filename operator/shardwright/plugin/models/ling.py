"""Ling 2.5 and later: lightning attention in most layers and MLA in the rest.

Both kinds use `num_attention_heads`. Checkpoints name both `attention`, and vLLM names both `self_attn`.

`FAMILIES` has each architecture's handlers for remedies: workarounds, such as zero-padding, for model sizes
that vLLM cannot shard or run.
"""

import re
from dataclasses import replace
from types import ModuleType
from typing import Any

from shardwright.plugin.axis import Axis
from shardwright.plugin.change import Built, Change, Keep, Linear, ModelFamily, Plain, require
from shardwright.plugin.models.mla import pad_latent_heads
from shardwright.plugin.remedies.heads import get_head_sizes
from shardwright.plugin.remedies.mlp import create_expert_handlers, create_experts_handler, create_mlp_handler
from shardwright.plugin.remedies.vocabulary import create_vocabulary_handler
from shardwright.translator.patch import Remedy
from shardwright.vllm_compat.patch_targets import PatchTarget

CHECKPOINT_PREFIX = r"(?:attention|self_attn)\."
MODULE_PREFIX = r"self_attn\."


def _import_layer_patches() -> ModuleType:
    """Import the layer patches on first use, because they import torch and vLLM's distributed package."""
    from shardwright.plugin.layers import lightning_attention

    return lightning_attention


def get_lightning_layers(config: Any) -> set[int]:
    period = getattr(config, "layer_group_size", 1)
    return {layer for layer in range(config.num_hidden_layers) if period > 0 and (layer + 1) % period}


def _build_grouped_norm_change(config: Any) -> Change:
    """Return the change that normalizes over the checkpoint's groups at any TP size."""
    sizes = get_head_sizes(config)
    channels, groups = sizes["heads"] * sizes["head_dim"], getattr(config, "group_norm_size", 1)
    return Change(
        layers=get_lightning_layers(config),
        install=lambda: _import_layer_patches().use_one_norm_group_per_rank(),
        finish=lambda model: _import_layer_patches().install_grouped_norms(channels, groups, model),
    )


def apply_grouped_norm(remedy: Remedy, config: Any) -> Change:
    groups = getattr(config, "group_norm_size", 1)
    require(remedy, groups=groups)
    return replace(
        _build_grouped_norm_change(config),
        built=(Built(MODULE_PREFIX + "g_norm", "shard.group_count", groups, groups),),
        collective=lambda: _import_layer_patches().run_norm_all_reduce(),
    )


def pad_lightning_heads(remedy: Remedy, config: Any) -> Change:
    """Pad the heads. That shifts the norm's group boundaries, so the grouped norm is installed too."""
    require(remedy, heads=config.num_attention_heads)
    head_dim = get_head_sizes(config)["head_dim"]
    heads = Axis.padded(remedy.before["heads"], remedy.after["heads"])
    channels = heads * head_dim

    def install_patches() -> None:
        _import_layer_patches().use_one_norm_group_per_rank()
        _import_layer_patches().preserve_decay_slopes(heads.before)

    return replace(
        _build_grouped_norm_change(config),
        config={"num_attention_heads": heads.after, "num_key_value_heads": heads.after, "head_dim": head_dim},
        scope=CHECKPOINT_PREFIX,
        rules=(
            Linear(CHECKPOINT_PREFIX + "query_key_value", rows=channels + channels + channels),
            Linear(CHECKPOINT_PREFIX + "g_proj", rows=channels),
            Linear(CHECKPOINT_PREFIX + "dense", columns=channels),
            Plain(CHECKPOINT_PREFIX + r"g_norm\.weight", channels),
            Plain(CHECKPOINT_PREFIX + r"(?:query|key)_layernorm\.weight", Axis.create_identity(head_dim)),
            Keep(CHECKPOINT_PREFIX + r"rotary_emb\.\w+"),
        ),
        built=(
            Built(MODULE_PREFIX + "query_key_value", "output_size", 3 * channels.before, 3 * channels.after),
            Built(MODULE_PREFIX + "g_proj", "output_size", channels.before, channels.after),
            Built(MODULE_PREFIX + "dense", "input_size", channels.before, channels.after),
        ),
        install=install_patches,
    )


def pad_mla_heads(remedy: Remedy, config: Any) -> Change:
    def to_checkpoint_pattern(pattern: str) -> str:
        return re.sub("o_proj$", "(?:o_proj|dense)", pattern.replace(MODULE_PREFIX, CHECKPOINT_PREFIX))

    change = pad_latent_heads(remedy, config)
    return replace(
        change,
        scope=CHECKPOINT_PREFIX,
        rules=tuple(replace(rule, pattern=to_checkpoint_pattern(rule.pattern)) for rule in change.rules),
        layers=set(range(config.num_hidden_layers)) - get_lightning_layers(config),
    )


def apply_lightning_block(remedy: Remedy, config: Any) -> Change:
    return Change(install=lambda: _import_layer_patches().set_kernel_block_size(remedy.after["block"]))


def _get_shared_width(config: Any) -> int:
    width = getattr(config, "moe_shared_expert_intermediate_size", config.moe_intermediate_size)
    return int(width * config.num_shared_experts)


FAMILIES = {
    "BailingMoeV2_5ForCausalLM": ModelFamily(
        {
            "grouped-norm": apply_grouped_norm,
            "lightning-block": apply_lightning_block,
            "pad-lightning-heads": pad_lightning_heads,
            "pad-latent-heads": pad_mla_heads,
            "pad-feed-forward": create_mlp_handler(),
            "pad-vocabulary": create_vocabulary_handler(),
        }
        | create_expert_handlers(
            create_experts_handler(), PatchTarget.BAILING_MLP, get_shared_width=_get_shared_width
        )
    )
}
