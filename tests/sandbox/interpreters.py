"""Python interpreters other than the one that runs the tests."""

import os
import subprocess

from tests.engine.environment import REPOSITORY


def run_find_python(version, directory, env):
    script = REPOSITORY / "tests/sandbox/find-python"
    return subprocess.run([script, version], cwd=directory, env=env, capture_output=True, text=True)


def find_python(version):
    """Return the path of an interpreter of `version`, which is installed into the checkout if missing."""
    result = run_find_python(version, REPOSITORY, os.environ | {"PYTHON": ""})
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
