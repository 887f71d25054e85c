"""Assertions on samples of the data that earlier releases stored."""

from shardwright.api.gpu_node import GPUNode
from shardwright.controller.revision import Revision


def assert_preserved(actual, stored, path=""):
    """Assert that `actual` has every value of `stored`. It may have additional keys."""
    if isinstance(stored, dict):
        assert isinstance(actual, dict), path
        for key, value in stored.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_preserved(actual[key], value, f"{path}.{key}")
    elif isinstance(stored, list):
        assert isinstance(actual, list), path
        assert len(actual) == len(stored), path
        for index, (actual_item, stored_item) in enumerate(zip(actual, stored, strict=True)):
            assert_preserved(actual_item, stored_item, f"{path}[{index}]")
    elif ".resources." in path and type(stored) is int:
        assert actual in (stored, str(stored)), path  # the schema converts an integer quantity to a string
    else:
        assert (actual, isinstance(actual, bool)) == (stored, isinstance(stored, bool)), path


def assert_gpu_node_preserved(stored):
    sections = {key: stored[key] for key in ("spec", "status")}
    assert_preserved(GPUNode.model_validate(sections).model_dump(mode="json"), sections)


def assert_revision_unchanged(stored_revision, deployment):
    """Assert that this release computes `stored_revision` for `deployment`, so that it restarts no pod.

    This fails for every sample if `revision.VERSION` is incremented. That change must then test instead that
    the operator adopts the pods of the previous version.
    """
    assert str(Revision.from_deployment(deployment)) == stored_revision
