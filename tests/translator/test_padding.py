"""The sizes that the padding remedies choose, and the reapplication of a stored patch."""

from math import ceil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwright as sw
from shardwright.fleet.catalog.catalog import get_gpu_spec
from shardwright.translator.checker import apply_patch
from shardwright.translator.patch import Mitigations
from shardwright.translator.remedies.head_shapes import KVHeadGrouping, find_padded_head_shapes
from tests.model import configs
from tests.model.configs import BLOCK_FP8, DENSE, MLA, build_test_model

UNLIMITED_OVERHEAD = Mitigations(max_overhead_percent=10_000)
MISTRAL = DENSE | {"architectures": ["MistralForCausalLM"]}  # Llama's heads must divide its hidden size
CONFIG_KEYS = {
    "pad-heads": {"heads": "num_attention_heads", "kv_heads": "num_key_value_heads"},
    "pad-latent-heads": {"heads": "num_attention_heads", "groups": "o_groups"},
    "pad-delta-heads": {"key_heads": "linear_num_key_heads", "value_heads": "linear_num_value_heads"},
    "pad-mamba-heads": {"heads": "mamba_num_heads", "groups": "n_groups"},
    "pad-feed-forward": {"width": "intermediate_size"},
    "pad-experts": {"width": "moe_intermediate_size"},
    "pad-shared-experts": {"width": "shared_expert_intermediate_size"},
    "pad-vocabulary": {"rows": "vocab_size"},
}


def get_remedies(model, tensor, gpu="H100"):
    return sw.check(model, sw.Layout(tensor=tensor), gpu, mitigations=UNLIMITED_OVERHEAD).patch.remedies


@given(st.integers(1, 16), st.integers(1, 16), st.integers(2, 16), st.sampled_from([1, 2]), st.booleans())
def test_find_padded_head_shapes_holds_all_queries_and_is_shardable(
    kv_heads, group, tensor, alignment, replicates_kv_heads
):
    (shape,) = find_padded_head_shapes(
        kv_heads * group, (KVHeadGrouping(kv_heads, alignment),), (tensor,), replicates_kv_heads
    )
    padded_group_size = shape.heads // shape.kv_heads
    assert shape.heads % shape.kv_heads == shape.heads % (tensor * alignment) == 0
    assert shape.kv_heads % tensor == 0 or (replicates_kv_heads and tensor % shape.kv_heads == 0)
    assert shape.kv_copies * padded_group_size >= group
    assert shape.kv_copies * kv_heads <= shape.kv_heads
    assert padded_group_size == group or padded_group_size % alignment == group % alignment == 0, (
        "a quantization group was split"
    )
    if alignment == 1:
        assert shape.heads <= ceil(kv_heads / tensor) * tensor * group, "worse than appending whole groups"


@pytest.mark.parametrize(
    ("heads", "kv_heads", "tensor", "shape"),
    [
        (64, 8, 3, (72, 9, 1)),  # whole groups
        (28, 4, 8, (32, 4, 1)),  # one more query in each group; vLLM copies the KV heads
        (16, 2, 5, (20, 5, 2)),  # two copies of each KV head, with half of its queries
        (64, 2, 6, (66, 2, 1)),
        (64, 1, 3, (66, 6, 6)),  # 22 queries for one KV head would not fill the kernel's tiles
    ],
)
def test_find_padded_head_shapes_chooses_cheapest_shape(heads, kv_heads, tensor, shape):
    assert find_padded_head_shapes(heads, (KVHeadGrouping(kv_heads),), (tensor,), True) == (shape,)


