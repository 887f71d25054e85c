"""Time every command as a whole process and every Python call, on small and large inputs.

    python -m benchmarks.interfaces [commands] [cluster] [calls]        (default: all three)

Times are CPU times, the minimum of several runs. It exits 1 if `--help`, `check` or a single-node `plan`
takes five times as long as a Python that only imports pydantic's BaseModel.
"""

import compileall
import sys
import tempfile
from pathlib import Path

import shardwright
from benchmarks.interfaces.calls import time_calls
from benchmarks.interfaces.cluster import time_cluster_commands
from benchmarks.interfaces.commands import time_commands

SUITES = {"cluster": time_cluster_commands, "calls": time_calls, "commands": time_commands}


def main(suites):
    if unknown := set(suites) - SUITES.keys():
        sys.exit(f"Unknown suite {min(unknown)}.\n\n{__doc__}")
    compileall.compile_dir(Path(shardwright.__file__).parent, quiet=1)  # as installing a wheel does
    for suite in suites:
        with tempfile.TemporaryDirectory() as directory:
            SUITES[suite](Path(directory))


main(sys.argv[1:] or list(SUITES))
