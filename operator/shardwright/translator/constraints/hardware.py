"""Constraints on the GPU product: compute capability, dtypes and attention backends.

`context.cards` holds the GPU products (models, such as T4) that the replica uses. Each `Fix` is a candidate
remedy: a vLLM flag or a plugin change that resolves the `Violation`.
"""

from collections.abc import Iterator

from shardwright.fleet.types import GPUSpec
from shardwright.model.layers import Attention, CompressedAttention
from shardwright.translator.attention_backends import (
    get_attention_backends,
    get_attention_kind,
    get_unsupported_reason,
)
from shardwright.translator.constraint import Context, Fix, Violation
from shardwright.translator.gpu_capabilities import describe_gpu, is_nvidia, supports_bfloat16
from shardwright.translator.patch import Cost
from shardwright.translator.remedies.overhead import estimate_rewrite_cost
from shardwright.vllm_compat.attention_backends import ATTENTION_BACKENDS
from shardwright.vllm_compat.version import VLLM_VERSION

_MIN_COMPUTE_CAPABILITY = 75  # vLLM is built with CUDA 13, which supports Turing and later
_BFLOAT16_ONLY_METHODS = ("mxfp4", "modelopt_mxfp8")
_FLOAT32_CAPABLE_METHODS = ("", "compressed-tensors", "torchao")
_ROTATING_KV_DTYPE_PREFIXES = ("turboquant", "octave", "ultraquant")  # rotate each head before quantizing it
_AMPERE_FLASHINFER_NOTE = (
    "FlashInfer's Ampere kernels are slower than Triton's, and return zeros for non-contiguous pages"
)


def check_compute_capability(context: Context) -> Iterator[Violation]:
    for gpu_spec in context.cards:
        if is_nvidia(gpu_spec, below=_MIN_COMPUTE_CAPABILITY):
            yield Violation(
                "old-card",
                f"vLLM {VLLM_VERSION} is built for SM {_MIN_COMPUTE_CAPABILITY} and later, "
                f"and has no kernels for {describe_gpu(gpu_spec)}",
            )


def check_dtype(context: Context) -> Iterator[Violation]:
    """The GPU, the architecture and the quantization method must all support the dtype."""
    model, dtype, method = context.model, context.dtype, context.model.quantization.method
    for gpu_spec in context.cards:
        if dtype == "bfloat16" and not supports_bfloat16(gpu_spec):
            if is_nvidia(gpu_spec):
                reason = f"bfloat16 needs SM 80 or later, and the GPU is {describe_gpu(gpu_spec)}"
            else:
                reason = f"vLLM does not support bfloat16 on {describe_gpu(gpu_spec)}"
            yield Violation("dtype", f"{reason}; use dtype auto")
    if dtype == "float16" and not model.traits.supports_float16:
        yield Violation("dtype", f"{model.architecture} overflows in float16; use bfloat16 or float32")
    if dtype == "float32" and model.uses_mla:
        yield Violation("dtype", "MLA runs only in bfloat16 or float16, not float32")
    if method in _BFLOAT16_ONLY_METHODS and dtype != "bfloat16":
        yield Violation("dtype", f"{method} weights run only in bfloat16, not {dtype}")
    elif method not in _FLOAT32_CAPABLE_METHODS and dtype == "float32":
        yield Violation("dtype", f"{method} weights run only in bfloat16 or float16, not float32")


