"""A patch that cannot be applied exactly to a hybrid or MLA model aborts engine startup."""

from types import SimpleNamespace

import pytest

from shardwright.plugin.errors import PluginError
from shardwright.plugin.patch_loader import resolve_patch
from tests.engine.exactness import make_patch, make_remedy
from tests.engine.fork_server import EngineFailure
from tests.plugin.hybrid.configs import TINY_CONFIGS

GROUPED = [
    ("Qwen3NextForCausalLM", "pad-delta-heads", {"key_heads": 5, "value_heads": 15}),
    ("NemotronHForCausalLM", "pad-mamba-heads", {"groups": 5, "heads": 15}),
    ("DeepseekV4ForCausalLM", "pad-latent-heads", {"groups": 5, "heads": 10}),
]
LATENT = ("DeepseekV3ForCausalLM", "pad-latent-heads", {"heads": 5})


def resolve_remedy(architecture, name, before, after):
    return resolve_patch(
        make_patch(architecture, 3, make_remedy(name, before, after)),
        SimpleNamespace(**TINY_CONFIGS[architecture]),
    )


def scale_sizes(sizes, factor):
    return {name: size * factor for name, size in sizes.items()}


@pytest.mark.parametrize(("architecture", "name", "before"), GROUPED)
def test_resolve_patch_rejects_changed_group_size(architecture, name, before):
    with pytest.raises(PluginError, match=r"only append whole groups.* would become 24 in 6"):
        resolve_remedy(architecture, name, before, dict(zip(before, (6, 24), strict=True)))


@pytest.mark.parametrize(("architecture", "name", "before"), [*GROUPED, LATENT])
def test_resolve_patch_rejects_sizes_of_another_model(architecture, name, before):
    with pytest.raises(PluginError, match="plan again for this model"):
        resolve_remedy(architecture, name, scale_sizes(before, 2), scale_sizes(before, 3))


@pytest.mark.engine
@pytest.mark.parametrize(
    ("case", "module"),
    list(zip([*GROUPED, LATENT], ["linear_attn", "mixer", "attn", "self_attn"], strict=True)),
)
def test_padder_rejects_unknown_attention_tensor(engines, case, module):
    resolved_patch = resolve_remedy(*case, scale_sizes(case[2], 3))

    def load_unknown_tensor():
        import torch

        from shardwright.plugin.weights.transform import WeightPadder

        WeightPadder(resolved_patch).pad_weight(f"model.layers.0.{module}.head_gains", torch.ones(5))

    with pytest.raises(EngineFailure, match="unknown tensor"):
        engines.call_in_fork(load_unknown_tensor)


@pytest.mark.engine
def test_mla_padding_disables_query_sharding(engines):
    [(_, change)] = resolve_remedy(*LATENT, {"heads": 6}).changes

    def get_setting_before_and_after():
        from vllm.config import AttentionConfig

        attention = AttentionConfig()
        default = attention.sparse_mla_shard_q
        change.configure(SimpleNamespace(attention_config=attention))
        return default, attention.sparse_mla_shard_q

    assert engines.call_in_fork(get_setting_before_and_after) == (True, False)
