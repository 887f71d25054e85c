"""Child processes and scratch directories that are cleaned up even if this process is killed."""

import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil

_SANDBOX_DIRECTORY = Path(__file__).resolve().parent
REPOSITORY = _SANDBOX_DIRECTORY.parents[1]

_reaper_lock = threading.Lock()


def find_tool(name):
    """Return the path of a program, preferring the one that `make` installed in .tools/bin."""
    path = os.pathsep.join([str(REPOSITORY / ".tools/bin"), os.environ["PATH"], "/usr/sbin", "/sbin"])
    if tool_path := shutil.which(name, path=path):
        return tool_path
    raise FileNotFoundError(
        f"{name} is neither in .tools/bin nor on PATH; docs/guides/sandbox.md lists what is needed"
    )


def build_script_command(name):
    """Return the argv for a script in this directory. The scripts use only the standard library."""
    return [sys.executable, "-I", "-S", str(_SANDBOX_DIRECTORY / name)]


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def is_alive(process):
    """Return whether a psutil process, which need not be a child, exists and is not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def start_thread(function, *args):
    thread = threading.Thread(target=function, args=args, daemon=True)
    thread.start()
    return thread


@functools.cache
def _get_reaper():
    return subprocess.Popen(
        build_script_command("reaper.py"), stdin=subprocess.PIPE, bufsize=0, start_new_session=True
    )


def _notify_reaper(action, resource):
    with _reaper_lock:
        _get_reaper().stdin.write(json.dumps([action, resource]).encode() + b"\n")


@contextlib.contextmanager
def create_scratch_directory():
    directory = tempfile.mkdtemp(prefix="shardwright-")
    _notify_reaper("add", directory)
    try:
        yield Path(directory)
    finally:
        shutil.rmtree(directory, ignore_errors=True)
        _notify_reaper("drop", directory)


class Process:
    """A subprocess in a new session, so that it does not receive Ctrl-C, with its output in `log_file`."""

    def __init__(self, argv, log_file, env=None, stdin=subprocess.DEVNULL):
        self.log_file = Path(log_file)
        with self.log_file.open("ab") as log:
            self._child = subprocess.Popen(
                [str(arg) for arg in argv],
                env=env,
                stdin=stdin,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=REPOSITORY,
                start_new_session=True,
            )
        self.pid = self._child.pid
        self._reaped = False
        _notify_reaper("add", self.pid)

    @property
    def running(self):
        return self._child.poll() is None

    def log(self):
        return self.log_file.read_text(errors="replace")

    def check(self):
        if not self.running:
            name = self.log_file.stem
            raise RuntimeError(f"{name} exited with {self._child.returncode}:\n{self.log()[-3000:]}")

    def wait(self, timeout=None):
        return self._child.wait(timeout)

    def stop(self, grace_period_seconds=10):
        self._child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(grace_period_seconds)
        return self.kill()

    def kill(self):
        if not self._reaped:  # afterwards, the process group ID may have been reused
            self._reaped = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            _notify_reaper("drop", self.pid)
        return self._child.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
