"""The Markdown report that a user can attach to a bug."""

import platform
import threading
from collections import defaultdict
from importlib.metadata import version

from shardwright.utils.units import GIB


class Report:
    """Rewrites its file after every entry, so that an interrupted run keeps its results."""

    def __init__(self, path, device):
        self.path = path
        self._tables = defaultdict(list)
        self._errors = []
        self._lock = threading.Lock()
        gpu = device.gpu
        self.add_row(
            "Environment",
            {
                "GPU": gpu.product if device.is_real else "None: CPU ranks",
                "Memory, GiB": gpu.memory_bytes / GIB,
                "Driver": gpu.driver_version,
                "Python": platform.python_version(),
                **{name: version(name) for name in ("shardwright", "vllm", "torch", "triton")},
            },
        )

    def add_row(self, title, row):
        with self._lock:
            self._tables[title].append(row)
            self._write()

    def add_error(self, title, text):
        with self._lock:
            self._errors.append(f"## {title}\n\n````text\n{text.strip()}\n````")
            self._write()

    def _write(self):
        tables = [f"## {title}\n\n{_format_table(rows)}" for title, rows in self._tables.items()]
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text("\n\n".join(["# Shardwright GPU test report", *tables, *self._errors]) + "\n")


def _format_table(rows):
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(map(_format_cell, row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _format_cell(value):
    if isinstance(value, list):
        return ", ".join(value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)
