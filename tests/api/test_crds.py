"""The real API server with the generated CRDs, and the pydantic schemas, accept the same specs."""

from pathlib import Path

import pytest

from shardwright.api.model_deployment import ModelDeployment
from shardwright.errors import InputError
from shardwright.utils.schema import validate_input
from tests.sandbox.api import ApiError

ROOT = Path(__file__).parents[2]
KEY_REF = {"name": "keys", "key": "token"}


def build_deployment(name="demo", source="org/model", model=(), **spec):
    return {
        "apiVersion": "shardwright.dev/v1alpha1",
        "kind": "ModelDeployment",
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"model": {"source": source, **dict(model)}, **spec},
    }


FULL_DEPLOYMENT = build_deployment(
    source="hf://org/model",
    model={
        "revision": "refs/pr/1",
        "servedName": "chat",
        "tokenSecretRef": KEY_REF,
        "trustRemoteCode": True,
        "cache": {"claimName": "cache"},
    },
    replicas=0,
    objective="latency",
    workload={"inputTokens": 1, "outputTokens": 2, "concurrency": 3, "maxContext": 4096},
    targets={"timeToFirstTokenMs": 500, "timePerOutputTokenMs": 20.5},
    gpus={
        "max": 8,
        "fill": True,
        "products": ["H100"],
        "mix": "never",
        "nodeSelector": {"pool": "a"},
        "tolerations": [{"key": "a", "operator": "Exists"}],
    },
    parallelism={"tensor": 2, "pipeline": 2, "data": 1, "expert": False},
    mitigations={"policy": "flagsOnly", "maxOverheadPercent": 5},
    disaggregation={"connector": "mooncake", "prefill": {"replicas": 2, "gpus": {"max": 2}}, "decode": {}},
    routing={"mode": "router", "routerReplicas": 2},
    rollout={"maxSurge": 2, "maxUnavailable": 0, "progressDeadlineSeconds": 60, "drainSeconds": 0},
    auth={"apiKeySecretRef": KEY_REF},
    engine={
        "image": "registry.example/engine:1",
        "args": ["--seed", "1"],
        "env": [{"name": "A", "value": "b"}, {"name": "C", "valueFrom": {"secretKeyRef": KEY_REF}}],
        "dtype": "float32",
        "kvCacheDtype": "fp8",
        "eager": True,
        "gpuMemoryUtilization": 0.9,
        "maxNumSeqs": 4,
        "pod": {
            "labels": {"team": "a"},
            "resources": {"requests": {"cpu": 2, "memory": "4Gi"}},
            "mounts": [{"mountPath": "/templates", "configMapName": "templates"}],
        },
        "overrides": [{"match": {"vendor": "amd", "products": ["MI300X"], "role": "decode"}, "image": "x"}],
    },
)


@pytest.mark.cluster
@pytest.mark.parametrize(
    "body",
    [
        build_deployment(),
        build_deployment(source="pvc://weights/a/b"),
        build_deployment(source="file:///models/a b"),
        FULL_DEPLOYMENT,
    ],
)
def test_api_server_applies_same_defaults_as_schema(control_plane, body):
    stored = control_plane.api.create(body, dryRun="All")
    assert stored["spec"]["rollout"].keys() >= {"maxSurge", "drainSeconds"}
    assert (
        validate_input(ModelDeployment, stored, "stored").spec
        == validate_input(ModelDeployment, body, "submitted").spec
    )


INVALID_DEPLOYMENTS = {
    "name": build_deployment(name="1st.model"),
    "source": build_deployment(source="https://example.com/model"),
    "absolute path": build_deployment(source="/etc/passwd"),
    "relative path": build_deployment(source="./model"),
    "parent segment": build_deployment(source="file:///models/../etc"),
    "parent segment in a claim": build_deployment(source="pvc://weights/.."),
    "empty source": build_deployment(source=""),
    "revision": build_deployment(model={"revision": "a/../../b"}),
    "two caches": build_deployment(model={"cache": {"claimName": "a", "hostPath": "/b"}}),
    "no cache": build_deployment(model={"cache": {}}),
    "cache path": build_deployment(model={"cache": {"hostPath": "/a/../b"}}),
    "replicas": build_deployment(replicas=-1),
    "objective": build_deployment(objective="speed"),
    "tensor": build_deployment(parallelism={"tensor": 0}),
    "utilization": build_deployment(engine={"gpuMemoryUtilization": 0}),
    "unknown key": build_deployment(replica=2),
    "surge": build_deployment(rollout={"maxSurge": "25%"}),
    "no surge and no unavailability": build_deployment(rollout={"maxSurge": 0, "maxUnavailable": 0}),
    "pool without picker": build_deployment(routing={"mode": "inferencePool"}),
    "disaggregation without router": build_deployment(disaggregation={}, routing={"mode": "service"}),
    "reserved label": build_deployment(engine={"pod": {"labels": {"shardwright.dev/leader": "true"}}}),
    "two values": build_deployment(
        engine={"env": [{"name": "A", "value": "", "valueFrom": {"secretKeyRef": KEY_REF}}]}
    ),
    "no volume": build_deployment(engine={"pod": {"mounts": [{"mountPath": "/a"}]}}),
    "quantity": build_deployment(engine={"pod": {"resources": {"limits": {"memory": "4 GB"}}}}),
    "negative quantity": build_deployment(engine={"pod": {"resources": {"requests": {"cpu": -1}}}}),
    "root": build_deployment(engine={"pod": {"securityContext": {"runAsUser": 0}}}),
}


@pytest.mark.cluster
@pytest.mark.parametrize("body", INVALID_DEPLOYMENTS.values(), ids=INVALID_DEPLOYMENTS)
def test_invalid_spec_is_rejected_by_api_server_and_schema(control_plane, body):
    with pytest.raises(ApiError) as exc_info:
        control_plane.api.create(body, dryRun="All")
    assert exc_info.value.status in (400, 422)
    with pytest.raises(InputError):
        validate_input(ModelDeployment, body, "submitted")
