"""Constraints on routed experts.

An expert's width is its intermediate size. `context.cards` holds the GPU products (models, such as T4) that
the replica uses. Each `Fix` is a candidate remedy: a vLLM flag or a plugin change that resolves the
`Violation`.
"""

from collections.abc import Iterator
from math import gcd

from shardwright.model.layers import RoutedExperts
from shardwright.translator.constraint import Context, Fix, Violation
from shardwright.translator.gpu_capabilities import is_nvidia, supports_fp8_compute
from shardwright.translator.patch import Cost
from shardwright.translator.remedies.overhead import estimate_rewrite_cost
from shardwright.translator.remedies.padding import W4A8_EXPERT_ALIGNMENT, get_padding_fixes
from shardwright.translator.sharding.alignment import get_column_alignment, is_w4a8
from shardwright.translator.sharding.weights import get_shard_count

# With expert parallelism, a step waits for the most loaded rank: 3 to 7% in public comparisons at equal TP.
_EXPERT_IMBALANCE_FACTOR = 1.05
_MIN_REFINED_GROUP_SIZE = 32  # vLLM can repeat scales on smaller blocks or groups, down to this size
_NVFP4_GATED_ALIGNMENT = 64  # FlashInfer's CUTLASS kernel cannot pad a gated expert to its scale tiles


def check_expert_parallel(context: Context) -> Iterator[Violation]:
    """Expert parallelism needs at least one expert per rank. The rank count need not divide the experts."""
    model, layout = context.model, context.layout
    if layout.expert and not model.has_experts:
        yield Violation("expert-parallel", "expert parallelism needs an MoE model, and this model is dense")
    ep_size = layout.tensor * layout.data
    for experts in model.get_sublayers(RoutedExperts):
        count = experts.expert_count
        if layout.expert and ep_size > count:
            yield Violation("expert-parallel", f"{count} experts cannot be distributed over {ep_size} ranks")
        elif model.traits.limits_tp_to_expert_count and layout.tensor > count:
            message = f"{model.architecture} does not support TP {layout.tensor} with only {count} experts"
            yield Violation("expert-parallel", message)


def check_expert_width(context: Context) -> Iterator[Violation]:
    """Without expert parallelism, each expert is sharded over all TP x DP ranks."""
    model, layout = context.model, context.layout
    for experts in model.get_sublayers(RoutedExperts):
        if model.traits.world_size_must_divide_expert_width and experts.width % layout.ranks:
            message = (
                f"{model.architecture} needs its expert width {experts.width} to be divisible by "
                f"all {layout.ranks} ranks"
            )
            yield Violation("expert-width", message, get_padding_fixes(context, experts))
        elif experts.width % get_shard_count(experts, context):
            sizes = f"TP {layout.tensor}" + (f" x DP {layout.data}" if layout.data > 1 else "")
            fixes = (*_get_expert_parallel_fixes(context, experts), *get_padding_fixes(context, experts))
            yield Violation(
                "expert-width", f"the expert width {experts.width} is not divisible by {sizes}", fixes
            )


def check_expert_blocks(context: Context) -> Iterator[Violation]:
    """A shard of a quantized expert must consist of whole quantization blocks or groups.

    The exception is a format that vLLM can refine: split into smaller blocks that repeat the same scale.
    """
    for experts in context.model.get_sublayers(RoutedExperts):
        width, shard_count = experts.width, get_shard_count(experts, context)
        if width % shard_count or not (unit := _find_violated_alignment(context, experts, shard_count)):
            continue
        shard_width = f"{width} / {shard_count} = {width // shard_count}" if shard_count > 1 else width
        fixes = get_padding_fixes(context, experts) if width % (experts.format.group_size or 1) == 0 else ()
        if not _find_violated_alignment(context, experts, 1):
            marlin_fixes = _get_marlin_fixes(context, experts, shard_count)
            fixes = (*_get_expert_parallel_fixes(context, experts), *marlin_fixes, *fixes)
        yield Violation("expert-blocks", f"the expert width {shard_width} is not a multiple of {unit}", fixes)


def _find_violated_alignment(context: Context, experts: RoutedExperts, shard_count: int) -> str | None:
    """Return a description of the alignment that a shard's width violates, or None."""
    weight_format, method, width = (
        experts.format,
        context.model.quantization.method,
        experts.width // shard_count,
    )
    alignment = W4A8_EXPERT_ALIGNMENT if is_w4a8(weight_format) else get_column_alignment(weight_format)
    is_gated_nvfp4 = weight_format.kind == "nvfp4" and experts.gated and weight_format.activation_bits == 4
    if is_gated_nvfp4 and any(is_nvidia(gpu_spec, 110) for gpu_spec in context.cards):
        alignment = _NVFP4_GATED_ALIGNMENT
    if width % alignment == 0 or method == "mxfp4":  # the MXFP4 loader shards by whole groups, and pads
        return None
    can_refine = (
        gcd(alignment, width, experts.latent_size or context.model.hidden_size) >= _MIN_REFINED_GROUP_SIZE
    )
    if weight_format.is_block_quantized and method == "fp8" and can_refine:
        product = next((spec.product for spec in context.cards if not supports_fp8_compute(spec)), None)
        return (
            product
            and f"the FP8 block of {alignment}, and smaller blocks need FP8 compute, which {product} lacks"
        )
    if method in ("awq", "gptq") and can_refine:
        return None
    if weight_format.is_block_quantized:
        return f"the FP8 block of {alignment}"
    return f"{alignment}, which its quantization format requires"


def _get_marlin_fixes(context: Context, experts: RoutedExperts, shard_count: int) -> tuple[Fix, ...]:
    """The Marlin backend pads each shard to whole blocks. From SM 89 on, it would not use FP8 compute."""
    weight_format, model = experts.format, context.model
    is_supported = (
        model.quantization.method == "fp8"
        and weight_format.is_block_quantized
        and weight_format.block_rows == weight_format.group_size
        and model.hidden_size % weight_format.group_size == 0
        and not experts.bias
        and all(is_nvidia(gpu_spec, below=89) for gpu_spec in context.cards)
    )
    if not is_supported:
        return ()
    (padding,) = get_padding_fixes(context, experts)
    summary = (
        f"use the Marlin kernel, which pads each expert shard to {padding.after['width'] // shard_count}"
    )
    return (Fix("marlin-experts", "flag", summary, padding.rewrite, args=("--moe-backend", "marlin")),)


def _get_expert_parallel_fixes(context: Context, experts: RoutedExperts) -> tuple[Fix, ...]:
    """Return the fix that enables expert parallelism, if the layout may change and has few enough ranks."""
    layout = context.layout
    if (
        layout.expert
        or context.is_layout_fixed
        or not 1 < layout.tensor * layout.data <= experts.expert_count
    ):
        return ()
    summary = "enable expert parallelism, which distributes whole experts over the ranks"
    args = ("--enable-expert-parallel",)
    return (
        Fix(
            "expert-parallel", "flag", summary, _enable_expert_parallel, _estimate_expert_parallel_cost, args
        ),
    )


def _enable_expert_parallel(context: Context) -> Context:
    return context._replace(layout=context.layout.model_copy(update={"expert": True}))


def _estimate_expert_parallel_cost(context: Context) -> Cost:
    cost = estimate_rewrite_cost(context, _enable_expert_parallel(context))
    time_factor = round(cost.time_factor * _EXPERT_IMBALANCE_FACTOR, 4)
    reason = "each step waits for the rank with the most loaded experts"
    return cost.model_copy(update={"time_factor": time_factor, "reason": reason})
