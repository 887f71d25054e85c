"""Runs the manual's commands in a copy of the checkout, with simulated GPUs and no real cluster."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from shardwright.fleet.loader import load_node_report
from tests.agent import fake_nvml
from tests.docs.pages import ROOT

REGISTRY = "localhost/reader"
FLEET = {"nodes": [{"name": "host", "gpus": [{"product": "H100", "count": 8}]}]}
DEPLOYMENT_NAME = "qwen"
AGENTLESS_NODE_NAME = "agentless"

# Placeholder pattern -> value, applied in order.
_PLACEHOLDER_VALUES = {
    r"registry\.example\.com/shardwright|(?<=REGISTRY=)\.\.\.": REGISTRY,
    r"--node NAME": f"--node {AGENTLESS_NODE_NAME}",
    r"--fleet FILE": "--fleet host.json",
    r"--config FILE": "--config settings.json",
    r"\bNAME\b": DEPLOYMENT_NAME,
    r"\bMODEL\b": "benchmarks/models/qwen3-32b",
    r"\bCOMMAND\b": "plan",
    r"\bPRODUCT\b": "H100",
    r"\bN\b": "2",
}
_EXTERNAL_ADDRESS_PATTERN = re.compile(
    r"://|\.(com|org|io|co|internal)\b|\b\d+\.\d+\.\d+\.\d+\b|--(kubeconfig|server)[ =]"
)
# The copy shares this virtual environment. Without --old-file, `make` would install the copy into it.
_PRELUDE = 'set -o pipefail; make() { command make --old-file=.venv/installed "$@"; }; trap : EXIT'
_COPIED_DIRECTORIES = "benchmarks charts crds deploy docs generators images operator tests"
_REMOVED_ENV_PREFIXES = ("KUBERNETES_", "PYTEST_", "MAKE")


class Shell:
    def __init__(self, parent_directory):
        self.directory = parent_directory / "checkout"
        for name in _COPIED_DIRECTORIES.split():
            shutil.copytree(ROOT / name, self.directory / name, symlinks=True)
        for path in filter(Path.is_file, ROOT.iterdir()):
            shutil.copy(path, self.directory)
        (self.directory / ".venv").symlink_to(sys.prefix)
        (self.directory / ".tools").symlink_to(ROOT / ".tools")
        (self.directory / "host.json").write_text(json.dumps(FLEET))
        self.nvml_env = fake_nvml.write_nvml_environment(
            load_node_report(self.directory / "host.json", "host").gpus, parent_directory / "driver"
        )
        self.env = {
            name: value for name, value in os.environ.items() if not name.startswith(_REMOVED_ENV_PREFIXES)
        }
        self.env |= {
            "PATH": os.pathsep.join(
                [str(Path(sys.executable).parent), f"{ROOT}/.tools/bin", self.env["PATH"]]
            ),
            "KUBECONFIG": str(parent_directory / "no-cluster"),
            "HF_HUB_OFFLINE": "1",
            "BUILDER": "echo",
        }

    def build_argv(self, command):
        """Return the argv that runs `command`, with its placeholders replaced."""
        for placeholder, value in _PLACEHOLDER_VALUES.items():
            command = re.sub(placeholder, value, command)
        assert not _EXTERNAL_ADDRESS_PATTERN.search(command), (
            f"the command names an external address: {command}"
        )
        return ["bash", "-c", f"{_PRELUDE}; cd '{self.directory}'\n{command}"]

    def run_unchecked(self, command, **env):
        """Return the `CompletedProcess`, with stderr merged into stdout as on a terminal."""
        return subprocess.run(
            self.build_argv(command),
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run_command(self, command, **env):
        """Return the output of `command`, which must exit with code 0."""
        result = self.run_unchecked(command, **env)
        assert result.returncode == 0, f"{command}\n{result.stdout[-4000:]}"
        return result.stdout


def run_uv(*args):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *args], check=True)
