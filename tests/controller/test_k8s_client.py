"""KubeClient: pagination on a real API server, and errors from a server that is not one."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from kubernetes.client import Configuration

from shardwright.api.kinds import LEASE, POD
from shardwright.k8s.client import KubeClient, KubeError, create_client


@pytest.mark.parametrize("body", [b"<html>Sign in</html>", b"", b'{"items": [', b"{}", b"\xff"])
def test_non_api_response_raises_retryable_error(body):
    class NonAPIHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), NonAPIHandler) as server:
        threading.Thread(target=server.handle_request).start()
        with pytest.raises(KubeError, match="did not return a Kubernetes API object") as exc_info:
            KubeClient(Configuration(f"http://127.0.0.1:{server.server_port}")).list_objects(POD)
    assert exc_info.value.is_retryable


@pytest.mark.cluster
def test_list_pages_follows_continue_tokens(sandbox, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(sandbox.kubeconfig))
    kube, names = create_client(), list("abcde")
    assert kube.list_objects(LEASE, sandbox.namespace) == []
    for name in names:
        kube.create_object(LEASE, {"metadata": {"namespace": sandbox.namespace, "name": name}})
    pages = list(kube.list_pages(LEASE, sandbox.namespace, limit="2"))
    assert [item["metadata"]["name"] for page in pages for item in page.items] == names
    assert (len(pages), len({page.resource_version for page in pages})) == (3, 1)
