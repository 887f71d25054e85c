"""Starts and stops the `vllm serve` processes of one pod as a unit."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence

from shardwright.launch.failure_classifier import FailureClassifier, read_oom_kill_count
from shardwright.launch.vllm_command import ProcessCommand

_LOG_FLUSH_TIMEOUT_SECONDS = 2


class ProcessSupervisor:
    """Starts `commands`, and forwards their output to stdout and to `failure_classifier`."""

    def __init__(self, commands: Sequence[ProcessCommand]) -> None:
        self.failure_classifier = FailureClassifier(read_oom_kill_count())
        self._output_lock = threading.Lock()
        self._processes = [
            subprocess.Popen(
                command.argv,
                env=command.env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                process_group=0,
            )
            for command in commands
        ]
        self._log_threads = [
            threading.Thread(target=self._forward_output, args=(process_index,), daemon=True)
            for process_index in range(len(commands))
        ]
        for thread in self._log_threads:
            thread.start()

    def poll_exit_code(self) -> int | None:
        """Return an exited process's code, preferring a signal, then a failure. None while all run."""
        exit_codes = [code for process in self._processes if (code := process.poll()) is not None]
        return min(exit_codes, key=lambda code: (code == 0, code), default=None)

    def poll_oom_kills(self) -> None:
        self.failure_classifier.update_oom_kill_count(read_oom_kill_count(), time.monotonic())

    def stop_processes(self, timeout_seconds: float) -> None:
        """Send SIGTERM to each process in turn, and SIGKILL to all process groups after `timeout_seconds`.

        The order matters: the first process can finish its in-flight requests only while the others run.
        """
        deadline = time.monotonic() + timeout_seconds
        for process in self._processes:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        for thread in self._log_threads:
            thread.join(_LOG_FLUSH_TIMEOUT_SECONDS)

    def _forward_output(self, process_index: int) -> None:
        prefix = f"[process {process_index}] " if len(self._processes) > 1 else ""
        for line in self._processes[process_index].stdout or ():
            with self._output_lock:
                self.failure_classifier.process_line(line, process_index, time.monotonic())
                sys.stdout.write(prefix + line)
                sys.stdout.flush()
