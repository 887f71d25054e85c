"""The vLLM behavior that the plugin relies on, and the extension API for other packages."""

import json
import os
import pickle
from types import SimpleNamespace

import pytest

from shardwright.plugin.change import Change, ModelFamily
from shardwright.plugin.config_override import get_applied_patch
from shardwright.plugin.registry import get_model_families, register_remedy
from shardwright.translator.remedies.support_matrix import VERIFIED_REMEDIES
from tests.engine import runner
from tests.engine.exactness import TOLERANCE, get_max_difference, make_patch, make_remedy
from tests.engine.fork_server import EngineFailure
from tests.plugin.faults import override_constructor
from tests.plugin.layouts import rewrite_tensors
from tests.plugin.standard_cases import CASES_BY_NAME, PHIMOE, VOCABULARY


def test_every_verified_remedy_has_a_handler():
    for architecture, names in VERIFIED_REMEDIES.items():
        assert get_model_families().get(architecture, ModelFamily({})).handlers.keys() >= names, architecture


@pytest.mark.engine
def test_config_hook_preserves_vllm_hook(engines):
    def get_hook_class_names():
        from vllm.model_executor.models import config

        return [cls.__name__ for cls in config.MODELS_CONFIG_MAP["GptOssForCausalLM"].__mro__]

    assert engines.call_in_fork(get_hook_class_names)[:3] == [
        "GptOssForCausalLMConfig",
        "PadConfigMixin",
        "GptOssForCausalLMConfig",
    ]


@pytest.mark.engine
def test_ngram_speculation_uses_padded_heads(h100_engines, tmp_path):
    case = CASES_BY_NAME["LlamaForCausalLM"]
    (tmp_path / "config.json").write_text(json.dumps(case.config))

    def get_draft_head_count(patch):
        from vllm import EngineArgs

        options = {"spec_method": "ngram", "spec_tokens": 2, "distributed_executor_backend": "mp"}
        arguments = runner.build_engine_arguments(str(tmp_path), 3, patch, options)
        config = EngineArgs(**arguments).create_engine_config()
        return config.speculative_config.draft_model_config.hf_config.num_attention_heads

    assert h100_engines.call_in_fork(get_draft_head_count, case.patch) == 18
    with pytest.raises(EngineFailure, match=r"attention heads \(10\) must be divisible"):
        h100_engines.call_in_fork(get_draft_head_count, make_patch("LlamaForCausalLM", 3, VOCABULARY))


def keep_padded_logits():
    processor = "vllm.model_executor.layers.logits_processor:LogitsProcessor"
    override_constructor(processor, lambda _: {"org_vocab_size": VOCABULARY.after["rows"]})


@pytest.mark.engine
def test_padded_token_is_never_sampled(engines, tmp_path):
    """Every real token has a logit far below the zero that a padded row gives."""
    directory = CASES_BY_NAME["PhiMoEForCausalLM"].write_checkpoint(engines, tmp_path)
    engines.call_in_fork(
        rewrite_tensors, directory, lambda actual: actual | {"lm_head.bias": actual["lm_head.bias"] - 50}
    )

    def sample_highest_token(llm):
        from vllm import SamplingParams

        sampling = SamplingParams(n=2, max_tokens=1, temperature=1.5, ignore_eos=True, detokenize=False)
        [result] = llm.generate({"prompt_token_ids": [5, 6]}, sampling, use_tqdm=False)
        return max(output.token_ids[0] for output in result.outputs)

    patch = make_patch("PhiMoEForCausalLM", 2, VOCABULARY)
    assert engines.run_engine(directory, sample_highest_token, 2, patch)[0] < PHIMOE["vocab_size"]
    assert (
        engines.run_engine(directory, sample_highest_token, 2, patch, keep_padded_logits)[0]
        >= PHIMOE["vocab_size"]
    )