def check_kv_cache_dtype(context: Context) -> Iterator[Violation]:
    """A quantized KV cache needs a backend that supports it.

    A dtype that rotates each head before quantizing it also needs rotary embeddings on all of `head_dim`.
    """
    model, kv_dtype = context.model, context.kv_cache_dtype
    if model.get_sublayers(CompressedAttention) and kv_dtype != "auto" and not kv_dtype.startswith("fp8"):
        yield Violation(
            "kv-cache-dtype", f"{model.architecture} supports only an FP8 KV cache, not {kv_dtype}"
        )
    if kv_dtype.startswith(_ROTATING_KV_DTYPE_PREFIXES):
        for attention in model.get_sublayers(Attention):
            if 0 < attention.rotary.dimensions < attention.head_dim:
                yield Violation(
                    "rotating-kv-cache",
                    f"{kv_dtype} rotates whole heads, but only {attention.rotary.dimensions} of "
                    f"{attention.head_dim} dimensions are rotary (partial_rotary_factor < 1), which degrades "
                    "accuracy; use fp8",
                )
    for gpu_spec in context.cards:
        if not _is_kv_cache_dtype_supported(context, gpu_spec):
            origin = "" if context.is_kv_cache_dtype_fixed else " (set by the checkpoint)"
            yield Violation(
                "kv-cache-dtype",
                f"no attention backend supports KV cache dtype {kv_dtype}{origin} for this model "
                f"on {describe_gpu(gpu_spec)}",
                () if context.is_kv_cache_dtype_fixed else (_build_unquantized_cache_fix(context),),
            )


def check_attention_backend(context: Context) -> Iterator[Violation]:
    """Sparse MLA needs some backend for the GPU, and a backend that the user chose must support the model."""
    model = context.model
    for gpu_spec in context.cards:
        if model.uses_sparse_attention and not get_attention_backends(model, gpu_spec):
            yield Violation(
                "sparse-mla",
                f"{get_attention_kind(model)} does not run on {describe_gpu(gpu_spec)}; it has kernels for "
                "NVIDIA SM 90, 100 and 120, AMD Instinct MI300 and later, and Intel",
            )
        elif context.attention_backend and (reason := _explain_unsupported_backend(context, gpu_spec)):
            supported = get_attention_backends(model, gpu_spec, context.dtype, context.kv_cache_dtype)
            advice = f"; use {supported[0]}" if supported else ""
            yield Violation("attention-backend", f"{context.attention_backend} {reason}{advice}")


def _is_kv_cache_dtype_supported(context: Context, gpu_spec: GPUSpec) -> bool:
    model, kv_dtype = context.model, context.kv_cache_dtype
    if kv_dtype.startswith(("nvfp4", "mxfp4")):
        return is_nvidia(gpu_spec, 100)
    if kv_dtype.endswith("_ds_mla") and not model.uses_sparse_attention:
        return False
    if kv_dtype.startswith(_ROTATING_KV_DTYPE_PREFIXES):
        return not model.uses_mla
    if not kv_dtype.startswith("fp8") or not get_attention_backends(model, gpu_spec, context.dtype):
        return True  # another constraint reports a GPU that has no backend at all
    return bool(get_attention_backends(model, gpu_spec, context.dtype, kv_dtype))


def _build_unquantized_cache_fix(context: Context) -> Fix:
    dtype = "bfloat16" if context.dtype == "float32" else context.dtype

    def set_kv_cache_dtype(context: Context) -> Context:
        return context._replace(kv_cache_dtype=dtype)

    def estimate_cost(context: Context) -> Cost:
        cost = estimate_rewrite_cost(context, set_kv_cache_dtype(context))
        return cost.model_copy(update={"reason": "the KV cache is twice as large"})

    summary, args = f"store the KV cache in {dtype}", ("--kv-cache-dtype", dtype)
    return Fix("unquantized-cache", "flag", summary, set_kv_cache_dtype, estimate_cost, args)


def _explain_unsupported_backend(context: Context, gpu_spec: GPUSpec) -> str | None:
    """Return why `context.attention_backend` fails, or None if it works or is not in ATTENTION_BACKENDS."""
    kind = get_attention_kind(context.model)
    entries = [backend for backend in ATTENTION_BACKENDS if backend.name == context.attention_backend]
    # The entry that matches best comes last, and supplies the reason.
    entries.sort(key=lambda backend: (backend.vendor == gpu_spec.vendor, backend.kind == kind))
    reasons = [
        get_unsupported_reason(backend, context.model, gpu_spec, context.dtype, context.kv_cache_dtype)
        for backend in entries
    ]
    if not reasons or not all(reasons):
        return None
    if kind == "MLA" and entries[0].name.startswith("FLASHINFER") and is_nvidia(gpu_spec, 80, 90):
        return f"{reasons[-1]}; {_AMPERE_FLASHINFER_NOTE}"
    return reasons[-1]
