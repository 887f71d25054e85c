"""Restricts each replica to the nodes that can mount its PersistentVolumeClaims.

With `engine.overrides`, the claims depend on a replica's role (`prefill`, `decode` or `both`) and GPU
products (models, such as `H100 SXM`). A replica that mixes products mounts the claims of one of them, and the
planner restricts it to the nodes that are eligible for all of them.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from shardwright.api import kinds
from shardwright.api.kinds import Object
from shardwright.controller.cache.object_info import NodeInfo
from shardwright.controller.cache.store import ObjectStore
from shardwright.controller.scheduling.node_availability import NodeAvailability
from shardwright.controller.scheduling.node_filters import matches_node_selector_term
from shardwright.k8s.client import KubeClient
from shardwright.planner.schema.node_filters import PodShape
from shardwright.planner.schema.plan import Replica, Role

ClaimLookup = Callable[[PodShape], Collection[str]]  # returns the names of the claims that a pod mounts


@dataclass(frozen=True)
class ClaimedVolume:
    """A PersistentVolumeClaim, with the topology of the volume that it is bound to."""

    claim_name: str
    node_selector_terms: Sequence[Object] = ()  # unless empty, a node must match one of them
    is_read_write_once: bool = False
    attached_node: str | None = None  # set only for a ReadWriteOnce volume
    missing_claim_message: str | None = None  # set if the claim does not exist or is being deleted

    def get_rejection_reason(self, node: NodeInfo) -> str | None:
        """Return why a pod on `node` cannot mount this volume, or None if it can."""
        if self.missing_claim_message:
            return f"volume {self.claim_name} does not exist"
        terms = self.node_selector_terms
        if terms and not any(matches_node_selector_term(term, node) for term in terms):
            return f"does not match the node affinity of volume {self.claim_name}"
        if self.attached_node not in (None, node.name):
            return f"ReadWriteOnce volume {self.claim_name} is attached to node {self.attached_node}"
        return None


def fetch_volume(kube: KubeClient, namespace: str, claim_name: str) -> ClaimedVolume:
    """Read a claim and its PersistentVolume from the API server. Neither kind is cached."""
    claim = kube.get_object(kinds.VOLUME_CLAIM, namespace, claim_name)
    if claim is None or "deletionTimestamp" in claim["metadata"]:
        message = f"PersistentVolumeClaim {claim_name} does not exist in namespace {namespace}"
        return ClaimedVolume(claim_name, missing_claim_message=message)
    volume_name = claim["spec"].get("volumeName")
    volume = (kube.get_object(kinds.VOLUME, None, volume_name) if volume_name else None) or claim
    terms = volume["spec"].get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms", ())
    multi_node_modes = {"ReadWriteMany", "ReadOnlyMany"} & set(volume["spec"].get("accessModes", ()))
    return ClaimedVolume(claim_name, terms, is_read_write_once=not multi_node_modes)


def resolve_attachment(volume: ClaimedVolume, store: ObjectStore, namespace: str) -> ClaimedVolume:
    """Return `volume` with `attached_node` set to the node of an active pod that mounts it."""
    if not volume.is_read_write_once:
        return volume
    pods = store.list_by_index(kinds.POD, "volume", namespace, volume.claim_name)
    node_names = (pod.node for pod in pods if pod.node and not pod.is_finished and not pod.deletion_timestamp)
    return replace(volume, attached_node=next(node_names, None))


def get_volume_rejection_reason(volumes: Iterable[ClaimedVolume], node: NodeInfo) -> str | None:
    """Return why `node` cannot mount the first of `volumes` that it cannot, or None."""
    return next(filter(None, (volume.get_rejection_reason(node) for volume in volumes)), None)


@dataclass(frozen=True)
class VolumeFilterResult:
    """The nodes that can mount the claims of each role and GPU product, and why the others cannot."""

    eligible_nodes: dict[tuple[Role, str], set[str]]  # for `NodeFilters.eligible_nodes`
    rejection_reasons: dict[str, str]  # by node, if it is ineligible for any role and product
    unusable_nodes: set[str]  # the nodes on which no role may use any GPU
    missing_claim_messages: list[str]  # of the claims that a pod on one of the free GPUs would mount


def filter_nodes_by_volumes(
    volumes: Mapping[str, ClaimedVolume],
    get_claims: ClaimLookup,
    roles: Sequence[Role],
    available_nodes: Mapping[str, NodeAvailability],
    store: ObjectStore,
) -> VolumeFilterResult:
    """Return the nodes on which each role can use each GPU product. `volumes` is keyed by claim name."""
    if not volumes:
        return VolumeFilterResult({}, {}, set(), [])
    nodes = [node for name in available_nodes if (node := store.get_object(kinds.NODE, "", name))]
    vendors = {
        gpu.spec.product: gpu.spec.vendor for node in available_nodes.values() for gpu in node.free_gpus
    }
    eligible_nodes: dict[tuple[Role, str], set[str]] = {}
    rejection_reasons: dict[str, str] = {}
    eligible_by_claims: dict[tuple[str, ...], set[str]] = {}
    for role in roles:
        for product, vendor in vendors.items():
            claims = tuple(get_claims(PodShape(role, vendor, (product,), 1, 0, 0)))
            if claims not in eligible_by_claims:
                mounted = [volumes[claim] for claim in claims]
                reasons = {node.name: get_volume_rejection_reason(mounted, node) for node in nodes}
                eligible_by_claims[claims] = {name for name, reason in reasons.items() if not reason}
                rejection_reasons |= {name: reason for name, reason in reasons.items() if reason}
            eligible_nodes[role, product] = eligible_by_claims[claims]
    unusable_nodes = {
        name
        for name, node in available_nodes.items()
        if not any(name in eligible_nodes[role, gpu.spec.product] for role in roles for gpu in node.free_gpus)
    }
    messages = (volumes[claim].missing_claim_message for claims in eligible_by_claims for claim in claims)
    return VolumeFilterResult(
        eligible_nodes, rejection_reasons, unusable_nodes, list(dict.fromkeys(filter(None, messages)))
    )


def attach_contended_volume(
    volumes: Iterable[ClaimedVolume],
    get_claims: ClaimLookup,
    replicas: Sequence[Replica],
    available_nodes: Mapping[str, NodeAvailability],
) -> ClaimedVolume | None:
    """Return the first unattached ReadWriteOnce volume that `replicas` mount on several nodes, or None.

    The result is attached to whichever of those nodes has the most free GPUs.
    """
    for volume in volumes:
        if volume.is_read_write_once and volume.attached_node is None:
            node_names = dict.fromkeys(
                name
                for replica in replicas
                for name in replica.nodes
                if volume.claim_name in get_claims(PodShape.from_replica(replica, name))
            )
            if len(node_names) > 1:
                best_node = max(node_names, key=lambda name: available_nodes[name].free_gpu_count)
                return replace(volume, attached_node=best_node)
    return None
