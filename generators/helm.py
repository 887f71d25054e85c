"""Renders the chart with `helm template`."""

import json
import subprocess
from pathlib import Path

from tests.sandbox.processes import REPOSITORY, find_tool

CHART = Path("charts/shardwright")
NAMESPACE = "shardwright-system"


def run_helm_template(values, namespace=NAMESPACE):
    """Return the chart's manifests as YAML text. Raise RuntimeError with Helm's message if it fails."""
    command = [find_tool("helm"), "template", "shardwright", REPOSITORY / CHART, "--namespace", namespace]
    result = subprocess.run(
        [*command, "--values=-"], input=json.dumps(values), capture_output=True, text=True, check=False
    )
    if result.returncode:
        raise RuntimeError(result.stderr)
    return result.stdout
