"""A published embedding model starts without retries, and its embeddings match those of Transformers."""

import json
import subprocess
import sys

import pytest

from tests.sandbox import client
from tests.sandbox.deployments import load_example, wait_until_ready
from tests.sandbox.hub import download_small_model

pytestmark = [pytest.mark.cluster, pytest.mark.engine, pytest.mark.slow]

EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TRANSFORMERS_EMBEDDING_SCRIPT = """
import sys, torch, transformers
directory, text = sys.argv[1:]
tokens = transformers.AutoTokenizer.from_pretrained(directory)(text, return_tensors="pt")
states = transformers.AutoModel.from_pretrained(directory)(**tokens).last_hidden_state
print(torch.nn.functional.normalize(states.mean(1))[0].tolist())
"""


def test_embeddings_match_transformers(cluster):
    directory = download_small_model(EMBEDDING_MODEL)
    cluster.hub.add(EMBEDDING_MODEL, directory)
    cluster.add_nodes("2x4090")
    (deployment,) = load_example("demo")
    deployment["spec"] = {"model": {"source": EMBEDDING_MODEL}, "engine": deployment["spec"]["engine"]}
    cluster.api.create(deployment)
    name = deployment["metadata"]["name"]
    wait_until_ready(cluster, name)
    url = cluster.forward(f"service/{name}", 8000)
    response = json.loads(
        client.fetch_text(f"{url}/v1/embeddings", {"model": EMBEDDING_MODEL, "input": client.QUESTION})
    )
    expected = subprocess.check_output(
        [sys.executable, "-c", TRANSFORMERS_EMBEDDING_SCRIPT, directory, client.QUESTION]
    )
    assert response["data"][0]["embedding"] == pytest.approx(json.loads(expected), abs=1e-4)
