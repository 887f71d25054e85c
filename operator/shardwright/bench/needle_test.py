"""A needle-in-a-haystack test: whether the model retrieves a pass key from a prompt that fills the context.

vLLM can start with a `max_model_len` at which requests do not work. Each probe is one request, with the key
at a depth from 0 (start of the prompt) to 1 (end). The control probe has a short prompt, and shows whether
the model can do the task at all.
"""

import json
import random
from collections.abc import Iterator
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from shardwright.bench.schema import BenchmarkError, NeedleProbe, NeedleTestResult

_NEEDLE_DEPTHS = (0.1, 0.5, 0.9)
_FILLER_SENTENCE = " The tide comes in, and then it goes out again."
_MAX_OUTPUT_TOKENS = 12
# Two short prompts with these sentence counts give the number of tokens per filler sentence.
_CONTROL_SENTENCE_COUNT, _CALIBRATION_SENTENCE_COUNT = 2, 4


def run_needle_test(
    url: str, model_name: str, api_key: str | None, max_context: int, seed: int
) -> Iterator[NeedleTestResult]:
    """Yield the cumulative result after each probe.

    It uses /v1/completions, which needs no chat template and triggers no reasoning.

    Raises:
        BenchmarkError: A request failed.
    """
    pass_key = str(random.Random(seed).randrange(10_000, 100_000))
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"

    def send_probe(sentence_count: int, depth: float) -> NeedleProbe:
        leading_count = round(sentence_count * depth)
        prompt = (
            f"A pass key is hidden in this text.{_FILLER_SENTENCE * leading_count}"
            f" The pass key is {pass_key}. Remember that {pass_key} is the pass key."
            f"{_FILLER_SENTENCE * (sentence_count - leading_count)}\nWhat is the pass key? The pass key is"
        )
        body = {"model": model_name, "prompt": prompt, "max_tokens": _MAX_OUTPUT_TOKENS, "temperature": 0}
        prompt_tokens, text = _request_completion(
            Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
        )
        return NeedleProbe(prompt_tokens=prompt_tokens, depth=depth, found=pass_key in text, answer=text[:32])

    control = send_probe(_CONTROL_SENTENCE_COUNT, 0.5)
    added_tokens = send_probe(_CALIBRATION_SENTENCE_COUNT, 0.5).prompt_tokens - control.prompt_tokens
    tokens_per_sentence = added_tokens / (_CALIBRATION_SENTENCE_COUNT - _CONTROL_SENTENCE_COUNT)
    free_tokens = max_context - _MAX_OUTPUT_TOKENS - control.prompt_tokens
    sentence_count = _CONTROL_SENTENCE_COUNT + int(free_tokens // tokens_per_sentence)
    result = NeedleTestResult(control=control)
    yield result
    for depth in _NEEDLE_DEPTHS:
        result = NeedleTestResult(control=control, probes=(*result.probes, send_probe(sentence_count, depth)))
        yield result


def _request_completion(request: Request) -> tuple[int, str]:
    """Return the prompt's token count and the generated text."""
    try:
        with build_opener(ProxyHandler({})).open(request) as response:
            completion = json.load(response)
    except HTTPError as error:
        body = error.read().decode(errors="replace")
        raise BenchmarkError(f"retrieval: HTTP status {error.code}: {body}") from None
    except (OSError, HTTPException) as error:
        raise BenchmarkError(f"retrieval: the server did not respond: {error}") from None
    return completion["usage"]["prompt_tokens"], completion["choices"][0]["text"]
