import pytest

from shardwright.model.builder import build_model
from shardwright.model.layers import MLP, Attention, DeltaNet, LatentAttention, Mamba2, RoutedExperts
from shardwright.model.quantization import formats
from shardwright.model.sources.files import ModelFiles
from tests.model import configs
from tests.model.configs import (
    AWQ,
    BLOCK_FP8,
    DENSE,
    GPTQ,
    MLA,
    MOE,
    NVFP4,
    build_compressed_tensors_config,
    build_test_model,
)

GEMMA3 = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "text_config": {"hidden_size": 640, "intermediate_size": 2048, "num_hidden_layers": 12},
    "vision_config": {"hidden_size": 256, "num_attention_heads": 4},
}


def get_first_sublayer_types(model):
    return [type(layer.sublayers[0]) for layer in model.layers]


def get_sublayer_formats(model, index, sublayer_type):
    sublayers = model.layers[index].sublayers
    return dict(next(sublayer for sublayer in sublayers if isinstance(sublayer, sublayer_type)).formats)


def test_build_model_applies_architecture_defaults_to_text_config():
    model = build_test_model(GEMMA3)
    attention = model.layers[0].sublayers[0]
    assert (attention.heads, attention.kv_heads, attention.head_dim) == (8, 4, 256)
    assert (model.vocab_size, model.tie_word_embeddings, model.max_context) == (262208, True, 131072)
    assert [layer.sublayers[0].sliding_window for layer in model.layers] == ([4096] * 5 + [None]) * 2
    assert [encoder.heads for encoder in model.encoders] == [4]


def test_build_model_ignores_disabled_sliding_window():
    qwen = DENSE | {"architectures": ["Qwen2ForCausalLM"], "sliding_window": 512, "max_window_layers": 2}
    assert {layer.sublayers[0].sliding_window for layer in build_test_model(qwen).layers} == {None}
    windows = [
        layer.sublayers[0].sliding_window for layer in build_test_model(qwen, use_sliding_window=True).layers
    ]
    assert windows == [None, None, 512, 512]


def test_build_model_deduplicates_equal_layers():
    assert get_first_sublayer_types(build_test_model(configs.DELTA)) == [DeltaNet] * 3 + [Attention]
    assert get_first_sublayer_types(build_test_model(configs.MAMBA)) == [Mamba2, MLP, Mamba2, Attention]
    deep_model = build_test_model(MLA, num_hidden_layers=60)
    assert deep_model.layer_type_counts == (1, 59)
    assert [sublayer.shared for sublayer in deep_model.get_sublayers(MLP)] == [False, True]


def test_build_model_adds_indexer_by_index_topk_pattern():
    model = build_test_model(configs.SPARSE_MLA, index_topk_pattern="FSSF")
    assert [layer.sublayers[0].index_dim for layer in model.layers] == [128, 0, 0, 128]
    assert {sublayer.top_k for sublayer in model.get_sublayers(LatentAttention)} == {512}


@pytest.mark.parametrize(
    ("rope", "expected_context"),
    [
        ({"rope_type": "linear", "factor": 4}, 16384),
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}, 4096),
        ({"rope_type": "llama3", "factor": 8}, 4096),
    ],
)
def test_build_model_derives_max_context_like_vllm(rope, expected_context):
    assert build_test_model(DENSE, rope_scaling=rope).max_context == expected_context


def test_build_model_falls_back_for_unknown_architecture():
    assert build_test_model(DENSE).is_known_architecture
    unknown_model = build_test_model(MOE, architectures=["NewMoeForCausalLM"])
    assert not unknown_model.is_known_architecture
    assert unknown_model.get_sublayers(RoutedExperts)[0].expert_count == 16


def test_build_model_keeps_text_defaults_and_encoder_heads_in_unknown_wrapper():
    vision = {"num_hidden_layers": 2, "hidden_size": 3200, "num_attention_heads": 25}
    wrapper = {"architectures": ["NewVisionModel"], "vision_config": vision}
    llava = build_test_model(wrapper, text_config={"model_type": "llama"})
    assert (llava.is_known_architecture, len(llava.layers), llava.hidden_size, llava.encoders[0].heads) == (
        False,
        32,
        4096,
        25,
    )
    gemma = build_test_model(
        wrapper, llm_config=GEMMA3["text_config"] | {"architectures": ["Gemma3ForCausalLM"]}
    )
    assert gemma.layers[0].sublayers[0].sliding_window == 4096


