"""Fetches logprobs, and compares them with those of stock vLLM at TP=1."""

from tests.sandbox.client import QUESTION, request_chat_completion
from tests.sandbox.hub import SMALL_MODEL

LOGPROB_TOLERANCE = 1e-4
# Longer than two KV cache blocks, so that whole and partial blocks are written, read and transferred.
LONG_PROMPT = (
    " ".join(f"House {n} on the quay is {n * 7 % 23} metres tall." for n in range(14)) + " Describe it."
)


def fetch_logprobs(url, model=SMALL_MODEL, key=None):
    """Return (token, top-5 logprobs) for each output token of two greedy completions."""
    steps = []
    for text in (QUESTION, LONG_PROMPT):
        choice = request_chat_completion(url, model, text, key, logprobs=True, top_logprobs=5)
        for step in choice["logprobs"]["content"]:
            steps.append((step["token"], [top["logprob"] for top in step["top_logprobs"]]))
    return steps


def assert_logprobs_close(steps, reference):
    assert [token for token, _ in steps] == [token for token, _ in reference]
    assert len(reference) > 16
    pairs = (pair for (_, a), (_, b) in zip(steps, reference, strict=True) for pair in zip(a, b, strict=True))
    max_difference = max(abs(a - b) for a, b in pairs)
    print(f"largest logprob difference from TP=1: {max_difference:.1e}")
    assert max_difference < LOGPROB_TOLERANCE
