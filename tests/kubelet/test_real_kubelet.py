"""Runs the chart's pods from the built operator image, under containerd and a real kubelet."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.images.builder import BUILD_TOOLS, PYTHON_BASE, ImageBuilder, skip_unless_available
from tests.kubelet.node import CNI_PLUGINS, PAUSE_IMAGE
from tests.sandbox.processes import REPOSITORY, create_scratch_directory

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.timeout(1800)]

ISOLATION_SCRIPT = Path(__file__).with_name("contained.sh")


def build_pause_image(builder):
    container = builder.create_container("scratch")
    builder.run_buildah("copy", container, Path(shutil.which("catatonit")).resolve(), "/pause")
    builder.run_buildah("config", '--entrypoint=["/pause", "-P"]', container)
    builder.run_buildah("commit", "--rm", container, PAUSE_IMAGE)
    return PAUSE_IMAGE


def test_chart_pods_reconcile_deployment_under_real_kubelet():
    skip_unless_available(
        *BUILD_TOOLS, "containerd", "runc", "catatonit", str(CNI_PLUGINS / "bridge"), "kubelet"
    )
    preflight = subprocess.run([ISOLATION_SCRIPT, "true"], capture_output=True, text=True, check=False)
    if preflight.returncode:
        pytest.skip(f"a kubelet cannot be isolated on this machine: {preflight.stderr.strip()}")
    with create_scratch_directory() as directory:
        builder = ImageBuilder(directory)
        for index, image in enumerate(
            (build_pause_image(builder), builder.build_image("operator", PYTHON_BASE))
        ):
            builder.run_buildah("push", image, f"docker-archive:{directory}/{index}.tar:{image}")
        scenario = [sys.executable, "-m", "tests.kubelet.scenario", directory]
        result = subprocess.run([ISOLATION_SCRIPT, *scenario], cwd=REPOSITORY, check=False)
        assert result.returncode == 0, [log.read_text()[-3000:] for log in directory.glob("*.log")]
