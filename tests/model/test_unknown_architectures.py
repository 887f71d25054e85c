"""Architectures without a layer parser of their own, and pooling models."""

import json

import pytest

import shardwright as sw
from shardwright.model.layers import MLP, RoutedExperts
from tests.model.checkpoints import write_checkpoint
from tests.model.configs import DENSE, build_test_model

LONG_CONTEXT_CONFIG = DENSE | {"max_position_embeddings": 32768}


def build_model_with_architecture(architecture, **changes):
    return build_test_model(LONG_CONTEXT_CONFIG, architectures=[architecture], **changes)


def plan_engine_config(model, **request):
    return sw.plan(model, sw.parse_gpus("4090"), sw.PlanRequest.model_validate(request)).replicas[0].engine


@pytest.mark.parametrize(
    ("architecture", "pipeline", "status"),
    [
        ("NemotronH_Nano_Omni_Reasoning_V3", 1, "native"),
        ("NemotronH_Nano_Omni_Reasoning_V3", 2, "refused"),
        ("BertModel", 2, "refused"),
        ("GPT2LMHeadModel", 2, "native"),
        ("TarsierForConditionalGeneration", 1, "refused"),
        ("PersimmonForCausalLM", 1, "native"),
    ],
)
def test_check_follows_vllm_registry_for_unknown_architecture(architecture, pipeline, status):
    assert (
        sw.check(build_model_with_architecture(architecture), sw.Layout(pipeline=pipeline), "H100").status
        == status
    )


@pytest.mark.parametrize(
    ("architecture", "changes", "is_encoder"),
    [
        ("ModernBertModel", {}, True),
        ("Gemma3TextModel", {"use_bidirectional_attention": True}, True),
        ("Qwen3ForSequenceClassification", {"is_causal": False}, True),
        ("Qwen3ForSequenceClassification", {}, False),
        ("PaliGemmaForConditionalGeneration", {"use_bidirectional_attention": True}, False),
    ],
)
def test_plan_batches_whole_context_for_encoder(architecture, changes, is_encoder):
    model = build_model_with_architecture(architecture, **changes)
    default, longer = plan_engine_config(model), plan_engine_config(model, workload={"maxContext": 20_000})
    assert (default.max_context, default.max_num_batched_tokens) == (
        (8192, 8192) if is_encoder else (32768, 2048)
    )
    assert longer.max_num_batched_tokens == (20_000 if is_encoder else 2048)


@pytest.mark.parametrize(
    ("position_embedding_type", "files", "max_context"),
    [
        ("rope", {"sentence_bert_config.json": {"max_seq_length": 256}}, 256),
        ("rope", {"sentence_bert_config.json": {"max_seq_length": 256.0}}, 256),
        ("absolute", {"sentence_bert_config.json": {"max_seq_length": None}}, 514),
        ("absolute", {"tokenizer_config.json": {"model_max_length": 512}}, 512),
        ("absolute", {"tokenizer_config.json": {"model_max_length": 10**30}}, 514),
        ("rope", {"tokenizer_config.json": {"model_max_length": 512}}, 514),
    ],
)
def test_load_model_limits_max_context_by_sentence_transformers_files(
    tmp_path, position_embedding_type, files, max_context
):
    roberta = {"architectures": ["RobertaModel"], "max_position_embeddings": 514}
    write_checkpoint(tmp_path, DENSE | roberta | {"position_embedding_type": position_embedding_type})
    for name, values in files.items():
        (tmp_path / name).write_text(json.dumps(values))
    assert plan_engine_config(sw.load_model(tmp_path)).max_context == max_context


@pytest.mark.parametrize(
    ("pooling", "max_num_batched_tokens"),
    [
        ({"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}, 2048),
        ({"pooling_mode": "lasttoken"}, 2048),
        ({"pooling_mode_mean_tokens": True}, 8192),
        ({"pooling_mode": "cls"}, 8192),
    ],
)
def test_plan_uses_chunked_prefill_only_with_last_token_pooling(tmp_path, pooling, max_num_batched_tokens):
    (write_checkpoint(tmp_path, LONG_CONTEXT_CONFIG) / "sentence_bert_config.json").write_text(
        '{"max_seq_length": 16384}'
    )
    write_checkpoint(tmp_path / "1_Pooling", pooling)
    engine = plan_engine_config(sw.load_model(tmp_path))
    assert (engine.max_num_batched_tokens, engine.max_context) == (
        max_num_batched_tokens,
        16384 if max_num_batched_tokens == 2048 else 8192,
    )


def test_load_model_rejects_non_numeric_max_seq_length(tmp_path):
    (write_checkpoint(tmp_path, DENSE) / "sentence_bert_config.json").write_text('{"max_seq_length": "256"}')
    with pytest.raises(sw.InputError, match=r"sentence_bert_config\.json: max_seq_length must be a number"):
        sw.load_model(tmp_path)


def test_build_model_accepts_sizes_listed_by_layer_or_modality():
    by_layer = build_model_with_architecture(
        "NovelForCausalLM", num_hidden_layers=3, intermediate_size=[64, 128, 64]
    )
    assert [
        sublayer.width
        for layer in by_layer.layers
        for sublayer in layer.sublayers
        if isinstance(sublayer, MLP)
    ] == [
        64,
        128,
        64,
    ]
    lists = {"moe_num_experts": [8, 4], "moe_intermediate_size": [256, 64], "num_experts_per_token": 2}
    by_modality = build_model_with_architecture("NovelForCausalLM", num_hidden_layers=3, **lists)
    assert {sublayer[:3] for sublayer in by_modality.sublayers if isinstance(sublayer, RoutedExperts)} == {
        (8, 2, 256)
    }


@pytest.mark.parametrize(("architecture", "status"), [("BertModel", "refused"), ("OPTForCausalLM", "native")])
def test_check_requires_divisible_embeddings_for_encoder(architecture, status):
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "vocab_size": 30522}
    model = build_model_with_architecture(
        architecture, num_attention_heads=12, num_key_value_heads=12, **sizes
    )
    assert sw.check(model, sw.Layout(tensor=3), "H100").status == status


def test_build_model_rejects_encoder_decoder():
    with pytest.raises(sw.InputError, match="T5ForConditionalGeneration is an encoder-decoder model"):
        build_test_model(
            {"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True, "d_model": 512}
        )
