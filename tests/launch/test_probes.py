import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

from shardwright.launch.probes import start_hang_watchdog


def start_watchdog(port, timeout_seconds):
    hang_event = threading.Event()
    start_hang_watchdog("127.0.0.1", port, hang_event, timeout_seconds, interval_seconds=0.01)
    return hang_event


def test_hang_watchdog_detects_unresponsive_server():
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        assert start_watchdog(unresponsive_server.getsockname()[1], timeout_seconds=0.1).wait(20)


def test_hang_watchdog_accepts_503_as_a_response():
    requested_paths = []

    class UnavailableHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_error(503)

    with HTTPServer(("127.0.0.1", 0), UnavailableHandler) as server:
        server.timeout = 20
        hang_event = start_watchdog(server.server_port, timeout_seconds=30)
        for _ in range(3):
            server.handle_request()
        assert (requested_paths, hang_event.is_set()) == (["/health_generate?timeout_s=60"] * 3, False)
        hang_event.set()  # stops the watchdog thread
