"""Checks the reference CPU operators against Transformers, because every exactness test relies on them."""

import pytest

from tests.engine import runner
from tests.engine.exactness import TOLERANCE, get_max_difference
from tests.plugin.standard_cases import CASES_BY_NAME


def compute_transformers_logprobs(directory, positions):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")
    tokens = runner.make_prompt_tokens(model.config.vocab_size)
    tokens += [max(position, key=position.get) for position in positions[len(tokens) - 1 : -1]]
    with torch.no_grad():
        return [
            dict(enumerate(row)) for row in model(torch.tensor([tokens])).logits[0].log_softmax(-1).tolist()
        ]


@pytest.mark.engine
@pytest.mark.parametrize("name", ["Gemma2ForCausalLM", "GptOssForCausalLM", "Qwen3MoeForCausalLM"])
def test_reference_operators_match_transformers(engines, tmp_path, name):
    directory = CASES_BY_NAME[name].write_checkpoint(engines, tmp_path)
    actual = engines.compute_logprobs(directory)
    assert (
        get_max_difference(engines.call_in_fork(compute_transformers_logprobs, directory, actual), actual)
        < TOLERANCE
    )
