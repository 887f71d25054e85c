"""vLLM's attention backends, and the GPUs and models that each supports."""

from typing import Literal, NamedTuple

from shardwright.vllm_compat.tables import read_table

AttentionKind = Literal["standard attention", "MLA", "sparse MLA", "compressed sparse MLA"]

UNBOUNDED = 100_000  # the `stop` of a range that has no upper limit


class AttentionBackend(NamedTuple):
    """The conditions under which one backend runs one kind of attention."""

    name: str
    vendor: str
    kind: AttentionKind
    capabilities: range = range(UNBOUNDED)  # NVIDIA compute capabilities, as major * 10 + minor
    fp8_capabilities: range = range(UNBOUNDED)  # the same, with an FP8 KV cache
    head_sizes: range | tuple[int, ...] = range(UNBOUNDED)
    architectures: tuple[str, ...] = ("",)  # GPU architecture prefixes, for vendors other than NVIDIA


# Every value of `--attention-backend`. vLLM itself validates those without a row in ATTENTION_BACKENDS.
BACKEND_NAMES = frozenset(read_table("attention_backends"))

_STANDARD: AttentionKind = "standard attention"
_FLASHINFER_HEAD_SIZES = (64, 128, 256, 512)
_CDNA = ("gfx94", "gfx95")

# In order of preference for each vendor. Maintained by hand: vLLM probes the device for these conditions.
ATTENTION_BACKENDS = (
    AttentionBackend("FLASHINFER", "nvidia", _STANDARD, range(100, 110), head_sizes=_FLASHINFER_HEAD_SIZES),
    AttentionBackend(
        "FLASH_ATTN", "nvidia", _STANDARD, range(80, UNBOUNDED), range(90, 110), range(8, 257, 8)
    ),
    AttentionBackend("FLASHINFER", "nvidia", _STANDARD, range(80, 122), head_sizes=_FLASHINFER_HEAD_SIZES),
    AttentionBackend("TRITON_ATTN", "nvidia", _STANDARD, fp8_capabilities=range(89, UNBOUNDED)),
    AttentionBackend("FLASHINFER_MLA", "nvidia", "MLA", range(100, 110)),
    AttentionBackend("CUTLASS_MLA", "nvidia", "MLA", range(100, 110)),
    AttentionBackend("FLASH_ATTN_MLA", "nvidia", "MLA", range(90, 100), range(0)),
    AttentionBackend("FLASHMLA", "nvidia", "MLA", range(90, 110)),
    AttentionBackend("TRITON_MLA", "nvidia", "MLA", fp8_capabilities=range(89, UNBOUNDED)),
    AttentionBackend("FLASHINFER_MLA_SPARSE", "nvidia", "sparse MLA", range(100, 110)),
    AttentionBackend("FLASH_ATTN_MLA_SPARSE", "nvidia", "sparse MLA", range(90, 100), range(0)),
    AttentionBackend("FLASHMLA_SPARSE", "nvidia", "sparse MLA", range(90, 110)),
    AttentionBackend("FLASHINFER_MLA_SPARSE_SM120", "nvidia", "sparse MLA", range(120, 130)),
    AttentionBackend("FLASHMLA_SPARSE_DSV4", "nvidia", "compressed sparse MLA", range(90, 110)),
    AttentionBackend("FLASHMLA_SPARSE", "nvidia", "compressed sparse MLA", range(90, 110)),
    AttentionBackend("FLASHINFER_MLA_SPARSE_DSV4", "nvidia", "compressed sparse MLA", range(100, 130)),
    AttentionBackend("TRITON_ATTN", "amd", _STANDARD),
    AttentionBackend("ROCM_ATTN", "amd", _STANDARD),  # faster, but incompatible with KV connectors
    AttentionBackend("TRITON_MLA", "amd", "MLA"),
    AttentionBackend("ROCM_AITER_MLA_SPARSE", "amd", "sparse MLA", architectures=_CDNA),
    AttentionBackend("ROCM_FLASHMLA_SPARSE_DSV4", "amd", "compressed sparse MLA", architectures=_CDNA),
    AttentionBackend("FLASH_ATTN", "intel", _STANDARD),
    AttentionBackend("TRITON_ATTN", "intel", _STANDARD),
    AttentionBackend("TRITON_MLA", "intel", "MLA"),
    AttentionBackend("XPU_MLA_SPARSE", "intel", "sparse MLA"),
    # DeepSeek-V4 selects its own XPU backend, which `--attention-backend` can neither name nor replace.
    AttentionBackend("XPU_MLA_SPARSE", "intel", "compressed sparse MLA"),
)
