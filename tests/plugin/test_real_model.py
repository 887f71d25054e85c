"""A trained model, with the remedies that the translator selects for it."""

import pytest

import shardwright as sw
from tests.engine import runner
from tests.engine.exactness import MIN_FAULT_DIFFERENCE, TOLERANCE, get_max_difference, get_padding_fault
from tests.sandbox.hub import download_small_model

pytestmark = pytest.mark.engine

TEXT = "A model is split between the GPUs of a node, and each of them then computes a part of every layer."


def compute_text_logprobs(llm):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{llm.llm_engine.model_config.model}/tokenizer.json")
    return runner.compute_logprobs(llm, {"prompt_token_ids": tokenizer.encode(TEXT).ids})


@pytest.fixture(scope="module")
def reference_logprobs(engines):
    return engines.run_engine(download_small_model(), compute_text_logprobs)[0]


@pytest.mark.parametrize(
    "tp_size", [2, *(pytest.param(size, marks=pytest.mark.slow) for size in range(3, 9))]
)
def test_smollm2_logprobs_match_at_every_tp_size(engines, reference_logprobs, tp_size):
    directory = download_small_model()
    patch = sw.check(
        sw.load_model(str(directory)), sw.Layout(tensor=tp_size), gpu="RTX 4090", dtype="float32"
    ).patch

    def measure_difference(inject_fault=None):
        return get_max_difference(
            reference_logprobs,
            engines.run_engine(directory, compute_text_logprobs, tp_size, patch, inject_fault)[0],
        )

    difference = measure_difference()
    print(f"TP={tp_size}: {difference:.1e} with {[(remedy.name, remedy.after) for remedy in patch.remedies]}")
    assert difference < TOLERANCE
    assert bool(patch.remedies) == (tp_size != 3)
    if patch.remedies:
        assert measure_difference(get_padding_fault("pad-heads")) > MIN_FAULT_DIFFERENCE
