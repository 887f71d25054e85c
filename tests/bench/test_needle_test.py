"""The needle test against a fake completions server with known limits."""

import contextlib
import json
import re
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from shardwright.bench.needle_test import run_needle_test
from shardwright.bench.schema import BenchmarkError
from tests.sandbox.processes import start_thread

CONTEXT = 131_072


@contextlib.contextmanager
def run_fake_server(attended_tokens=CONTEXT, disconnect_above=CONTEXT):
    """Each word is one token. The completion is the first number in the last `attended_tokens` tokens."""

    class CompletionsHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            words = body["prompt"].split()
            if len(words) > disconnect_above:
                return self.connection.close()
            fits = len(words) + body["max_tokens"] <= CONTEXT
            self.send_response(401 if self.headers["Authorization"] != "Bearer key" else 200 if fits else 400)
            self.end_headers()
            match = re.search(r"\d+", " ".join(words[len(words) - min(attended_tokens, len(words)) :]))
            completion = {
                "usage": {"prompt_tokens": len(words)},
                "choices": [{"text": match[0] if match else "sea"}],
            }
            return self.wfile.write(json.dumps(completion).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), CompletionsHandler) as server:
        start_thread(server.serve_forever, 0.01)
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def run_against_fake_server(api_key="key", context=CONTEXT, **limits):
    with run_fake_server(**limits) as url:
        return list(run_needle_test(url, "model", api_key, context, seed=0))[-1]


def test_needle_test_fills_context_to_within_one_sentence():
    result = run_against_fake_server()
    assert result.outcome == "found"
    assert [CONTEXT - 24 < probe.prompt_tokens <= CONTEXT - 12 for probe in result.probes] == [True] * 3


def test_needle_test_reports_miss_for_truncated_context():
    result = run_against_fake_server(attended_tokens=CONTEXT // 4)
    assert (result.outcome, [probe.found for probe in result.probes]) == (
        "missed",
        [False, False, True],
    )


def test_needle_test_is_inconclusive_if_control_fails():
    assert run_against_fake_server(attended_tokens=0).outcome == "inconclusive"


def test_needle_test_raises_if_server_disconnects():
    with pytest.raises(BenchmarkError, match="did not respond"):
        run_against_fake_server(disconnect_above=100_000)


def test_needle_test_raises_with_http_status():
    with pytest.raises(BenchmarkError, match="status 401"):
        run_against_fake_server(api_key=None)
