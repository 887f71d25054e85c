"""The commands that images/build.sh passes to the builder, which is `echo` here."""

import os
import subprocess

import yaml

from generators.helm import run_helm_template
from shardwright import __version__
from tests.sandbox.processes import REPOSITORY


def run_build_script(*images, **env):
    env = {"PATH": os.environ["PATH"], "BUILDER": "echo"} | env
    argv = [REPOSITORY / "images/build.sh", *images]
    return subprocess.run(argv, env=env, capture_output=True, text=True, check=False)


def test_build_script_pushes_images_that_chart_references():
    lines = run_build_script(
        "operator", "cuda", "rocm", "xpu", REGISTRY="registry.test/team"
    ).stdout.splitlines()
    pushed = {line.removeprefix("push ") for line in lines if line.startswith("push ")}
    objects = filter(
        None, yaml.safe_load_all(run_helm_template({"images": {"registry": "registry.test/team"}}))
    )
    (settings,) = (
        manifest["data"]["settings.yaml"] for manifest in objects if manifest["kind"] == "ConfigMap"
    )
    chart_images = yaml.safe_load(settings)["images"]
    assert pushed == {chart_images[key] for key in ("nvidia", "amd", "intel", "inspector")}


def test_build_script_does_not_push_without_registry():
    output = run_build_script().stdout
    assert f"--tag localhost/shardwright/engine-cuda:{__version__}" in output
    assert "BASE=docker.io/vllm/vllm-openai:v0.36.0" in output
    assert "push" not in output


def test_build_script_rejects_unknown_image_before_building():
    result = run_build_script("operator", "nvidia")
    assert (result.returncode, result.stdout) == (2, "")
    assert "no image named 'nvidia'" in result.stderr