@pytest.mark.engine
def test_register_remedy_applies_third_party_change(engines, tmp_path):
    """The remedy replicates the MLP and averages its output over the ranks."""
    case = CASES_BY_NAME["GraniteForCausalLM"]

    def average_mlp_outputs(model):
        from vllm.distributed import tensor_model_parallel_all_reduce

        for layer in model.model.layers:
            layer.mlp.register_forward_hook(
                lambda _, __, output: tensor_model_parallel_all_reduce(output) / 3
            )

    def replicate_mlp():
        def disable_tp(arguments):
            return {"disable_tp": True} if ".mlp." in arguments["prefix"] else {}

        for layer in ("MergedColumnParallelLinear", "RowParallelLinear"):
            override_constructor(f"vllm.model_executor.layers.linear:{layer}", disable_tp)

    clock = SimpleNamespace(seconds=0, call_count=0)

    def run_collective():
        """Advance the fake clock by 1, 4, 9, ... seconds, whose median differs from their mean."""
        import torch
        from vllm.distributed import tensor_model_parallel_all_reduce

        assert tensor_model_parallel_all_reduce(torch.ones(8)).tolist() == [3] * 8
        clock.call_count += 1
        clock.seconds += clock.call_count**2

    def register_handler():
        from shardwright.plugin import worker

        worker.time = SimpleNamespace(perf_counter=lambda: clock.seconds)
        change = Change(install=replicate_mlp, finish=average_mlp_outputs, collective=run_collective)
        register_remedy("GraniteForCausalLM", "whole-mlp", lambda remedy, config: change)

    def get_logprobs_and_report(llm):
        return runner.compute_logprobs(llm), llm.collective_rpc("shardwright_report")[0]

    directory = case.write_checkpoint(engines, tmp_path)
    patch = make_patch("GraniteForCausalLM", 3, *case.patch.remedies[:2], make_remedy("whole-mlp"))
    actual, report = engines.run_engine(directory, get_logprobs_and_report, 3, patch, setup=register_handler)[
        0
    ]
    assert get_max_difference(engines.compute_logprobs(directory), actual) < TOLERANCE
    assert report["collectiveSeconds"] == {"whole-mlp": 13**2}  # the median of 25 calls


@pytest.mark.engine
@pytest.mark.parametrize("setup", [None, runner.enable_layerwise_reload])
def test_reloaded_weights_are_padded(engines, tmp_path, setup):
    case = CASES_BY_NAME["Qwen3MoeForCausalLM"]
    directory = case.write_checkpoint(engines, tmp_path)
    [actual, *_] = engines.run_engine(
        directory, runner.compute_logprobs_after_reload, 3, case.patch, setup=setup
    )
    assert get_max_difference(engines.compute_logprobs(directory), actual) < TOLERANCE


@pytest.mark.engine
def test_padded_config_survives_pickling_and_changes_compile_key(engines, tmp_path):
    case = CASES_BY_NAME["LlamaForCausalLM"]  # transformers would not accept 18 heads with this hidden size
    directory = str(case.write_checkpoint(engines, tmp_path))

    def round_trip_config(patch):
        from vllm import EngineArgs

        config = EngineArgs(**runner.build_engine_arguments(directory, 2, patch, {})).create_engine_config()
        received = pickle.loads(pickle.dumps(config))
        applied = get_applied_patch(received)
        return (
            received.model_config.hf_config.num_attention_heads,
            bool(applied),
            str(received.compile_factors()),
        )

    *padded, padded_key = engines.call_in_fork(round_trip_config, case.patch.model_copy(update={"tensor": 2}))
    *unpadded, unpadded_key = engines.call_in_fork(round_trip_config, None)
    assert (padded, unpadded) == ([18, True], [10, False])
    assert padded_key != unpadded_key


def compile_and_compare(function, argument):
    """Return whether the compiled `function` gives the same result, and its number of graphs."""
    import torch

    del os.environ["TORCHDYNAMO_DISABLE"]
    graphs = []
    compiled = torch.compile(function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    return torch.equal(compiled(argument), function(argument)), len(graphs)


@pytest.mark.engine
@pytest.mark.slow
def test_olmo_norm_compiles_to_one_graph(engines, tmp_path):
    case = CASES_BY_NAME["Olmo3ForCausalLM"]

    def trace_norm(llm):
        import torch

        attention = llm.apply_model(lambda model: model.model.layers[0].self_attn)[0]
        return compile_and_compare(
            lambda keys: attention.k_norm(keys), torch.randn(3, len(attention.k_norm.weight))
        )

    assert engines.run_engine(case.write_checkpoint(engines, tmp_path), trace_norm, 3, case.patch)[0] == (
        True,
        1,
    )


@pytest.mark.engine
def test_minimax_norm_compiles_to_one_graph(engines, tmp_path):
    case = CASES_BY_NAME["MiniMaxM2ForCausalLM"]

    def trace_norm(llm):
        import torch

        attention = llm.apply_model(lambda model: model.model.layers[0].self_attn)[0]
        sizes = attention.q_size, attention.kv_size

        def normalize_qkv(qkv):
            return attention.q_norm.forward_qkv(attention.q_norm, attention.k_norm, qkv, *sizes)[0]

        return compile_and_compare(normalize_qkv, torch.randn(3, sizes[0] + 2 * sizes[1]))

    assert engines.run_engine(case.write_checkpoint(engines, tmp_path), trace_norm, 3, case.patch)[0] == (
        True,
        1,
    )
