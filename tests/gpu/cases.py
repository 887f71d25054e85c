"""The exactness cases: one for each padded model family, and one for each quantized format."""

from dataclasses import dataclass

from tests.gpu import models
from tests.plugin.test_quantized import FORMATS


@dataclass(frozen=True)
class ExactnessCase:
    name: str
    config: dict
    format_name: str | None = None
    padded_tp_sizes: tuple = (3,)  # the control runs at the first
    native_tp_size: int = 2


SMALLEST_CASE = ExactnessCase("smollm2", models.SMOLLM2_135M, padded_tp_sizes=(2,), native_tp_size=3)
CASES = (
    SMALLEST_CASE,
    ExactnessCase("qwen3", models.QWEN3_32B),
    ExactnessCase("qwen2-moe", models.QWEN2_57B),
    ExactnessCase("qwen3.5-moe", models.QWEN3_5_35B),
    ExactnessCase("gpt-oss", models.GPT_OSS_20B, "gpt-oss-mxfp4"),
    ExactnessCase("glm-4.7-flash", models.GLM4_7_FLASH),
    ExactnessCase("deepseek-v3", models.DEEPSEEK_V3, "fp8-block"),
    ExactnessCase("nemotron-h", models.NEMOTRON3_NANO),
    ExactnessCase("gemma4", models.GEMMA4_26B),
    ExactnessCase("minimax-m2", models.MINIMAX_M2, "fp8-block"),
    ExactnessCase("ling", models.LING2_6_FLASH, padded_tp_sizes=(3, 8)),
    ExactnessCase("llama-awq", models.LLAMA3_8B, "awq"),
    ExactnessCase("qwen2-gptq", models.QWEN2_5_7B, "gptq-4"),
    *(ExactnessCase(name, models.QWEN3_MOE, name) for name in FORMATS),
    ExactnessCase("glm4-moe", models.GLM4_5_AIR),
    ExactnessCase("llama4", models.LLAMA4_SCOUT),
    ExactnessCase("mixtral", models.MIXTRAL_8X7B),
    ExactnessCase("mistral", models.MISTRAL_NEMO),
    ExactnessCase("phi4", models.PHI4),
    ExactnessCase("olmo2", models.OLMO2_7B),
    ExactnessCase("chatglm3", models.CHATGLM3_6B),
    ExactnessCase("minicpm3", models.MINICPM3_4B),
    ExactnessCase("deepseek-v3.2", models.DEEPSEEK_V3_2, "fp8-block"),
    ExactnessCase("deepseek-v4", models.DEEPSEEK_V4_FLASH, "deepseek-v4"),
)
