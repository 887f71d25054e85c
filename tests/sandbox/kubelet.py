"""A single fake kubelet for all simulated nodes.

`policy(pod)` is called once for each bound pod, and returns:

    "ready"    Running and Ready immediately, with no process
    "hold"     Running but not Ready, until the test changes its status
    "pending"  left in Pending
    "run"      run as real processes
"""

import contextlib
import itertools
import queue
import ssl
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from tests.sandbox import pod_status
from tests.sandbox.api import CONNECTION_ERRORS, ApiError, Watch, ignore_statuses
from tests.sandbox.network import get_pod_address
from tests.sandbox.pod_runner import PodRunner
from tests.sandbox.processes import start_thread
from tests.sandbox.waiting import wait_until

_STATUS_WRITER_COUNT = 4


@dataclass(eq=False)
class PodRecord:
    pod: dict
    address: str
    directory: Path
    mode: str
    containers: dict = field(default_factory=dict)
    runner: PodRunner | None = None
    transition_times: dict = field(default_factory=dict)
    last_written_status: dict | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def container_names(self):
        return [container["name"] for container in self.pod["spec"]["containers"]]

    def log_file(self, container):
        return self.directory / f"{container}.log"


class Kubelet(contextlib.ExitStack):
    def __init__(self, control_plane, namespace, directory, get_runtime):
        """`get_runtime()` is called only for pods with the "run" policy."""
        super().__init__()
        self.policy = lambda pod: "ready"
        self.records = {}  # by (namespace, name); kept after deletion, for the pod's log
        self._api = control_plane.api.with_namespace(namespace)
        self._directory = directory
        self._get_runtime = get_runtime
        self._pod_indices = itertools.count()
        self._unreachable_nodes = set()
        self._hold_deletions = False
        self._closed = False
        self._queue = queue.SimpleQueue()
        self.port = self._serve_logs(control_plane)
        self._watch = Watch(self._api, "Pod", self._on_pod_event, fields="spec.nodeName!=")
        self.callback(self._shut_down)
        self._watch.start()
        for _ in range(_STATUS_WRITER_COUNT):
            start_thread(self._process_status_queue)

    @property
    def hold_deletions(self):
        return self._hold_deletions

    @hold_deletions.setter
    def hold_deletions(self, hold):
        self._hold_deletions = hold
        self._enqueue_all_pods()

    def set_ready(self, name, ready=True, namespace=None):
        self._set_pod_status(name, namespace, pod_status.build_running_status(ready))

    def set_waiting(self, name, reason, message="", namespace=None):
        self._set_pod_status(name, namespace, pod_status.build_waiting_status(reason, message))

    def finish_pod(self, name, exit_code=1, message="", reason=None, log="", namespace=None):
        record = self.get_pod_record(name, namespace)
        record.directory.mkdir(parents=True, exist_ok=True)
        record.log_file(record.container_names[0]).write_text(log)
        self._set_pod_status(name, namespace, pod_status.build_terminated_status(exit_code, message, reason))

    def container(self, name, namespace=None):
        """Return the first container of a pod with the "run" policy, once it has started."""
        record = self.get_pod_record(name, namespace)
        return wait_until(lambda: record.runner and record.runner.containers.get(record.container_names[0]))

    def get_pod_record(self, name, namespace=None):
        """Return the pod's record, once the pod is bound."""
        key = (namespace or self._api.namespace, name)

        def get_current_record():
            record = self.records.get(key)
            return record and record.pod["metadata"]["uid"] in self._watch.objects and record

        return wait_until(get_current_record, description=f"pod {name} to be bound to a node")

    def set_node_unreachable(self, node, unreachable=True):
        """Kill the node's pods and stop updating their status, as if the node were unreachable."""
        (self._unreachable_nodes.add if unreachable else self._unreachable_nodes.discard)(node)
        for record in list(self.records.values()):
            if record.pod["spec"]["nodeName"] == node:
                record.last_written_status = None
                if unreachable and record.runner:
                    record.runner.terminate(0)
        self._enqueue_all_pods()

    def _enqueue_all_pods(self):
        for record in list(self.records.values()):
            self._queue.put(record)

    def _set_pod_status(self, name, namespace, status):
        record = self.get_pod_record(name, namespace)
        with record.lock:
            record.containers |= dict.fromkeys(record.container_names, status)
            self._sync_pod(record)

    def _on_container_status(self, record, container, status):
        if record.containers.get(container) != status:
            record.containers = record.containers | {container: status}
            self._queue.put(record)

    def _on_pod_event(self, pod, is_deleted):
        metadata = pod["metadata"]
        key = (metadata["namespace"], metadata["name"])
        record = self.records.get(key)
        if record and record.pod["metadata"]["uid"] == metadata["uid"]:
            record.pod = pod
        elif is_deleted:
            return
        else:
            record = self.records[key] = self._admit_pod(pod)
        if record.runner and (is_deleted or "deletionTimestamp" in metadata):
            record.runner.terminate(0 if is_deleted else metadata["deletionGracePeriodSeconds"])
        if not is_deleted:
            self._queue.put(record)

    def _admit_pod(self, pod):
        address = get_pod_address(next(self._pod_indices))
        record = PodRecord(pod, address, self._directory / pod["metadata"]["uid"], self.policy(pod))
        if record.mode == "run":
            record.containers = dict.fromkeys(
                record.container_names, pod_status.build_waiting_status("ContainerCreating")
            )
            record.runner = PodRunner(self._get_runtime, record, self._on_container_status)
        elif record.mode != "pending":
            init_names = (container["name"] for container in pod["spec"].get("initContainers", ()))
            record.containers = dict.fromkeys(init_names, pod_status.build_terminated_status(0))
            record.containers |= dict.fromkeys(
                record.container_names, pod_status.build_running_status(record.mode == "ready")
            )
        return record

    def _process_status_queue(self):
        while (record := self._queue.get()) and not self._closed:
            try:
                self._sync_pod(record)
            except (ApiError, *CONNECTION_ERRORS):
                time.sleep(0.2)
                self._queue.put(record)

    def _sync_pod(self, record):
        with record.lock, ignore_statuses(404, 409):
            metadata = record.pod["metadata"]
            name, namespace, uid = metadata["name"], metadata["namespace"], metadata["uid"]
            if record.pod["spec"]["nodeName"] in self._unreachable_nodes or uid not in self._watch.objects:
                return
            status = pod_status.build_pod_status(
                record.pod, record.address, record.containers, record.transition_times
            )
            if record.containers and status != record.last_written_status:
                body = {"metadata": {"uid": uid}, "status": status}
                self._api.patch("Pod", name, body, namespace, "status", strategic=True)
                record.last_written_status = status
            is_terminated = not record.runner or status["phase"] in ("Succeeded", "Failed")
            if "deletionTimestamp" in metadata and is_terminated and not self._hold_deletions:
                self._api.delete("Pod", name, namespace, force=True, uid=uid)

    def _shut_down(self):
        self._closed = True
        self._watch.close()
        for _ in range(_STATUS_WRITER_COUNT):
            self._queue.put(None)
        runners = [record.runner for record in self.records.values() if record.runner]
        for runner in runners:
            runner.terminate(0)
        for runner in runners:
            runner.thread.join(30)

    def _serve_logs(self, control_plane):
        """The API server fetches a pod's log from its node's kubelet, over TLS."""
        records = self.records

        class LogHandler(BaseHTTPRequestHandler):
            def do_GET(self):
                url = urlsplit(self.path)
                *_, namespace, name, container = url.path.split("/")
                path = records[namespace, name].log_file(container)
                lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
                limits = {
                    key: int(values[0]) for key, values in parse_qs(url.query).items() if values[0].isdigit()
                }
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b"".join(lines[-limits.get("tailLines", 0) :])[: limits.get("limitBytes")])

            def log_message(self, *_):
                pass

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(control_plane.certificate_file, control_plane.key_file)
        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), LogHandler))
        server.socket = context.wrap_socket(server.socket, server_side=True)
        start_thread(server.serve_forever, 0.05)
        self.callback(server.shutdown)
        return server.server_port
