"""`make` creates its environment with the Python of .python-version, whatever `python3` is."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.engine.environment import REPOSITORY
from tests.sandbox.interpreters import run_find_python

VERSION = (REPOSITORY / ".python-version").read_text().strip()
INTERPRETER = Path(sys.executable).resolve()


def build_env(directory, **programs):
    """Return an environment whose PATH has only bash and `programs`."""
    (directory / "bin").mkdir()
    for name, target in (programs | {"bash": shutil.which("bash")}).items():
        (directory / "bin" / name).symlink_to(target)
    return os.environ | {"PATH": str(directory / "bin"), "PYTHON": ""}


def test_project_files_require_the_version_in_python_version():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())
    assert project["project"]["requires-python"] == f">={VERSION}"
    assert project["tool"]["mypy"]["python_version"] == VERSION
    assert project["tool"]["ruff"]["target-version"] == f"py{VERSION.replace('.', '')}"
    assert f"python:{VERSION}-slim" in (REPOSITORY / "images/operator.Dockerfile").read_text()


def test_find_python_skips_broken_candidate(tmp_path):
    env = build_env(tmp_path, python3=INTERPRETER, **{f"python{VERSION}": shutil.which("false")})
    assert Path(run_find_python(VERSION, tmp_path, env).stdout.strip()).resolve() == INTERPRETER


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [("", "Python 3.99 is not on PATH"), ("python3", "PYTHON=python3 is not Python 3.99")],
)
def test_find_python_rejects_other_version(tmp_path, override, expected_message):
    result = run_find_python(
        "3.99", tmp_path, build_env(tmp_path, python3=INTERPRETER) | {"PYTHON": override}
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert expected_message in result.stderr


@pytest.mark.slow
def test_find_python_installs_missing_version(tmp_path):
    if not (micromamba := shutil.which("micromamba")):
        pytest.skip("needs micromamba")
    result = run_find_python(VERSION, tmp_path, build_env(tmp_path, micromamba=micromamba))
    assert result.stdout.startswith(f"{tmp_path}/.python/"), result.stderr
    subprocess.run([result.stdout.strip(), "-m", "venv", tmp_path / "env"], check=True)
    assert (tmp_path / f"env/lib/python{VERSION}").is_dir()