@pytest.mark.parametrize("quantization", [None, BLOCK_FP8, configs.AWQ, configs.NVFP4, configs.INT4])
@pytest.mark.parametrize(
    "config", [MISTRAL, MISTRAL | {"head_dim": 64}, configs.MOE, configs.DELTA, configs.MAMBA]
)
def test_padded_config_is_native_with_equal_weight_bytes(all_remedies_verified, config, quantization):
    if quantization == BLOCK_FP8 and config in (
        configs.DELTA,
        configs.MAMBA,
    ):  # as in the published checkpoints
        unquantized_modules = [
            f"model.layers.{index}.{module}"
            for index in range(4)
            for module in ("linear_attn.in_proj_ba", "mixer.in_proj")
        ]
        quantization = quantization | {"modules_to_not_convert": unquantized_modules}
    for tensor in (3, 5, 6, 7, 16):
        padded = sw.check(
            build_test_model(config, quantization),
            sw.Layout(tensor=tensor),
            "H100",
            mitigations=UNLIMITED_OVERHEAD,
        )
        assert padded.status != "refused", padded.findings
        sizes = {
            field: remedy.after[size]
            for remedy in padded.patch.remedies
            for size, field in CONFIG_KEYS.get(remedy.name, {}).items()
            if size in remedy.after
        }
        native = sw.check(build_test_model(config, quantization, **sizes), padded.layout, "H100")
        assert native.findings == ()
        assert native.weight_bytes == pytest.approx(padded.weight_bytes, rel=1e-3)


@pytest.mark.parametrize(
    ("quantization", "gpu", "per_rank"), [(None, "H100", 11), (BLOCK_FP8, "H100", 12), (None, "B200", 16)]
)
def test_pad_latent_heads_respects_blocks_and_kernel(all_remedies_verified, quantization, gpu, per_rank):
    heads = get_remedies(build_test_model(MLA, quantization, num_attention_heads=32), 3, gpu)[0]
    assert (heads.before, heads.after) == ({"heads": 32}, {"heads": 3 * per_rank})


def test_pad_heads_gives_all_layers_one_query_head_count(all_remedies_verified):
    gemma = DENSE | {
        "architectures": ["Gemma4ForCausalLM"],
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
    }
    sliding, full = (
        remedy for remedy in get_remedies(build_test_model(gemma), 3) if remedy.name == "pad-heads"
    )
    assert (sliding.before["kv_heads"], full.before["kv_heads"]) == (8, 2)
    assert sliding.after["heads"] == full.after["heads"]


def test_pad_feed_forward_is_one_remedy_for_mixed_quantization(all_remedies_verified):
    model = build_test_model(DENSE, configs.AWQ | {"modules_to_not_convert": ["layers.0."]})
    assert [remedy.after for remedy in get_remedies(model, 3) if remedy.name == "pad-feed-forward"] == [
        {"width": 3 * 11 * 128}
    ]


@pytest.mark.parametrize(
    ("config", "quantization", "gpu", "options", "remedy_name"),
    [
        (DENSE, None, "H100", {"tensor": 3}, "pad-vocabulary"),
        (DENSE, configs.AWQ, "H100", {"tensor": 1, "peer_tensor": 3}, "pad-heads"),
        (MLA, BLOCK_FP8, "B200", {"tensor": 3, "keep_layout": True}, "pad-shared-experts"),
        (configs.COMPRESSED, BLOCK_FP8, "H100", {"tensor": 8}, "pad-latent-heads"),
        (configs.DELTA, None, "H100", {"tensor": 1, "peer_tensor": 3}, "pad-delta-heads"),
        (configs.MAMBA, None, "H100", {"tensor": 8}, "pad-mamba-heads"),
        (configs.LIGHTNING, None, "RTX A4000", {"tensor": 3}, "pad-lightning-heads"),
        (configs.MOE, BLOCK_FP8, "A100 80GB", {"tensor": 8}, "expert-parallel"),
        (configs.MOE, BLOCK_FP8, "A100 80GB", {"tensor": 8, "keep_layout": True}, "marlin-experts"),
        (configs.VISION, None, "H100", {"tensor": 8}, "data-parallel-towers"),
    ],
)
def test_apply_patch_reproduces_the_checked_shard(
    all_remedies_verified, config, quantization, gpu, options, remedy_name
):
    model, options = build_test_model(config, quantization), dict(options)
    layout = sw.Layout(tensor=options.pop("tensor"))
    expected = sw.check(model, layout, gpu, mitigations=UNLIMITED_OVERHEAD, **options)
    assert expected.status == "mitigated"
    assert remedy_name in [remedy.name for remedy in expected.patch.remedies]

    dtypes = {"dtype": expected.shard.dtype, "kv_cache_dtype": expected.shard.kv_cache_dtype}
    restored = apply_patch(model, expected.layout, get_gpu_spec(gpu), expected.patch, **dtypes)

    assert restored.shard == expected.shard
