"""Tiny multimodal encoder configs that three ranks cannot shard, and functions that encode an image."""

from tests.engine import runner

TEXT_HIDDEN_SIZE = 320
SIGLIP = {
    "hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 2, "num_hidden_layers": 1,
    "image_size": 16, "patch_size": 4, "vision_use_head": False,
}  # fmt: skip
GEMMA4 = {
    "hidden_size": 64, "intermediate_size": 80, "num_attention_heads": 2, "num_key_value_heads": 2,
    "head_dim": 32, "num_hidden_layers": 1, "patch_size": 4, "position_embedding_size": 16,
}  # fmt: skip
LLAMA4 = SIGLIP | {
    "intermediate_size": 256, "projector_input_dim": 80, "projector_output_dim": 80, "vision_output_dim": 80,
}  # fmt: skip
PIXTRAL = SIGLIP | {"model_type": "pixtral", "head_dim": 32, "hidden_act": "silu"}
PATCHES = {"depth": 1, "num_heads": 2, "patch_size": 4}
QWEN2 = PATCHES | {"embed_dim": 64, "hidden_size": TEXT_HIDDEN_SIZE}
GLM4 = PATCHES | {
    "hidden_size": 64,
    "intermediate_size": 80,
    "out_hidden_size": TEXT_HIDDEN_SIZE,
    "image_size": 16,
}
QWEN2_5 = GLM4 | {"fullatt_block_indexes": [0], "window_size": 16}
QWEN3 = GLM4 | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
GLM4_TEXT = {
    "use_qk_norm": False,
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5,
    }
}  # fmt: skip
OMNI_AUDIO = {
    "d_model": 64, "encoder_attention_heads": 2, "encoder_ffn_dim": 80, "encoder_layers": 1,
    "output_dim": TEXT_HIDDEN_SIZE,
}  # fmt: skip


def skip_processors():
    """Make the engine accept only tokens, so that it builds and loads the encoders without a processor."""
    from vllm.config import ModelConfig

    ModelConfig.supports_multimodal_inputs = property(lambda self: False)


def compute_logprobs_and_features(llm, **image):
    """Return the logprobs followed by the image features, in one format for one comparison."""
    import torch
    from vllm.forward_context import set_forward_context

    def encode_image(model):
        with torch.inference_mode(), set_forward_context(None, llm.llm_engine.vllm_config):
            return model.embed_multimodal(**image)[0]

    features = llm.apply_model(encode_image)[0]
    return runner.compute_logprobs(llm) + [dict(enumerate(row)) for row in features.tolist()]


def make_pixels(*shape):
    import torch

    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def run_gemma3(llm):
    import torch

    return compute_logprobs_and_features(
        llm, pixel_values=make_pixels(1, 3, 16, 16), num_patches=torch.tensor([1])
    )


def run_llama4(llm):
    import torch

    tiles = {"patches_per_image": torch.tensor([1]), "aspect_ratios": torch.tensor([[1, 1]])}
    return compute_logprobs_and_features(llm, pixel_values=make_pixels(1, 3, 16, 16), **tiles)


def run_mistral3(llm):
    return compute_logprobs_and_features(llm, pixel_values=make_pixels(1, 3, 16, 16))


def run_pixtral(llm):
    return compute_logprobs_and_features(llm, images=make_pixels(1, 3, 16, 16))


def run_qwen(llm):
    import torch

    return compute_logprobs_and_features(
        llm, pixel_values=make_pixels(16, 3 * 2 * 4 * 4), image_grid_thw=torch.tensor([[1, 4, 4]])
    )
