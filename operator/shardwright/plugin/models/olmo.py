"""OLMo 2 and 3, whose QK norms compute one RMS over all query heads and one over all key heads.

Every KV head is copied equally often, so only the zeros change the mean square: they multiply it by the
unpadded fraction f. With epsilon multiplied by f too, the norm's output is too large by exactly 1 / sqrt(f).

`FAMILIES` has each architecture's handlers for remedies: workarounds, such as zero-padding, for model sizes
that vLLM cannot shard or run.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from shardwright.plugin.change import Change
from shardwright.plugin.models.dense import create_dense_family
from shardwright.plugin.remedies.heads import HeadMapping, add_qk_norm_rules, create_heads_handler
from shardwright.translator.patch import Remedy


def compensate_norm_for_padding(norm_name: str, unpadded_fraction: float, model: Any) -> None:
    """Scale each `norm_name` norm's epsilon by `unpadded_fraction`, and its output by the square root."""
    for name, norm in model.named_modules():
        if name.endswith(f"self_attn.{norm_name}"):
            norm.variance_epsilon *= unpadded_fraction
            norm.register_forward_hook(partial(_scale_output, unpadded_fraction**0.5))


def _scale_output(factor: float, _norm: Any, _inputs: Any, output: Any) -> Any:
    return output * factor


def pad_heads(remedy: Remedy, config: Any) -> Change:
    mapping = HeadMapping.from_remedy(remedy)
    queries, keys = mapping.queries * mapping.head_dim, mapping.keys * mapping.head_dim
    change = add_qk_norm_rules(create_heads_handler()(remedy, config), queries, keys)

    def compensate_norms(model: Any) -> None:
        compensate_norm_for_padding("q_norm", queries.unpadded_count / queries.after, model)
        compensate_norm_for_padding("k_norm", keys.unpadded_count / keys.after, model)

    return replace(change, finish=compensate_norms)


FAMILIES = dict.fromkeys(
    ("Olmo2ForCausalLM", "Olmo3ForCausalLM"), create_dense_family({"pad-heads": pad_heads})
)
