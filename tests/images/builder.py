"""Runs buildah with a private image store. Base images are built locally, so that no registry is needed."""

import os
import shutil
import ssl
import subprocess
from pathlib import Path

import pytest

from shardwright import __version__
from tests.sandbox.processes import REPOSITORY, find_tool

PYTHON_BASE = "localhost/base/python"
BUILD_TOOLS = ("buildah", "debootstrap", "micromamba")

_PYTHON_VERSION = (REPOSITORY / ".python-version").read_text().strip()
_ROOTFS_ARCHIVE = REPOSITORY / f".tools/debian-python{_PYTHON_VERSION}.tar"  # cached between runs
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def skip_unless_available(*programs):
    """Skip the test unless it runs as root and all of `programs` are installed."""
    try:
        for program in programs:
            find_tool(program)
    except FileNotFoundError:
        pytest.skip(f"needs {program}")
    if os.geteuid():
        pytest.skip("needs root")


class ImageBuilder:
    def __init__(self, directory):
        self._directory = directory
        storage_config = directory / "storage.conf"
        storage_config.write_text(
            f'[storage]\ndriver = "vfs"\ngraphroot = "{directory}/store"\nrunroot = "{directory}/run"\n'
        )
        self._env = {name: value for name, value in os.environ.items() if name not in ("REGISTRY", "TAG")}
        self._env |= {"CONTAINERS_STORAGE_CONF": str(storage_config), "BUILDAH_ISOLATION": "chroot"}
        self._env["BUILDER"] = "buildah"
        self._build_python_base()

    def run_buildah(self, *args):
        return self._run_command(["buildah", *args])

    def build_image(self, image, base):
        """Run images/build.sh, as `make images` does, and return the image reference."""
        output = self._run_command([REPOSITORY / "images/build.sh", image], {f"{image.upper()}_BASE": base})
        reference = output.splitlines()[-1]
        assert reference.endswith(f":{__version__}")
        return reference

    def derive_image(self, reference, base, script, *config_args):
        """Run `script` in a container of `base`, and commit the result as `reference`."""
        container = self.create_container(base)
        self.run_buildah("run", container, "--", "sh", "-ec", script)
        self.run_buildah("config", f"--label=base={base}", *config_args, container)
        self.run_buildah("commit", "--rm", container, reference)
        return reference

    def create_container(self, image):
        return self.run_buildah("from", "--pull-never", image)

    def _build_python_base(self):
        if not _ROOTFS_ARCHIVE.exists():
            self._build_rootfs_archive()
        container = self.create_container("scratch")
        self.run_buildah("add", container, _ROOTFS_ARCHIVE, "/")
        # pip in the image gets this machine's CA bundle, so that it works behind the same proxy.
        ca_bundle = Path(os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile).resolve()
        self.run_buildah("copy", container, ca_bundle, "/etc/trusted.pem")
        self.run_buildah("config", f"--env=PATH={_PATH}", "--env=PIP_CERT=/etc/trusted.pem", container)
        self.run_buildah("commit", "--rm", container, PYTHON_BASE)

    def _build_rootfs_archive(self):
        """Archive a minimal Debian with Python in /usr/local, as in the `python:slim` images.

        Debian's own Python is older than the project requires, so the interpreter comes from conda-forge.
        """
        rootfs, python_prefix = self._directory / "debian", self._directory / "python"
        self._run_command(["debootstrap", "--variant=minbase", "bookworm", rootfs])
        self._run_command(
            [
                *("micromamba", "create", "--yes", "--prefix", python_prefix),
                *("--relocate-prefix", "/usr/local", "--override-channels", "--channel", "conda-forge"),
                *(f"python={_PYTHON_VERSION}", "python-gil", "pip"),
            ]
        )
        shutil.rmtree(rootfs / "usr/local")
        python_prefix.rename(rootfs / "usr/local")
        archive = self._directory / "rootfs.tar"
        self._run_command(["tar", "-C", rootfs, "--exclude=*.deb", "-cf", archive, "."])
        _ROOTFS_ARCHIVE.parent.mkdir(exist_ok=True)
        shutil.move(archive, _ROOTFS_ARCHIVE)

    def _run_command(self, argv, env=None):
        result = subprocess.run(
            argv, env=self._env | (env or {}), capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, f"{argv}:\n{result.stdout[-2000:]}\n{result.stderr[-3000:]}"
        return result.stdout.strip()
