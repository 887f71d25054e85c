"""Test parameters that select the device. A test's first parameter is the indirect `device` fixture."""

import pytest

GPU_TEST_TIMEOUT_SECONDS = 7200  # a test may wait for the servers of other cases


def run_on_gpu(name, *values):
    marks = [pytest.mark.gpu, pytest.mark.timeout(GPU_TEST_TIMEOUT_SECONDS)]
    return pytest.param("gpu", *values, id=name, marks=marks)


def run_on_cpu(*values):
    return pytest.param("cpu", *values, id="cpu", marks=pytest.mark.engine)
