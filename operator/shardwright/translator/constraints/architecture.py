"""Constraints on the architecture: whether vLLM supports it at all, and with pipeline parallelism."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from shardwright.model.layers import Attention, LatentAttention, RoutedExperts
from shardwright.model.spec import Model
from shardwright.translator.constraint import Context, Violation
from shardwright.translator.sharding.weights import get_default_layer_partition
from shardwright.vllm_compat.version import VLLM_VERSION


def check_architecture(context: Context) -> Iterator[Violation]:
    """vLLM must still include the architecture, and Transformers must accept its config."""
    model = context.model
    if last_version := model.traits.last_supported_version:
        yield Violation(
            "architecture",
            f"vLLM {VLLM_VERSION} does not support {model.architecture}; "
            f"the last release that did was {last_version}",
        )
    # Transformers validates the checkpoint's config, not the padded one.
    if model.traits.heads_must_divide_hidden_size and not context.applied_remedies:
        for sublayer in model.sublayers:
            if isinstance(sublayer, Attention | LatentAttention) and model.hidden_size % sublayer.heads:
                yield Violation(
                    "architecture",
                    f"Transformers rejects this config: hidden_size {model.hidden_size} is not a multiple of "
                    f"its {sublayer.heads} attention heads",
                )


def check_pipeline(context: Context) -> Iterator[Violation]:
    """The model class must support pipeline parallelism, and every stage must get a valid set of layers."""
    model, pp_size = context.model, context.layout.pipeline
    if pp_size == 1:
        return
    if not model.traits.supports_pipeline:
        yield Violation("pipeline", f"vLLM cannot split {model.architecture} into {pp_size} pipeline stages")
    elif pp_size > len(model.layers):
        yield Violation("pipeline", f"{len(model.layers)} layers cannot fill {pp_size} pipeline stages")
    elif any(attention.shares_kv_cache for attention in model.get_sublayers(Attention)):
        yield Violation(
            "pipeline",
            f"this model cannot be split into {pp_size} pipeline stages: its last layers read the KV cache "
            "of earlier layers (num_kv_shared_layers), which must be on the same stage",
        )
    elif model.traits.needs_experts_on_every_stage and (
        layer_count := _find_dense_stage_size(model, pp_size)
    ):
        yield Violation(
            "pipeline",
            f"{model.architecture} needs an MoE layer on each of its {pp_size} pipeline stages, "
            f"but one would have only {layer_count} dense layers",
        )


def _find_dense_stage_size(model: Model, pp_size: int) -> int | None:
    """Return the layer count of the first stage without an MoE layer in vLLM's default partition, or None."""
    is_moe = [
        any(isinstance(sublayer, RoutedExperts) for sublayer in layer.sublayers)
        for layer in model.layer_types
    ]
    type_indices = model.layer_type_indices
    for start, end in pairwise(
        accumulate(get_default_layer_partition(len(type_indices), pp_size), initial=0)
    ):
        if not any(is_moe[index] for index in type_indices[start:end]):
            return end - start
    return None
