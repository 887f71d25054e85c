import pytest

from shardwright.api import kinds
from shardwright.controller.cache.pod_info import parse_pod
from shardwright.controller.cache.store import ObjectStore
from shardwright.controller.scheduling import quota

GPU_QUOTA = "requests.nvidia.com/gpu"


def build_metadata(name):
    times = {"creationTimestamp": "2027-01-01T00:00:00Z"}
    return {"name": name, "namespace": "n", "uid": name, "resourceVersion": "1", **times}


def build_pod(name):
    container = {"name": "c", "image": "i", "resources": {"requests": {"nvidia.com/gpu": "1"}}}
    return {
        "metadata": build_metadata(name),
        "spec": {"nodeName": "a", "containers": [container]},
        "status": {},
    }


@pytest.mark.parametrize(
    ("cached_pods", "expected"), [(["freed", "old"], 1), (["freed", "old", "new"], 0), (["old", "new"], 0)]
)
def test_compute_remaining_quota_subtracts_freed_pod_once_even_if_deleted(cached_pods, expected):
    store = ObjectStore()
    counts = {"hard": {GPU_QUOTA: "2"}, "used": {GPU_QUOTA: "2"}}
    store.put_object(
        kinds.QUOTA, {"metadata": build_metadata("q"), "spec": {"hard": counts["hard"]}, "status": counts}
    )
    for name in cached_pods:
        store.put_object(kinds.POD, build_pod(name))
    freed_pods = [parse_pod(build_pod("freed"))]
    assert quota.compute_remaining_quota(
        quota.get_namespace_quotas(store, "n", 0, freed_pods), freed_pods
    ) == {GPU_QUOTA: expected}
