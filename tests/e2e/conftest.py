from urllib.parse import urlsplit

import pytest

from shardwright.launch.probes import get_http_status
from tests.e2e.logprobs import fetch_logprobs
from tests.e2e.shell_pods import build_stock_vllm_command, run_script, wait_until_serving
from tests.sandbox.deployments import start_operator
from tests.sandbox.hub import SMALL_MODEL, download_small_model
from tests.sandbox.sandbox import Sandbox


@pytest.fixture(scope="session")
def reference(control_plane):
    """The logprobs of stock vLLM at TP=1."""
    with Sandbox(control_plane) as sandbox:
        sandbox.hub.add(SMALL_MODEL, download_small_model())
        run_script(sandbox, "stock", build_stock_vllm_command(SMALL_MODEL, 1))
        url = wait_until_serving(sandbox, "stock")
        # The launcher's hang watchdog sends this to an idle engine, which must respond and keep serving.
        assert get_http_status("127.0.0.1", urlsplit(url).port, "/health_generate?timeout_s=1800", 60) in (
            200,
            503,
        )
        return fetch_logprobs(url)


@pytest.fixture
def cluster(sandbox):
    """A sandbox that runs pods as real processes, under the `restricted` Pod Security level."""
    sandbox.add_namespace(sandbox.namespace, {"pod-security.kubernetes.io/enforce": "restricted"})
    sandbox.hub.add(SMALL_MODEL, download_small_model())
    sandbox.kubelet.policy = lambda pod: "run"
    sandbox.operator_url = start_operator(sandbox)
    return sandbox
