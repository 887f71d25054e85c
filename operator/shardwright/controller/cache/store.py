"""The indexed object cache.

Watch events, lists and the responses to the operator's own writes all update it, in any order. Each entry
therefore keeps its resourceVersion, and an older object never replaces a newer one.

As in kube-scheduler, an assumed pod is cached before the API server confirms it; here, before it is created.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardwright.api.kinds import NETWORK_POLICY, OWNED_KINDS, POD, Object, ResourceKind
from shardwright.controller import labels
from shardwright.controller.cache.object_info import PARSERS
from shardwright.controller.cache.pod_info import parse_assumed_pod
from shardwright.k8s.client import KubeClient

ObjectKey = tuple[str, str]  # (namespace, name); the namespace is empty for a cluster-scoped kind
ChangeListener = Callable[[ResourceKind, Any, Any], None]  # (kind, old, new); None where there is no object

_TOMBSTONE_TTL_SECONDS = 600

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _CacheEntry:
    uid: str
    resource_version: int
    info: Any  # what the kind's entry in PARSERS returned


def get_object_key(raw: Object) -> ObjectKey:
    return raw["metadata"].get("namespace", ""), raw["metadata"]["name"]


def get_watch_selector(kind: ResourceKind) -> str:
    """Return the label selector with which `kind` is listed and watched. Empty selects all objects."""
    # All NetworkPolicies are cached: they are additive, so those of other owners determine which ports the
    # operator's own policies may open.
    is_restricted_to_managed = kind in OWNED_KINDS and kind is not NETWORK_POLICY
    return labels.format_selector(labels.MANAGED_BY) if is_restricted_to_managed else ""


class ObjectStore:
    """The operator's in-memory cache of watched Kubernetes objects, like client-go's `Indexer`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # hold it for a consistent view across several reads
        self.listeners: list[ChangeListener] = []  # called with `lock` held
        self._entries: defaultdict[ResourceKind, dict[ObjectKey, _CacheEntry]] = defaultdict(dict)
        self._indexes: dict[tuple[object, ...], dict[ObjectKey, Any]] = {}
        self._tombstones: dict[str, float] = {}  # UID -> monotonic time of the deletion
        self._assumed_pods: dict[ObjectKey, Object] = {}

    def get_object(self, kind: ResourceKind, namespace: str, name: str) -> Any:
        """Return the parsed object, or None."""
        entry = self._entries[kind].get((namespace, name))
        return entry and entry.info

    def list_by_index(self, kind: ResourceKind, *index_key: str) -> list[Any]:
        """Return the parsed objects that have `index_key` in their `index_keys`."""
        with self.lock:
            return list(self._indexes.get((kind, *index_key), {}).values())

    def list_all(self, kind: ResourceKind) -> list[Any]:
        with self.lock:
            return [entry.info for entry in self._entries[kind].values()]

    def put_object(self, kind: ResourceKind, raw: Object) -> None:
        """Parse and store `raw`, unless it is deleted or the cache has it at the same or a newer version."""
        key, uid = get_object_key(raw), raw["metadata"]["uid"]
        resource_version = int(raw["metadata"]["resourceVersion"])
        if not self._is_newer(kind, key, uid, resource_version):
            return
        try:
            info = PARSERS[kind]({"kind": kind.kind, "apiVersion": kind.api_version, **raw})
        except Exception:  # one malformed object must not stop a list or a watch
            log.exception("cannot parse %s %s", kind.kind, "/".join(key))
            return
        with self.lock:
            if self._is_newer(kind, key, uid, resource_version):
                self._set_entry(kind, key, _CacheEntry(uid, resource_version, info))

    def remove_object(self, kind: ResourceKind, key: ObjectKey, uid: str) -> None:
        """Remove the object at `key` if it has `uid`. An empty `uid` removes an assumed pod."""
        with self.lock:
            if uid:
                self._tombstones[uid] = time.monotonic()
            if (entry := self._entries[kind].get(key)) and entry.uid == uid:
                self._set_entry(kind, key, None)

    def assume_pod(self, pod: Object, now: float) -> None:
        """Cache a pod that is not created yet, which reserves its GPUs until the real pod replaces it."""
        key = get_object_key(pod)
        with self.lock:
            self._set_entry(POD, key, _CacheEntry("", 0, parse_assumed_pod(pod, now)))
            self._assumed_pods[key] = pod

    def get_assumed_pod(self, key: ObjectKey) -> Object | None:
        """Return the body that was passed to `assume_pod`, while the pod is still assumed."""
        return self._assumed_pods.get(key)

    def drop_assumed_pods(self) -> None:
        for key in list(self._assumed_pods):
            self.remove_object(POD, key, "")

    def sync_kind(self, kube: KubeClient, kind: ResourceKind, *, deletions_only: bool = False) -> None:
        """List `kind`, and remove the cached objects that no longer exist.

        A restarted watch does not report the deletions that it missed. With `deletions_only`, only metadata
        is listed, and no object is added or updated.
        """
        listed_uids, list_version = set(), 0
        pages = kube.list_pages(kind, metadata_only=deletions_only, labelSelector=get_watch_selector(kind))
        for page in pages:
            list_version = page.resource_version
            for raw in page.items:
                listed_uids.add(raw["metadata"]["uid"])
                if not deletions_only:
                    self.put_object(kind, raw)
        with self.lock:
            for key, entry in list(self._entries[kind].items()):
                if entry.uid and entry.uid not in listed_uids and entry.resource_version <= list_version:
                    self.remove_object(kind, key, entry.uid)
            cutoff = time.monotonic() - _TOMBSTONE_TTL_SECONDS
            self._tombstones = {
                uid: deleted_at for uid, deleted_at in self._tombstones.items() if deleted_at > cutoff
            }

    def _is_newer(self, kind: ResourceKind, key: ObjectKey, uid: str, resource_version: int) -> bool:
        cached = self._entries[kind].get(key)
        return uid not in self._tombstones and (cached is None or cached.resource_version < resource_version)

    def _set_entry(self, kind: ResourceKind, key: ObjectKey, entry: _CacheEntry | None) -> None:
        old, new = self.get_object(kind, *key), entry and entry.info
        if entry:
            self._entries[kind][key] = entry
        else:
            del self._entries[kind][key]
        if kind is POD:
            self._assumed_pods.pop(key, None)
        for index_key in dict.fromkeys(old.index_keys if old else ()):
            del self._indexes[kind, *index_key][key]
            if not self._indexes[kind, *index_key]:
                del self._indexes[kind, *index_key]
        for index_key in new.index_keys if new else ():
            self._indexes.setdefault((kind, *index_key), {})[key] = new
        if old != new:
            for listener in self.listeners:
                listener(kind, old, new)
