"""Loopback proxies between an operator and the real API server."""

import contextlib
import json
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import urllib3

from tests.sandbox.api import CONNECTION_ERRORS
from tests.sandbox.network import copy_stream
from tests.sandbox.processes import start_thread


class ConnectProxy(contextlib.ExitStack):
    """An HTTPS proxy that tunnels to the API server. Nothing listens at `server`, so it is the only route."""

    def __init__(self, control_plane):
        super().__init__()
        unused_socket = self.enter_context(socket.socket())
        unused_socket.bind(("127.0.0.1", 0))
        self.server = f"https://127.0.0.1:{unused_socket.getsockname()[1]}"
        self.connect_targets = connect_targets = []
        upstream = urlsplit(control_plane.url)

        class ConnectHandler(BaseHTTPRequestHandler):
            def do_CONNECT(self):
                connect_targets.append(self.path)
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                with socket.create_connection((upstream.hostname, upstream.port)) as upstream_socket:
                    response_thread = start_thread(copy_stream, upstream_socket, self.connection)
                    copy_stream(self.connection, upstream_socket)
                    response_thread.join()

        self.url = _start_server(self, ConnectHandler).url


def _start_server(stack, handler):
    server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), handler))
    start_thread(server.serve_forever, 0.05)
    stack.callback(server.shutdown)
    server.url = f"http://127.0.0.1:{server.server_port}"
    return server


class FaultInjectingProxy(contextlib.ExitStack):
    """An HTTP proxy whose callbacks can fail requests, lose responses and rewrite watch events."""

    def __init__(self, control_plane):
        super().__init__()
        self.writes = []  # (method, path) of each write that reached the API server
        # These two may return an HTTP status: instead of forwarding the request, or instead of its response.
        self.before_request = lambda method, path: None
        self.after_request = lambda method, path: None
        self.rewrite_event = lambda event: event  # returning None drops the watch event
        self.upstream = control_plane.url
        self.pool = urllib3.PoolManager(maxsize=32, ca_certs=str(control_plane.ca_file), retries=False)
        server = _start_server(self, _FaultInjectingHandler)
        server.proxy, self.url = self, server.url


class _FaultInjectingHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        with contextlib.suppress(*CONNECTION_ERRORS):
            self._relay_request(self.server.proxy)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET

    def log_message(self, *_):
        pass

    def _relay_request(self, proxy):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if status := proxy.before_request(self.command, self.path):
            return self._send_error_status(status)
        headers = {
            key: self.headers[key]
            for key in ("Authorization", "Accept", "Content-Type")
            if key in self.headers
        }
        response = proxy.pool.request(
            self.command, proxy.upstream + self.path, body=body, headers=headers, preload_content=False
        )
        if self.command != "GET":
            proxy.writes.append((self.command, self.path))
        with contextlib.closing(response):
            if status := proxy.after_request(self.command, self.path):
                return self._send_error_status(status)
            self._send_headers(response.status)
            if "watch=true" not in self.path:
                return self.wfile.write(response.data)
            for line in response:
                if event := proxy.rewrite_event(json.loads(line)):
                    self.wfile.write(json.dumps(event).encode() + b"\n")
        return None

    def _send_error_status(self, status):
        self._send_headers(status)
        self.wfile.write(
            json.dumps({"kind": "Status", "code": status, "message": f"injected: {status}"}).encode()
        )

    def _send_headers(self, status):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
