import ctypes

import pynvml
import pytest

from tests.agent.fake_nvml import LIBRARY, RESULTS_ENV, FakeNVML


@pytest.fixture(scope="session")
def nvml_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nvml")
    FakeNVML([]).write_environment(directory)
    return directory


@pytest.fixture(autouse=True)
def install_nvml(nvml_directory, monkeypatch):
    """Load the fake library into pynvml. It reports no driver until the fixture is given a FakeNVML."""

    def install(fake_nvml):
        monkeypatch.setenv(RESULTS_ENV, fake_nvml.write_environment(nvml_directory)[RESULTS_ENV])

    monkeypatch.setattr(pynvml, "nvmlLib", library := ctypes.CDLL(nvml_directory / LIBRARY))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    yield install
    assert library.fakeGetInitCount() == 0, "nvmlInit was called without a matching nvmlShutdown"
