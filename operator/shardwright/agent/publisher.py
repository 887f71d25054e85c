"""Writes a node's report to the status of its GPUNode, with a minimum of API requests.

The report lists the node's hardware. A GPUNode is the cluster-scoped custom resource with the Node's name. A
simulated report comes from a file instead of from real hardware.
"""

import logging
import time
from typing import Any

from pydantic import ValidationError

from shardwright.api.gpu_node import HEARTBEAT_SECONDS
from shardwright.api.kinds import GPU_NODE, NODE, Object
from shardwright.errors import InputError
from shardwright.fleet.node_report import NodeReport
from shardwright.k8s.client import KubeClient
from shardwright.k8s.time import format_timestamp

log = logging.getLogger(__name__)


def build_gpu_node_status(report: NodeReport) -> dict[str, Any]:
    """Return `report` as a GPUNode status whose `heartbeatTime` is the current time."""
    return report.model_dump(mode="json", exclude_defaults=True) | _build_heartbeat()


class ReportPublisher:
    """Writes the whole status when the report changes, and otherwise only a periodic heartbeat."""

    def __init__(self, kube: KubeClient, node_name: str) -> None:
        self._kube = kube
        self._node_name = node_name
        self._stored_report: NodeReport | None = None  # None if the stored status is unknown
        self._last_write_at = float("-inf")
        self._has_seen_node = False

    def publish_report(self, report: NodeReport, now: float) -> None:
        """Update the GPUNode. `now` is monotonic time. After an error, the next call reads it again."""
        stored_report, self._stored_report = self._stored_report, None
        if stored_report is None or not self._has_seen_node:
            stored_report = _parse_stored_report(self._ensure_gpu_node(report.simulated))
        if stored_report != report:
            self._patch_status(
                [{"op": "add", "path": "/status", "value": build_gpu_node_status(report)}], now
            )
            log.info("reported %s: %s", self._node_name, "; ".join([report.summary, *report.faults]))
            stored_report = report
        elif now - self._last_write_at >= HEARTBEAT_SECONDS:
            stored_report = _parse_stored_report(self._patch_status({"status": _build_heartbeat()}, now))
        self._stored_report = stored_report

    def _patch_status(self, patch: list[Any] | Object, now: float) -> Object:
        gpu_node = self._kube.patch_object(GPU_NODE, None, self._node_name, patch, "status")
        self._last_write_at = now
        return gpu_node

    def _ensure_gpu_node(self, is_simulated: bool) -> Object:
        """Return the GPUNode, creating it if needed. An existing spec is preserved.

        Its owner is the Node, so that the garbage collector deletes it with the Node.
        """
        node_references = self._get_node_references(is_simulated)
        gpu_node = self._kube.get_object(GPU_NODE, None, self._node_name)
        if gpu_node is None:
            metadata = {"name": self._node_name, "ownerReferences": node_references}
            body = {"apiVersion": GPU_NODE.api_version, "kind": GPU_NODE.kind, "metadata": metadata}
            return self._kube.create_object(GPU_NODE, body)
        current_references = gpu_node["metadata"].get("ownerReferences", [])
        if not node_references or node_references[0] in current_references:
            return gpu_node
        other_references = [owner for owner in current_references if owner["kind"] != NODE.kind]
        patch = {"metadata": {"ownerReferences": node_references + other_references}}
        return self._kube.patch_object(GPU_NODE, None, self._node_name, patch)

    def _get_node_references(self, is_simulated: bool) -> list[dict[str, str]]:
        """Return an owner reference to the Node, or none if it is simulated and not created yet."""
        node = self._kube.get_object(NODE, None, self._node_name)
        if node is None:
            if is_simulated and not self._has_seen_node:
                return []
            raise InputError(f"the cluster has no Node named {self._node_name!r}")
        self._has_seen_node = True
        uid = node["metadata"]["uid"]
        return [{"apiVersion": NODE.api_version, "kind": NODE.kind, "name": self._node_name, "uid": uid}]


def _build_heartbeat() -> dict[str, str]:
    return {"heartbeatTime": format_timestamp(time.time())}


def _parse_stored_report(gpu_node: Object) -> NodeReport | None:
    """Return the status without its heartbeat, or None if it is missing or this release cannot parse it."""
    try:
        return NodeReport.model_validate(gpu_node.get("status")).model_copy(update={"heartbeat_time": None})
    except ValidationError:
        return None
