"""`check`: the choice of remedies, the mitigation policy, and suggested layouts."""

from dataclasses import replace

import pytest

import shardwright as sw
from shardwright.fleet.catalog.catalog import get_gpu_spec
from shardwright.fleet.types import Link
from shardwright.model.architectures.registry import ARCHITECTURES
from shardwright.translator.attention_backends import get_attention_backends
from shardwright.translator.patch import Mitigations
from shardwright.translator.remedies import support_matrix
from tests.model.configs import BLOCK_FP8, DENSE, LIGHTNING, MLA, MOE, SINKS, build_test_model

TP3, TP8 = sw.Layout(tensor=3), sw.Layout(tensor=8)
FLAGS_ONLY = Mitigations(policy="flagsOnly")


def test_check_offers_only_verified_remedies(monkeypatch):
    monkeypatch.setattr(
        support_matrix, "VERIFIED_REMEDIES", {"LlamaForCausalLM": frozenset({"pad-heads", "pad-vocabulary"})}
    )
    verdict = sw.check(build_test_model(DENSE), TP3, "H100")
    (unresolved_finding,) = [finding for finding in verdict.findings if not finding.remedy]
    assert verdict.status == "refused"
    assert "pad-feed-forward is not verified for LlamaForCausalLM" in unresolved_finding.message


def test_support_matrix_lists_only_known_architectures():
    assert set(support_matrix.VERIFIED_REMEDIES) <= set(ARCHITECTURES)


def test_check_applies_generic_rules_to_unknown_architecture():
    model = build_test_model(DENSE, architectures=["NovelForCausalLM"])
    assert (sw.check(model, TP8, "H100").status, sw.check(model, TP8, "H100").rough) == ("native", True)
    assert sw.check(model, TP3, "H100").status == "refused"


def test_check_never_pads_model_marked_unknown():
    assert sw.check(build_test_model(DENSE), TP3, "H100").status == "mitigated"
    assert (
        sw.check(replace(build_test_model(DENSE), is_known_architecture=False), TP3, "H100").status
        == "refused"
    )


def test_check_never_pads_unknown_weight_format(all_remedies_verified):
    verdict = sw.check(build_test_model(DENSE, {"quant_method": "torchao"}), TP3, "H100")
    assert (verdict.status, verdict.rough) == ("refused", True)


def test_check_respects_mitigation_policy(all_remedies_verified):
    moe_model = build_test_model(MOE, BLOCK_FP8)
    assert sw.check(moe_model, TP8, "A100 80GB", mitigations=FLAGS_ONLY).layout == sw.Layout(
        tensor=8, expert=True
    )
    refused = sw.check(moe_model, TP8, "A100 80GB", mitigations=Mitigations(policy="none"))
    assert (refused.status, refused.layout) == ("refused", TP8)
    assert sw.Layout(tensor=8, expert=True) in refused.nearest
    assert (
        "flagsOnly"
        in sw.check(build_test_model(DENSE), TP3, "H100", mitigations=FLAGS_ONLY).findings[0].message
    )


def test_check_applies_overhead_limit_to_all_remedies_combined(all_remedies_verified):
    model = build_test_model(DENSE, hidden_size=8192)
    unlimited = sw.check(model, TP3, "H100")
    max_single_overhead = max(100 * (remedy.cost.time_factor - 1) for remedy in unlimited.patch.remedies)
    limit = Mitigations(max_overhead_percent=(max_single_overhead + unlimited.overhead_percent) / 2)
    limited = sw.check(model, TP3, "H100", mitigations=limit)
    assert (unlimited.status, limited.status) == ("mitigated", "refused")
    assert any("maxOverheadPercent" in finding.message for finding in limited.findings)


def test_check_suggests_nearest_working_layouts():
    model = build_test_model(DENSE)
    verdict = sw.check(model, sw.Layout(tensor=6), "H100", mitigations=FLAGS_ONLY)
    assert verdict.nearest == (sw.Layout(tensor=2, pipeline=3), sw.Layout(tensor=4), TP8)
    assert {sw.check(model, layout, "H100").status for layout in verdict.nearest} == {"native"}


def test_grouped_norm_costs_more_without_peer_to_peer(all_remedies_verified):
    def get_cost(link):
        large = build_test_model(LIGHTNING, hidden_size=16384, intermediate_size=131072, vocab_size=262144)
        return sw.check(large, TP8, "H100", link=link).patch.remedies[0].cost

    fast, slow = get_cost(Link("nvswitch", 450e9, True)), get_cost(Link("pcie", 16e9, False))
    assert fast.extra_collectives == 3
    assert 1 < fast.time_factor < slow.time_factor


def test_check_gives_mixed_gpus_one_patch_and_dtype(all_remedies_verified):
    gpu_specs = [get_gpu_spec(name) for name in ("RTX 4090", "RTX 3090")]
    newer, older = (
        sw.check(build_test_model(MOE, BLOCK_FP8), TP8, spec, cards=gpu_specs) for spec in gpu_specs
    )
    assert newer.status == "mitigated"
    assert newer.patch == older.patch
    assert (newer.shard.layers[0].expert_compute_bits, older.shard.layers[0].expert_compute_bits) == (8, 16)
    assert (
        sw.check(build_test_model(DENSE), TP8, "RTX 3090", cards=[get_gpu_spec("T4")]).shard.dtype
        == "float16"
    )


@pytest.mark.parametrize(
    ("config", "gpu", "kv_cache_dtype", "expected"),
    [
        (DENSE, "H100", "auto", "FLASH_ATTN"),
        (DENSE, "B200", "auto", "FLASHINFER"),
        (DENSE, "A100 80GB", "fp8", "FLASHINFER"),
        (DENSE, "T4", "auto", "TRITON_ATTN"),
        (SINKS, "A100 80GB", "auto", "TRITON_ATTN"),
        (MLA, "A100 80GB", "auto", "TRITON_MLA"),
        (MLA, "H100", "fp8", "FLASHMLA"),
    ],
)
def test_get_attention_backends_orders_by_preference(config, gpu, kv_cache_dtype, expected):
    assert (
        get_attention_backends(build_test_model(config), get_gpu_spec(gpu), "float16", kv_cache_dtype)[0]
        == expected
    )


@pytest.mark.parametrize("options", [{"dtype": "int3"}, {"kv_cache_dtype": "fp9"}, {"batch": 0}])
def test_check_rejects_invalid_option(options):
    with pytest.raises(sw.InputError, match=str(next(iter(options.values())))):
        sw.check(build_test_model(DENSE), TP3, "H100", **options)
