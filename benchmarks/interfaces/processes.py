"""Measures a command's resource usage, relative to a Python process that only imports pydantic."""

import os
import pty
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from typing import NamedTuple

HEADER = "   times  CPU ms  wall ms   MiB"
_BASELINE_ARGS = ["-c", "from pydantic import BaseModel"]
# Linux includes the parent's RSS in a child's peak RSS, so a minimal Python process spawns the command.
_MEASURE_SCRIPT = """
import os, sys, time
start = time.monotonic()
_, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ), 0)
measurements = usage.ru_utime + usage.ru_stime, time.monotonic() - start, usage.ru_maxrss * 1024
print("\\n", *measurements, file=sys.stderr)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class ResourceUsage(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    peak_bytes: float


def time_command(title, args, *, status=0, runs=5, env=None, terminal=False, reset=lambda: None):
    """Print a row, and return the CPU time relative to the baseline. `status` is the expected exit code."""
    # The baseline is interleaved with the command, so that both run under the same system load.
    samples = []
    for _ in range(runs):
        reset()
        samples.append(
            (
                measure_usage(["-m", "shardwright", *args], status, env, terminal),
                measure_usage(_BASELINE_ARGS),
            )
        )
    command_usage, baseline = (
        ResourceUsage(*map(min, zip(*usages, strict=True))) for usages in zip(*samples, strict=True)
    )
    return print_row(title, command_usage, baseline)


def print_row(title, usage, baseline=None):
    ratio = usage.cpu_seconds / (baseline or min(measure_usage(_BASELINE_ARGS) for _ in range(3))).cpu_seconds
    columns = (
        f"{usage.cpu_seconds * 1e3:8,.0f}{usage.wall_seconds * 1e3:9,.0f}{usage.peak_bytes / 2**20:6.0f}"
    )
    print(f"{ratio:8.1f}{columns}  {title}", flush=True)
    return ratio


def measure_usage(args, status=0, env=None, terminal=False):
    with _open_terminal() if terminal else open(os.devnull, "w") as out:  # noqa: PTH123
        command = [sys.executable, "-S", "-c", _MEASURE_SCRIPT, *map(str, args)]
        result = subprocess.run(
            command, stdout=out, stderr=subprocess.PIPE, text=True, env=os.environ | (env or {})
        )
    if result.returncode != status or "Traceback" in result.stderr:
        sys.exit(f"{' '.join(map(str, args))} exited with {result.returncode}:\n{result.stderr}")
    return ResourceUsage(*map(float, result.stderr.split()[-3:]))


@contextmanager
def _open_terminal():
    def discard_output():
        with suppress(OSError), os.fdopen(master_fd, "rb") as terminal_file:  # EIO when the other end closes
            terminal_file.read()

    master_fd, slave_fd = pty.openpty()
    threading.Thread(target=discard_output).start()
    with os.fdopen(slave_fd, "w") as terminal_file:
        yield terminal_file
