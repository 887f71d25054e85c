"""Plans with the CLI, and runs the result on the device under test."""

import contextlib
import json
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass

from tests.sandbox.client import fetch_text
from tests.sandbox.processes import Process, find_free_ports
from tests.sandbox.waiting import wait_until

STARTUP_TIMEOUT_SECONDS = 900
_NO_PLAN_EXIT_CODE = 1
# A forked worker shares these imports with its parent, which saves time and host memory.
FORK_ENV = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}


class PlanRefusedError(Exception):
    """The planner found no layout for this model on this GPU."""


@dataclass(frozen=True)
class Server:
    url: str
    process: Process

    def wait_until_ready(self, health_url=None):
        def is_ready():
            self.process.check()
            with contextlib.suppress(OSError):
                return fetch_text(health_url or f"{self.url}/health") is not None

        wait_until(is_ready, STARTUP_TIMEOUT_SECONDS, f"{self.process.log_file} to be ready")

    def post(self, path, **body):
        return json.loads(fetch_text(self.url + path, body, timeout=STARTUP_TIMEOUT_SECONDS))

    def list_kernels(self):
        """Return the attention, linear and MoE implementations that vLLM logged."""
        # The table under "Backends selected" has the columns layer, count, backend and modules.
        return sorted(set(re.findall(r"\| +\d+ \| (.*?) +\|", self.process.log())))


def run_planner(device, *arguments, output_format):
    command = [sys.executable, "-m", "shardwright", "plan", *map(str, arguments), "-o", output_format]
    result = subprocess.run(command, env=device.env, capture_output=True, text=True)
    if result.returncode == _NO_PLAN_EXIT_CODE and "Traceback" not in result.stderr:
        raise PlanRefusedError(result.stderr.strip())
    assert result.returncode == 0, result.stderr
    return result.stdout


def plan_replica(device, *arguments):
    (replica,) = json.loads(run_planner(device, *arguments, output_format="json"))["replicas"]
    return replica


def install_vllm_wrapper(device, directory, is_shared, env, args):
    """Return an environment in which `vllm` runs with the device's overrides, `env` and `args` added.

    The wrapper lets a planned command, or the launcher, run unedited.
    """
    device_env, device_args = device.get_vllm_overrides(is_shared)
    variables = [f"{name}={value}" for name, value in (device_env | env).items()]
    command = shlex.join(["env", *variables, sys.executable, "-m", "vllm.entrypoints.cli.main"])
    directory.mkdir()
    wrapper = directory / "vllm"
    wrapper.write_text(f'#!/bin/sh\nexec {command} "$@" {shlex.join([*device_args, *args])}\n')
    wrapper.chmod(0o755)
    return device.env | {"PATH": f"{directory}:{device.env['PATH']}"}


@contextlib.contextmanager
def serve_plan(device, plan_arguments, log_file, is_shared, env=None, args=()):
    """Run the output of `shardwright plan -o command` on loopback, and yield the ready server."""
    script = run_planner(device, *plan_arguments, output_format="command")
    log_file.write_text(script)
    (port,) = find_free_ports(1)
    args = ("--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init", *args)
    wrapper_directory = log_file.with_suffix(".bin")
    shell_env = install_vllm_wrapper(device, wrapper_directory, is_shared, FORK_ENV | (env or {}), args)
    with Process(["bash", "-c", script], log_file, shell_env) as process:
        server = Server(f"http://127.0.0.1:{port}", process)
        server.wait_until_ready()
        yield server
