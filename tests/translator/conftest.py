import pytest

from shardwright.translator import checker, registry
from shardwright.translator.remedies import support_matrix


class _UniversalSupportMatrix:
    """Contains every remedy for every architecture."""

    def get(self, *_):
        return self

    def __contains__(self, _):
        return True


@pytest.fixture(autouse=True)
def isolated_translator(monkeypatch):
    """These tests modify the support matrix and the registry, which memoized verdicts depend on."""
    monkeypatch.setattr(registry, "_constraints_by_architecture", {})
    _clear_verdict_caches()
    yield
    _clear_verdict_caches()


@pytest.fixture
def all_remedies_verified(monkeypatch):
    """Offer every plugin remedy, so that shapes are tested independently of the support matrix."""
    monkeypatch.setattr(support_matrix, "VERIFIED_REMEDIES", _UniversalSupportMatrix())


def _clear_verdict_caches():
    checker._build_verdict.cache_clear()
    checker._resolve_memoized.cache_clear()
