"""The weights, KV cache and recurrent state of one rank."""

import pytest

import shardwright as sw
from shardwright.translator.patch import Mitigations
from shardwright.translator.sharding.weights import get_default_layer_partition
from tests.model.configs import AWQ, BLOCK_FP8, DELTA, DENSE, MLA, MOE, SINKS, build_test_model

pytestmark = pytest.mark.usefixtures("all_remedies_verified")

HIDDEN_SIZE, HEAD_DIM, INTERMEDIATE_SIZE, VOCAB_SIZE = 1024, 128, 4096, 8192


def check_layout(model, gpu="H100", **layout):
    return sw.check(model, sw.Layout(**layout), gpu)


def count_layer_parameters(heads, kv_heads, width):
    return HIDDEN_SIZE * (2 * HEAD_DIM * (heads + kv_heads) + 3 * width)


@pytest.mark.parametrize(
    ("tensor", "heads", "kv_heads", "width", "rows"),
    [(1, 16, 8, INTERMEDIATE_SIZE, VOCAB_SIZE), (16, 1, 1, 256, 512), (3, 6, 3, 1376, 2752)],
)
def test_shard_has_padded_slices_and_replicated_norms(tensor, heads, kv_heads, width, rows):
    verdict = check_layout(build_test_model(DENSE), tensor=tensor)
    layer = count_layer_parameters(heads, kv_heads, width) + 2 * HIDDEN_SIZE
    assert verdict.weight_bytes == 2 * (4 * layer + 2 * rows * HIDDEN_SIZE)
    assert verdict.shard.layers[0].kv_bytes_per_token == kv_heads * 2 * HEAD_DIM * 2


def test_remedy_costs_sum_to_padding_over_even_split():
    model = build_test_model(DENSE)
    padded = check_layout(model, tensor=3)
    even = sw.check(model, padded.layout, "H100", mitigations=Mitigations(policy="none"))
    extra = sum(remedy.cost.extra_bytes for remedy in padded.patch.remedies)
    assert extra == pytest.approx(padded.weight_bytes - even.weight_bytes, abs=8)
    assert padded.patch.remedies[0].cost.extra_cache_bytes_per_token == round(
        4 * (3 - 8 / 3) * 2 * HEAD_DIM * 2
    )


@pytest.mark.parametrize(
    ("quantization", "bytes_per_weight"), [(BLOCK_FP8, 1 + 4 / 128**2), (AWQ, 0.5 + 2.5 / 128)]
)
def test_quantized_weight_bytes_include_scales(quantization, bytes_per_weight):
    layer = check_layout(build_test_model(DENSE, quantization)).shard.layers[0]
    assert (
        layer.dense_bytes
        == count_layer_parameters(16, 8, INTERMEDIATE_SIZE) * bytes_per_weight + 2 * 2 * HIDDEN_SIZE
    )


def test_tied_embedding_is_counted_once_per_stage():
    shard = check_layout(build_test_model(DENSE, tie_word_embeddings=True)).shard
    vocabulary_bytes = [
        shard.get_vocabulary_bytes(is_first=is_first, is_last=is_last)
        for is_first in (True, False)
        for is_last in (True, False)
    ]
    assert vocabulary_bytes == [VOCAB_SIZE * HIDDEN_SIZE * 2] * 3 + [0]


def test_expert_shard_is_that_of_the_largest_rank():
    expert_bytes = 3 * HIDDEN_SIZE * 1536 * 2
    assert (
        check_layout(build_test_model(MOE), data=3, expert=True).shard.layers[0].expert_bytes
        == 6 * expert_bytes
    )
    assert (
        check_layout(build_test_model(MOE), tensor=2, data=2).shard.layers[0].expert_bytes
        == 16 * expert_bytes / 4
    )


def test_mxfp4_expert_alignment_depends_on_gpu():
    model = build_test_model(SINKS, intermediate_size=1088)
    sizes = [
        check_layout(model, gpu, tensor=2).shard.layers[0].expert_parameters
        for gpu in ("H100", "A100 80GB", "MI300X")
    ]
    assert [size // (8 * 3 * HIDDEN_SIZE) for size in sizes] == [576, 640, 768]


def test_kernel_padding_counts_as_memory_but_not_as_parameters():
    verdict = check_layout(build_test_model(SINKS, intermediate_size=1088, num_hidden_layers=1), tensor=2)
    (layer,), vocabulary_bytes = (
        verdict.shard.layers,
        verdict.shard.get_vocabulary_bytes(is_first=True, is_last=True),
    )
    assert layer.expert_bytes / (layer.expert_bytes - layer.kernel_padding_bytes) == pytest.approx(640 / 576)
    assert (
        verdict.weight_bytes
        == vocabulary_bytes + layer.dense_bytes + layer.expert_bytes - layer.kernel_padding_bytes
    )


def test_mla_kv_cache_is_replicated_on_every_rank():
    assert {
        check_layout(build_test_model(MLA), tensor=tp_size).shard.layers[0].kv_bytes_per_token
        for tp_size in (1, 8)
    } == {576 * 2}


def test_recurrent_layer_has_state_and_no_kv_cache():
    layer = check_layout(build_test_model(DELTA), tensor=2).shard.layers[0]
    assert (layer.kv_bytes_per_token, layer.state_bytes) == (0, (24 * 128 * 128 + 3 * 40 * 128) * 2 / 2)


@pytest.mark.parametrize(
    ("layer_count", "pp_size", "expected"), [(10, 4, (2, 3, 3, 2)), (5, 2, (3, 2)), (7, 1, (7,))]
)
def test_get_default_layer_partition_matches_vllm(layer_count, pp_size, expected):
    assert get_default_layer_partition(layer_count, pp_size) == expected


def test_shard_is_shared_between_pipeline_sizes():
    model = build_test_model(DENSE)
    assert check_layout(model, tensor=3).shard is check_layout(model, tensor=3, pipeline=2).shard
