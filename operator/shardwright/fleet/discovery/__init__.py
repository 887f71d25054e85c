"""Discovery of the GPUs of the local node, with one module per vendor.

The agent (a DaemonSet) uses it to report a node's GPUs. The launcher (PID 1 of a vLLM pod) uses it to verify
the GPUs that were allocated to the pod.
"""

from shardwright.fleet.discovery.discover import discover_gpus as discover_gpus
from shardwright.fleet.discovery.discover import discover_visible_gpus as discover_visible_gpus
from shardwright.fleet.discovery.types import DiscoveryError as DiscoveryError
