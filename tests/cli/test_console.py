"""Runs the CLI as a subprocess, to test terminals, encodings, closed pipes and missing extras."""

import contextlib
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

PLAN = ("plan", "benchmarks/models/qwen3-32b", "--gpus", "3x A100 SXM 40GB", "--tp", "3")
COMMAND = (sys.executable, "-m", "shardwright")
COLOR_PATTERN = re.compile(r"\x1b\[[0-9;]*m")


def run_in_terminal(*args, **extra_env):
    master_fd, slave_fd = pty.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": "", "PYTHONIOENCODING": "utf-8"} | extra_env
    with (
        subprocess.Popen([*COMMAND, *args], stdout=slave_fd, env=env) as process,
        os.fdopen(master_fd, "rb", 0) as terminal,
    ):
        os.close(slave_fd)
        output = b""
        with contextlib.suppress(OSError):  # EIO: the other end of the pseudo-terminal is closed
            while chunk := terminal.read(65536):
                output += chunk
    assert process.returncode == 0
    return output.decode()


@pytest.mark.parametrize("columns", [45, 100])
def test_terminal_output_is_colored_and_wraps_without_losing_words(cli, columns):
    output = run_in_terminal(*PLAN, COLUMNS=str(columns))
    assert COLOR_PATTERN.search(output) and "█" in output
    text = COLOR_PATTERN.sub("", output)
    assert max(map(len, text.splitlines())) <= columns
    piped = cli(*PLAN).out.replace("memory per GPU", "memory")
    assert re.findall(r"\w+", text.replace("memory per GPU", "memory")) == re.findall(r"\w+", piped)


def test_terminal_output_respects_no_color_and_ascii_encoding():
    output = run_in_terminal(*PLAN, NO_COLOR="1", PYTHONIOENCODING="ascii")
    assert "####" in output and "\x1b" not in output


def test_output_escapes_unencodable_characters(tmp_path):
    (tmp_path / "fleet.yaml").write_text(
        "# é\nnodes: [{name: a, gpus: [{product: Ü9, memory: 8Gi, capability: 86}]}]"
    )
    command = [*COMMAND, "fleet", "--fleet", tmp_path / "fleet.yaml"]
    run = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")
    assert rb"\xdc9" in run.stdout


def test_output_strips_control_sequences(cli, tmp_path):
    directory = tmp_path / "a\x1b]0;title\x07"
    directory.mkdir()
    (directory / "config.json").write_bytes(Path(PLAN[1], "config.json").read_bytes())
    assert "a]0;title at TP1" in cli("check", directory, "--gpu", "H100").out


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_closed_pipe_and_full_disk_exit_without_traceback(unbuffered):
    env = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed, Path("/dev/full").open("w") as full:
        piped, to_full_disk = (
            subprocess.run([*COMMAND, *PLAN], stdout=out, stderr=subprocess.PIPE, env=env, text=True)
            for out in (closed, full)
        )
    assert piped.stderr == ""
    assert (to_full_disk.returncode, to_full_disk.stderr) == (2, "error: No space left on device\n")


def test_closed_stdout_does_not_change_exit_code():
    run = subprocess.run(["sh", "-c", '"$@" >&-', "sh", *COMMAND, *PLAN], capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")


@pytest.mark.parametrize("args", [("fleet",), PLAN[:2]])
@pytest.mark.parametrize(
    ("prelude", "expected_message"),
    [("", "KUBECONFIG"), ("sys.modules['kubernetes'] = None", "[operator] extra")],
)
def test_cluster_errors_suggest_offline_options(tmp_path, args, prelude, expected_message):
    program = f"import sys\n{prelude}\nfrom shardwright.cli.main import main\nmain()"
    env = os.environ | {"KUBECONFIG": str(tmp_path / "none"), "KUBERNETES_SERVICE_HOST": ""}
    run = subprocess.run([sys.executable, "-c", program, *args], env=env, capture_output=True, text=True)
    assert run.returncode == 2
    assert expected_message in run.stderr and "--gpus or --fleet" in run.stderr