@pytest.mark.parametrize(
    "quantization",
    [
        BLOCK_FP8 | {"modules_to_not_convert": ["model.layers.1.mlp.down_proj"]},
        AWQ | {"modules_to_not_convert": ["1.mlp.down"]},
        GPTQ | {"dynamic": {r"-:.*\.1\.mlp\.down_proj": {}}},
        NVFP4 | {"ignore": ["*.1.mlp.down*"]},
        NVFP4 | {"ignore": ["model.layers.1.mlp.down*"]},
        configs.INT4 | {"ignore": [r"re:(?!.*\.0\.).*down_proj"]},
        configs.INT4 | {"ignore": ["re:(.*)*never", "model.layers.1.mlp.down_proj"]},
        configs.INT4 | {"ignore": [r"re:.*\.1\.mlp\.down_proj$"]},
    ],
)
def test_build_model_leaves_only_ignored_modules_unquantized(quantization):
    model = build_test_model(DENSE, quantization)
    assert set(get_sublayer_formats(model, 0, MLP)) == {"gate_proj", "up_proj", "down_proj"}
    assert set(get_sublayer_formats(model, 1, MLP)) == {"gate_proj", "up_proj"}


@pytest.mark.parametrize(
    ("weights", "format"),
    [
        ({"num_bits": 8, "type": "float", "strategy": "channel"}, formats.FP8_PER_CHANNEL),
        (
            {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128]},
            formats.FP8_PER_BLOCK,
        ),
        ({"num_bits": 4, "type": "float", "group_size": 16}, formats.NVFP4),
        ({"num_bits": 4, "type": "float", "group_size": 32}, formats.MXFP4),
    ],
)
def test_build_model_parses_compressed_tensors_formats(weights, format):
    assert build_test_model(DENSE, build_compressed_tensors_config(weights)).quantized_formats == {
        format._replace(activation_bits=16)
    }


def test_build_model_parses_mixed_precision_hf_quant_config():
    layers = {"model.layers.0.mlp.experts": {"quant_algo": "NVFP4"}, "lm_head": {"quant_algo": "FP8"}}
    quantization = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
    hf_quant_config = {"producer": {"name": "modelopt"}, "quantization": quantization}
    model = build_model(ModelFiles(name="m", config=MOE, quantization_config=hf_quant_config))
    assert set(get_sublayer_formats(model, 0, RoutedExperts).values()) == {formats.NVFP4}
    assert get_sublayer_formats(model, 1, RoutedExperts) == get_sublayer_formats(model, 0, Attention) == {}
    assert (model.lm_head_format, model.quantization.kv_cache_dtype) == (formats.FP8_PER_TENSOR, "fp8_e4m3")


@pytest.mark.parametrize(
    ("module_names", "expected_tied"),
    [([], False), (["model.embed_tokens"], True), (["model.embed_tokens", "language_model.lm_head"], False)],
)
def test_build_model_infers_tie_word_embeddings_from_headers(module_names, expected_tied):
    mistral3 = GEMMA3 | {"architectures": ["Mistral3ForConditionalGeneration"], "text_config": DENSE}
    mistral3["vision_config"] = DENSE | {"patch_size": 14, "image_size": 224}
    modules = dict.fromkeys(module_names, (1, 0))
    assert (
        build_model(ModelFiles(name="m", config=mistral3, modules=modules)).tie_word_embeddings
        == expected_tied
    )


@pytest.mark.parametrize(
    ("text_config", "model_type", "expected_known"), [(DENSE, "ministral3", True), (MLA, "mistral4", False)]
)
def test_build_model_marks_wrapper_known_only_with_known_text_model(text_config, model_type, expected_known):
    wrapper = {"architectures": ["Mistral3ForConditionalGeneration"], "vision_config": DENSE}
    model = build_test_model(
        wrapper | {"text_config": text_config | {"model_type": model_type, "architectures": None}}
    )
    assert (model.is_known_architecture, model.uses_mla, model.has_experts) == (
        expected_known,
        not expected_known,
        not expected_known,
    )
