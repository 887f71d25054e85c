import os
from pathlib import Path

import pytest

from tests.engine.environment import REPOSITORY
from tests.gpu.device import NoDeviceError, create_cpu_device, find_real_device
from tests.gpu.report import Report

REPORT_PATH = Path(os.environ.get("GPU_REPORT", REPOSITORY / "build/gpu-report.md"))
_GPU_REPORT_KEY = pytest.StashKey()


@pytest.fixture(scope="session")
def device(request, tmp_path_factory):
    """Parametrized indirectly with "gpu" or "cpu"."""
    if request.param == "cpu":
        return create_cpu_device(tmp_path_factory.mktemp("nvml"))
    try:
        return find_real_device()
    except NoDeviceError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def report(device, pytestconfig, tmp_path_factory):
    if not device.is_real:
        return Report(tmp_path_factory.mktemp("report") / REPORT_PATH.name, device)
    return pytestconfig.stash.setdefault(_GPU_REPORT_KEY, Report(REPORT_PATH, device))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    result = yield
    if call.excinfo and (report := item.funcargs.get("report")):
        report.add_error(f"{item.name}: {result.outcome}", call.excinfo.exconly())
    return result


def pytest_terminal_summary(terminalreporter, config):
    if _GPU_REPORT_KEY in config.stash:
        terminalreporter.write_line(f"Report: {REPORT_PATH}")
