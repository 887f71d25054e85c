"""Simulates cluster DNS and kube-proxy, from the EndpointSlices that the real controller writes."""

import contextlib
import functools
import itertools
import os
import threading

from tests.sandbox.api import Watch
from tests.sandbox.control_plane import API_SERVICE_IP
from tests.sandbox.network import Relay


class Services(contextlib.ExitStack):
    def __init__(self, control_plane, network):
        super().__init__()
        self._network = network
        self._lock = threading.RLock()
        self._relays = {}
        self._hosts_files = {}
        self._round_robin_counter = itertools.count()
        self.callback(self._sync_relays, ())
        self._services = Watch(control_plane.api, "Service", self._sync_relays_and_hosts_files)
        self._slices = Watch(control_plane.api, "EndpointSlice", self._sync_relays_and_hosts_files)
        for watch in (self._services, self._slices):
            watch.start()
            self.callback(watch.close)
        self.enter_context(network.forward_to_host(control_plane.port, (API_SERVICE_IP, 443)))

    @contextlib.contextmanager
    def maintain_hosts_file(self, path, namespace, pod_entry):
        """Keep a pod's /etc/hosts up to date with the records that cluster DNS would serve."""
        with self._lock:
            path.touch()
            self._hosts_files[path] = (namespace, pod_entry)
            self._sync_relays_and_hosts_files()
        try:
            yield path
        finally:
            with self._lock:
                del self._hosts_files[path]

    def open_connection(self, namespace, name, port):
        """Connect to a ready endpoint in round-robin order, or else to a terminating one that is serving."""
        ready, terminating = [], []
        for service in self._list_services():
            if (service["metadata"]["namespace"], service["metadata"]["name"]) != (namespace, name):
                continue
            names = {entry.get("name", "") for entry in service["spec"]["ports"] if entry["port"] == port}
            for endpoint, ports in self._iter_endpoints(service):
                addresses = [
                    (endpoint["addresses"][0], slice_port["port"])
                    for slice_port in ports
                    if slice_port["name"] in names
                ]
                if endpoint["conditions"].get("ready"):
                    ready += addresses
                elif endpoint["conditions"].get("serving"):
                    terminating += addresses
        if not (targets := ready or terminating):
            raise ConnectionRefusedError(f"service {namespace}/{name} has no endpoint on port {port}")
        return self._network.open_connection(targets[next(self._round_robin_counter) % len(targets)])

    def _list_services(self):
        return list(self._services.objects.values())

    def _iter_endpoints(self, service):
        owner = (service["metadata"]["namespace"], service["metadata"]["name"])
        for endpoint_slice in list(self._slices.objects.values()):
            metadata = endpoint_slice["metadata"]
            if (metadata["namespace"], metadata["labels"].get("kubernetes.io/service-name")) == owner:
                for endpoint in endpoint_slice.get("endpoints") or ():
                    yield endpoint, endpoint_slice.get("ports") or ()

    def _iter_dns_records(self):
        for service in self._list_services():
            name, namespace = service["metadata"]["name"], service["metadata"]["namespace"]
            if (address := service["spec"].get("clusterIP", "None")) != "None":
                yield address, name, namespace
                continue
            for endpoint, _ in self._iter_endpoints(service):
                if endpoint["conditions"].get("ready"):
                    yield endpoint["addresses"][0], name, namespace
                    if "hostname" in endpoint:
                        yield endpoint["addresses"][0], f"{endpoint['hostname']}.{name}", namespace

    def _sync_relays_and_hosts_files(self, *_):
        with self._lock:
            self._sync_relays(self._list_services())
            records = list(self._iter_dns_records())
            for path, (pod_namespace, pod_entry) in self._hosts_files.items():
                lines = ["127.0.0.1 localhost", pod_entry]
                for address, name, namespace in records:
                    names = [f"{name}.{namespace}{suffix}" for suffix in (".svc.cluster.local", ".svc", "")]
                    lines.append(" ".join([address, *names, *([name] if namespace == pod_namespace else [])]))
                # Pods bind-mount this inode and may be reading it, so write once and never shrink the file.
                with path.open("r+b", buffering=0) as file:
                    file.write("\n".join([*lines, ""]).encode().ljust(os.fstat(file.fileno()).st_size, b"\n"))

    def _sync_relays(self, services):
        desired = {
            (service["spec"]["clusterIP"], port["port"]): service["metadata"]
            for service in services
            if service["spec"].get("clusterIP", "None") not in ("None", API_SERVICE_IP)
            for port in service["spec"]["ports"]
        }
        with self._lock:
            for address in self._relays.keys() - desired.keys():
                self._relays.pop(address).close()
            for address in desired.keys() - self._relays.keys():
                metadata = desired[address]
                connect = functools.partial(
                    self.open_connection, metadata["namespace"], metadata["name"], address[1]
                )
                self._relays[address] = Relay(self._network.create_listener(address), connect)
