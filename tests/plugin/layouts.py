"""Converts a checkpoint in place to layouts that publishers use but Transformers does not write."""

import json
import re


def rewrite_tensors(directory, change, name="model.safetensors"):
    from safetensors.torch import load_file, save_file

    tensors = change(load_file(directory / "model.safetensors"))
    (directory / "model.safetensors").unlink()
    save_file(
        {key: tensor.contiguous() for key, tensor in tensors.items()}, directory / name, {"format": "pt"}
    )


def rename_tensors(tensors, names):
    pattern = re.compile("|".join(map(re.escape, names)))
    return {pattern.sub(lambda match: names[match[0]], key): tensor for key, tensor in tensors.items()}


MISTRAL_NAMES = {
    "model.embed_tokens": "tok_embeddings", "lm_head": "output", "language_model.": "", "model.": "",
    "self_attn": "attention", "q_proj": "wq", "k_proj": "wk", "v_proj": "wv", "o_proj": "wo",
    "mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3",
    "input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm",
    "vision_tower": "vision_encoder", "multi_modal_projector.norm": "pre_mm_projector_norm",
    "multi_modal_projector.patch_merger": "patch_merger",
    "multi_modal_projector.linear_1": "vision_language_adapter.w_in",
    "multi_modal_projector.linear_2": "vision_language_adapter.w_out",
}  # fmt: skip


def convert_to_mistral(directory, config):
    rewrite_tensors(
        directory, lambda tensors: rename_tensors(tensors, MISTRAL_NAMES), "consolidated.safetensors"
    )
    text = config.get("text_config", config)
    parameters = {
        "dim": text["hidden_size"],
        "n_layers": text["num_hidden_layers"],
        "n_heads": text["num_attention_heads"],
        "n_kv_heads": text["num_key_value_heads"],
        "head_dim": text["hidden_size"] // text["num_attention_heads"],
        "hidden_dim": text["intermediate_size"],
        "vocab_size": text["vocab_size"],
        "max_position_embeddings": text["max_position_embeddings"],
        "norm_eps": 1e-5,
        "rope_theta": 1e4,
        "llama_4_scaling": {"original_max_position_embeddings": 8, "beta": 0.1},
    }
    if "vision_config" in config:
        parameters["vision_encoder"] = config["vision_config"] | {
            "num_channels": 3, "rope_theta": 1e4, "image_token_id": 10, "adapter_bias": False,
            "spatial_merge_size": 2,
            "add_pre_mm_projector_layer_norm": True, "mm_projector_id": "patch_merge",
        }  # fmt: skip
    (directory / "params.json").write_text(json.dumps(parameters))


def convert_to_chatglm(directory, config):
    import torch

    names = {
        "model.embed_tokens": "transformer.embedding.word_embeddings", "lm_head": "transformer.output_layer",
        "model.norm": "transformer.encoder.final_layernorm", "model.layers": "transformer.encoder.layers",
        "self_attn.q_proj": "self_attention.query_key_value", "self_attn.o_proj": "self_attention.dense",
        "gate_up_proj": "dense_h_to_4h", "down_proj": "dense_4h_to_h",
    }  # fmt: skip

    def fuse_qkv(tensors):
        for query in [key for key in tensors if "q_proj" in key]:
            tensors[query] = torch.cat(
                [tensors.pop(query.replace("q_proj", f"{part}_proj")) for part in "qkv"]
            )
        return rename_tensors(tensors, names)

    rewrite_tensors(directory, fuse_qkv)


def convert_to_published_gemma3(directory, config):
    rewrite_tensors(
        directory, lambda tensors: rename_tensors(tensors, {"vision_tower.": "vision_tower.vision_model."})
    )


def convert_to_published_qwen3_vl(directory, config):
    def transpose_experts(tensors):
        return {key: tensor.mT if ".experts." in key else tensor for key, tensor in tensors.items()}

    rewrite_tensors(directory, transpose_experts)


def convert_to_omni(directory, config):
    """Nest the model under `thinker`, beside a talker with the same layer names that must not be padded."""

    def add_prefixes(tensors):
        query = "model.layers.0.self_attn.q_proj.weight"
        return {f"thinker.{key}": tensor for key, tensor in tensors.items()} | {
            f"talker.{query}": tensors[query][:7].clone()
        }

    rewrite_tensors(directory, add_prefixes)
