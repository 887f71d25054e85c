"""Fixtures for tests on the real control plane. The sandbox is imported only by a run that uses it."""

import pytest

LOG_TAIL_LENGTH = 6000


@pytest.fixture(scope="session")
def control_plane():
    from tests.sandbox.control_plane import ControlPlane

    with ControlPlane() as plane:
        yield plane


@pytest.fixture
def sandbox(control_plane):
    from tests.sandbox.sandbox import Sandbox

    with Sandbox(control_plane) as active_sandbox:
        yield active_sandbox


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Add the tail of each sandbox log to the report of a failed test."""
    report = yield
    if report.failed and call.when == "call" and (active_sandbox := item.funcargs.get("sandbox")):
        report.sections += [
            (name, log[-LOG_TAIL_LENGTH:]) for name, log in active_sandbox.logs().items() if log
        ]
    return report
