"""A tiny model of each architecture in `STANDARD_ARCHITECTURES`, with all remedies listed for it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from shardwright.translator.patch import Patch
from tests.engine import runner
from tests.engine.exactness import make_patch, make_remedy
from tests.plugin import encoders, layouts

TP_SIZE = 3
TEXT = {
    "hidden_size": 320,
    "num_attention_heads": 10,
    "num_key_value_heads": 2,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "vocab_size": 200,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WITH_HEAD_DIM = TEXT | {"head_dim": 32}  # other families must not derive it from padded heads
WINDOWED = WITH_HEAD_DIM | {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 56}
MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}


def make_heads_remedy(head_dim=32, kv_heads=2, copies=2):
    """Return a remedy with copied KV heads, a padded query slot in a group, and whole padded groups."""
    before = {"heads": 10, "kv_heads": kv_heads, "head_dim": head_dim}
    return make_remedy(
        "pad-heads", before, {"heads": 18, "kv_heads": 6, "head_dim": head_dim, "kv_copies": copies}
    )


def make_width_remedy(name, before, after):
    return make_remedy(name, {"width": before}, {"width": after})


VOCABULARY = make_remedy("pad-vocabulary", {"rows": 200}, {"rows": 384})
ATTENTION = (make_heads_remedy(), VOCABULARY)
FEED_FORWARD = make_width_remedy("pad-feed-forward", 80, 96)
DENSE = (*ATTENTION, FEED_FORWARD)
EXPERTS = make_width_remedy("pad-experts", 56, 96)
WIDE_EXPERTS = make_width_remedy("pad-experts", 80, 96)
REPLICATE_ENCODER = make_remedy("replicate-towers")


@dataclass(frozen=True)
class ModelCase:
    config: dict
    patch: Patch
    variant: str = ""
    original_format: bool = True
    rewrite: Callable | None = None  # converts to a layout that Transformers does not write
    transformers_config: dict | None = None  # the config that transformers is given, if not `config`
    inspect: Callable = runner.compute_logprobs
    engine_options: dict = field(default_factory=dict)

    @property
    def name(self):
        return "-".join(filter(None, [self.patch.architecture, self.variant]))

    def write_checkpoint(self, engines, directory):
        engines.write_checkpoint(
            directory, self.transformers_config or self.config, original_format=self.original_format
        )
        if self.rewrite:
            engines.call_in_fork(self.rewrite, directory, self.config)
        (directory / "config.json").write_text(json.dumps(self.config))
        return directory


def make_config(architecture, model_type, fields):
    return {"architectures": [architecture], "model_type": model_type, **fields}


def make_case(architecture, model_type, fields, *remedies, **options):
    return ModelCase(
        make_config(architecture, model_type, fields), make_patch(architecture, TP_SIZE, *remedies), **options
    )


def make_multimodal_case(architecture, model_type, fields, encoder, *remedies, **options):
    """Compare logprobs and image features. Without `replicate-towers`, vLLM's flag replicates the encoder."""
    flag = {} if REPLICATE_ENCODER in remedies else {"mm_encoder_tp_mode": "data"}
    engine = {"setup": encoders.skip_processors, **flag}
    return make_case(
        architecture, model_type, fields, *remedies, inspect=encoder, engine_options=engine, **options
    )


def make_dense_case(architecture, model_type, fields=TEXT, **options):
    return make_case(architecture, model_type, fields, *DENSE, **options)


GLM4_MOE = WITH_HEAD_DIM | ROUTED | {
    "n_routed_experts": 4, "n_shared_experts": 2, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
    "attention_bias": True, "use_qk_norm": True,
}  # fmt: skip
SHARED = make_width_remedy("pad-shared-experts", 112, 120)  # not twice the padded experts' width
LLAMA4 = WITH_HEAD_DIM | {
    "intermediate_size": 56, "intermediate_size_mlp": 80, "num_local_experts": 4,
    "interleave_moe_layer_step": 2, "no_rope_layers": [1, 0], "attention_chunk_size": 128,
}  # fmt: skip
LLAMA4_REMEDIES = (*DENSE, EXPERTS, make_width_remedy("pad-shared-experts", 56, 72))
QWEN3_MOE = WITH_HEAD_DIM | ROUTED | {"num_experts": 4, "mlp_only_layers": [0], "norm_topk_prob": True}
GEMMA4 = WINDOWED | {"global_head_dim": 64, "hidden_size_per_layer_input": 0}
GEMMA4_MOE = GEMMA4 | {
    "attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 4,
    "top_k_experts": 2, "moe_intermediate_size": 56,
}  # fmt: skip
GEMMA4_MOE_REMEDIES = (*DENSE, make_heads_remedy(64, kv_heads=1, copies=4), EXPERTS)
GEMMA4_EDGE = GEMMA4 | {
    "num_hidden_layers": 4, "layer_types": WINDOWED["layer_types"] * 2, "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 200,
}  # fmt: skip
CHATGLM = {
    "hidden_size": 320, "num_attention_heads": 10, "multi_query_attention": True, "multi_query_group_num": 2,
    "kv_channels": 32, "ffn_hidden_size": 80, "num_layers": 2, "padded_vocab_size": 200, "add_qkv_bias": True,
    "original_rope": True, "seq_length": 512, "tie_word_embeddings": False,
}  # fmt: skip
GPT_OSS = WINDOWED | MIXTRAL | {"intermediate_size": 128}
PHIMOE = TEXT | MIXTRAL | {"attention_bias": True, "lm_head_bias": True}
MINIMAX = WITH_HEAD_DIM | MIXTRAL | {"rotary_dim": 16, "scoring_func": "sigmoid", "use_routing_bias": True}
OMNI_THINKER = {
    "text_config": TEXT | MROPE,
    "vision_config": encoders.QWEN2_5,
    "audio_config": encoders.OMNI_AUDIO,
}


