"""Simulates a storage provisioner."""

from tests.sandbox.waiting import wait_until

_ACCESS_MODES = {"accessModes": ["ReadWriteMany"]}


def add_volume(sandbox, claim):
    """Create a PersistentVolume that is pre-bound to `claim`, and return its host directory."""
    directory = sandbox.get_claim_directory(claim)
    spec = {
        "capacity": {"storage": "1Ti"},
        "hostPath": {"path": str(directory)},
        "claimRef": {"namespace": sandbox.namespace, "name": claim},
    }
    metadata = {"name": f"{sandbox.namespace}-{claim}"}
    sandbox.api.create(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec | _ACCESS_MODES}
    )
    return directory


def add_claim(sandbox, name):
    """Create a bound PersistentVolumeClaim, and return its host directory."""
    directory = add_volume(sandbox, name)
    spec = {"resources": {"requests": {"storage": "1Gi"}}} | _ACCESS_MODES
    sandbox.api.create(
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}
    )
    wait_until(lambda: sandbox.api.get("PersistentVolumeClaim", name)["status"]["phase"] == "Bound")
    return directory
