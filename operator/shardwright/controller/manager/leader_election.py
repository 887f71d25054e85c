"""Leader election on a Lease.

The client library's implementation sets no request timeout and exits on a connection error. A leader must
also know, from its own clock, when to stop writing.
"""

import logging
import secrets
import socket
import threading
import time

from shardwright.api.kinds import LEASE, Object
from shardwright.controller.settings import OperatorSettings
from shardwright.k8s.client import KubeClient, KubeError
from shardwright.k8s.time import format_timestamp

log = logging.getLogger(__name__)


class LeaderElector:
    """Acquires and renews the operator's Lease in a background thread."""

    def __init__(self, kube: KubeClient, settings: OperatorSettings) -> None:
        self._kube = kube
        self._namespace, self._lease_name = settings.namespace, settings.leader_election.lease_name
        self._lease_seconds = settings.leader_election.lease_seconds
        self._identity = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self._term = 0
        self._renew_deadline = 0.0  # monotonic time at which this process stops acting as the leader
        self._observed_spec: Object = {}
        self._observed_at = 0.0  # monotonic time at which the Lease's spec last changed
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._run_election, name="election", daemon=True)

    def start_election(self) -> None:
        self._thread.start()

    def is_alive(self) -> bool:
        """Return False if the thread has died. Waiting for the CRDs, before it starts, is healthy."""
        return self._thread.ident is None or self._thread.is_alive()

    def get_term(self) -> int | None:
        """Return a number that increases each time this process is elected, or None on a standby."""
        is_leader = time.monotonic() < self._renew_deadline and not self._stop_requested.is_set()
        return self._term if is_leader else None

    def release_lease(self) -> None:
        """Stop leading and clear the Lease's holder, so that a standby need not wait for it to expire."""
        self._stop_requested.set()
        self._thread.join(self._lease_seconds)

    def _run_election(self) -> None:
        while True:
            is_stopping = self._stop_requested.is_set()
            try:
                if is_stopping:
                    self._clear_holder()
                else:
                    self._try_acquire_or_renew()
            except KubeError as error:
                if error.status != 409:  # a conflict means that another candidate wrote first
                    log.warning("Lease %s/%s: %s", self._namespace, self._lease_name, error)
            if is_stopping:
                return
            self._stop_requested.wait(self._lease_seconds / 6)

    def _try_acquire_or_renew(self) -> None:
        started_at = time.monotonic()
        lease = self._kube.get_object(LEASE, self._namespace, self._lease_name)
        spec = lease["spec"] if lease else {}
        if spec != self._observed_spec:
            self._observed_spec, self._observed_at = spec, time.monotonic()
        holder = spec.get("holderIdentity")
        # Expiry is measured on the local clock, so clock skew between candidates does not matter.
        expires_at = self._observed_at + spec.get("leaseDurationSeconds", self._lease_seconds)
        if holder and holder != self._identity and time.monotonic() < expires_at:
            self._renew_deadline = 0
            return
        now = format_timestamp(time.time(), "microseconds")
        new_spec = spec | {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._lease_seconds,
            "renewTime": now,
        }
        if holder != self._identity:
            new_spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        if lease:
            self._kube.replace_object(LEASE, lease | {"spec": new_spec})
        else:
            metadata = {"namespace": self._namespace, "name": self._lease_name}
            self._kube.create_object(LEASE, {"metadata": metadata, "spec": new_spec})
        if self.get_term() is None:
            self._term += 1
            log.info("elected as %s", self._identity)
        # The last third of the lease duration is left for in-flight writes to complete.
        self._renew_deadline = started_at + self._lease_seconds * 2 / 3

    def _clear_holder(self) -> None:
        lease = self._kube.get_object(LEASE, self._namespace, self._lease_name)
        if lease and lease["spec"].get("holderIdentity") == self._identity:
            self._kube.replace_object(LEASE, lease | {"spec": lease["spec"] | {"holderIdentity": ""}})