def make_omni_case(architecture):
    thinker = make_config("Qwen2_5OmniThinkerForConditionalGeneration", "qwen2_5_omni_thinker", OMNI_THINKER)
    return make_multimodal_case(
        architecture, "qwen2_5_omni", {"thinker_config": thinker}, encoders.run_qwen,
        *DENSE, REPLICATE_ENCODER,
        transformers_config=thinker, rewrite=layouts.convert_to_omni,
    )  # fmt: skip


def make_chatglm_case(architecture):
    glm = make_config("GlmForCausalLM", "glm", WITH_HEAD_DIM)
    return make_dense_case(
        architecture, "chatglm", CHATGLM, transformers_config=glm, rewrite=layouts.convert_to_chatglm
    )


def make_vision_config(text, encoder):
    return {"text_config": text, "vision_config": encoder}


def make_mistral3_case(text_type, encoder, **options):
    fields = make_vision_config(WITH_HEAD_DIM | {"model_type": text_type}, encoders.PIXTRAL) | {
        "tie_word_embeddings": False
    }
    return make_multimodal_case(
        "Mistral3ForConditionalGeneration", "mistral3", fields, encoder, *DENSE, REPLICATE_ENCODER, **options
    )


QWEN2_MOE = TEXT | ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 112, "mlp_only_layers": [0]}
CASES = [
    make_dense_case("LlamaForCausalLM", "llama", TEXT | {"attention_bias": True, "mlp_bias": True}),
    make_dense_case("Qwen2ForCausalLM", "qwen2", TEXT | {"tie_word_embeddings": True}),
    make_dense_case("Qwen3ForCausalLM", "qwen3", WITH_HEAD_DIM),
    make_dense_case("MistralForCausalLM", "mistral"),
    make_dense_case(
        "MistralForCausalLM", "mistral", variant="consolidated", rewrite=layouts.convert_to_mistral
    ),
    make_dense_case("Ministral3ForCausalLM", "ministral3", WITH_HEAD_DIM),
    make_dense_case(
        "Ministral3ForCausalLM",
        "ministral3",
        WITH_HEAD_DIM,
        variant="consolidated",
        rewrite=layouts.convert_to_mistral,
    ),
    make_mistral3_case("mistral", encoders.run_mistral3),
    make_mistral3_case("ministral3", encoders.run_mistral3, variant="ministral"),
    make_mistral3_case(
        "mistral", encoders.run_pixtral, variant="consolidated", rewrite=layouts.convert_to_mistral
    ),
    make_dense_case("Phi3ForCausalLM", "phi3"),
    make_dense_case("GemmaForCausalLM", "gemma", WITH_HEAD_DIM),
    make_dense_case("Gemma2ForCausalLM", "gemma2", WINDOWED | {"attn_logit_softcapping": 0.5}),
    make_dense_case("Gemma3ForCausalLM", "gemma3_text", WINDOWED),
    make_dense_case("Glm4ForCausalLM", "glm4", WITH_HEAD_DIM),
    make_dense_case("GraniteForCausalLM", "granite", TEXT | {"attention_multiplier": 0.2}),
    make_dense_case("SeedOssForCausalLM", "seed_oss", WITH_HEAD_DIM),
    make_dense_case("SmolLM3ForCausalLM", "smollm3", TEXT | {"no_rope_layers": [1, 0]}),
    make_dense_case("Starcoder2ForCausalLM", "starcoder2", TEXT | {"sliding_window": 8}),
    make_dense_case("Olmo2ForCausalLM", "olmo2", TEXT | {"rms_norm_eps": 0.1}),  # exposes a wrong epsilon
    make_dense_case("Olmo3ForCausalLM", "olmo3", WINDOWED),
    make_dense_case("ArceeForCausalLM", "arcee"),
    make_dense_case("CohereForCausalLM", "cohere", TEXT | {"use_qk_norm": True, "logit_scale": 1.0}),
    make_dense_case("Cohere2ForCausalLM", "cohere2", WINDOWED | {"logit_scale": 1.0}),
    make_dense_case("Ernie4_5ForCausalLM", "ernie4_5", WITH_HEAD_DIM),
    make_dense_case("GlmForCausalLM", "glm", WITH_HEAD_DIM),
    make_chatglm_case("ChatGLMModel"),
    make_chatglm_case("ChatGLMForConditionalGeneration"),
    make_case("MixtralForCausalLM", "mixtral", TEXT | MIXTRAL, *ATTENTION, WIDE_EXPERTS),
    make_case(
        "PhiMoEForCausalLM",
        "phimoe",
        PHIMOE,
        *ATTENTION,
        WIDE_EXPERTS,
        transformers_config=make_config("PhimoeForCausalLM", "phimoe", PHIMOE),
    ),
    make_case("MiniMaxM2ForCausalLM", "minimax_m2", MINIMAX, *ATTENTION, WIDE_EXPERTS),
    make_case(
        "GptOssForCausalLM", "gpt_oss", GPT_OSS, *ATTENTION, make_width_remedy("pad-experts", 128, 192)
    ),
    make_case("Qwen2MoeForCausalLM", "qwen2_moe", QWEN2_MOE, *DENSE, EXPERTS, SHARED),
    make_case("Qwen3MoeForCausalLM", "qwen3_moe", QWEN3_MOE, *DENSE, EXPERTS),
    make_case(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        QWEN3_MOE,
        *DENSE,
        EXPERTS,
        variant="stacked",
        original_format=False,
    ),
    make_case("Glm4MoeForCausalLM", "glm4_moe", GLM4_MOE, *DENSE, EXPERTS, SHARED),
    make_case(
        "Glm4MoeForCausalLM",
        "glm4_moe",
        GLM4_MOE,
        *DENSE,
        SHARED,
        variant="expert-parallel",
        engine_options={"enable_expert_parallel": True},
    ),
    make_case("Llama4ForCausalLM", "llama4_text", LLAMA4, *LLAMA4_REMEDIES),
    make_case("Gemma4ForCausalLM", "gemma4_text", GEMMA4_MOE, *GEMMA4_MOE_REMEDIES),
    make_case(
        "Gemma4ForCausalLM",
        "gemma4_text",
        GEMMA4_EDGE,
        *DENSE,
        make_heads_remedy(64),
        make_width_remedy("pad-feed-forward", 160, 168),
        variant="per-layer-inputs",
    ),
    make_multimodal_case(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        make_vision_config(WINDOWED, encoders.SIGLIP) | {"mm_tokens_per_image": 4},
        encoders.run_gemma3,
        *DENSE,
        REPLICATE_ENCODER,
        rewrite=layouts.convert_to_published_gemma3,
    ),
    make_multimodal_case(  # vLLM always replicates this encoder
        "Gemma4ForConditionalGeneration",
        "gemma4",
        make_vision_config(GEMMA4_MOE, encoders.GEMMA4),
        runner.compute_logprobs,
        *GEMMA4_MOE_REMEDIES,
    ),
    make_multimodal_case(
        "Llama4ForConditionalGeneration",
        "llama4",
        make_vision_config(LLAMA4, encoders.LLAMA4),
        encoders.run_llama4,
        *LLAMA4_REMEDIES,
        REPLICATE_ENCODER,
    ),
    make_multimodal_case(
        "Qwen2VLForConditionalGeneration",
        "qwen2_vl",
        make_vision_config(TEXT | MROPE, encoders.QWEN2),
        encoders.run_qwen,
        *DENSE,
    ),
    make_multimodal_case(
        "Qwen2_5_VLForConditionalGeneration",
        "qwen2_5_vl",
        make_vision_config(TEXT | MROPE, encoders.QWEN2_5),
        encoders.run_qwen,
        *DENSE,
    ),
    make_multimodal_case(
        "Qwen3VLForConditionalGeneration",
        "qwen3_vl",
        make_vision_config(WITH_HEAD_DIM | MROPE, encoders.QWEN3),
        encoders.run_qwen,
        *DENSE,
    ),
    make_multimodal_case(
        "Qwen3VLMoeForConditionalGeneration",
        "qwen3_vl_moe",
        make_vision_config(QWEN3_MOE | MROPE, encoders.QWEN3),
        encoders.run_qwen,
        *DENSE,
        EXPERTS,
        original_format=False,
        rewrite=layouts.convert_to_published_qwen3_vl,
    ),
    make_multimodal_case(
        "Glm4vMoeForConditionalGeneration",
        "glm4v_moe",
        make_vision_config(GLM4_MOE | encoders.GLM4_TEXT, encoders.GLM4),
        encoders.run_qwen,
        *DENSE,
        EXPERTS,
        SHARED,
    ),
    make_omni_case("Qwen2_5OmniForConditionalGeneration"),
    make_omni_case("Qwen2_5OmniModel"),
]
CASES_BY_NAME = {case.name: case for case in CASES}
