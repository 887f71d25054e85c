"""Kills process groups and removes directories after the parent process exits, even by SIGKILL.

It reads JSON lines until stdin closes: ["add" or "drop", a process group ID or a directory].
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import time

resources = set()
for line in sys.stdin:
    action, resource = json.loads(line)
    (resources.add if action == "add" else resources.discard)(resource)

groups = {resource for resource in resources if isinstance(resource, int)}
for group in groups:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
if groups:
    time.sleep(0.5)  # a killed process may still write a file
for directory in resources - groups:
    shutil.rmtree(directory, ignore_errors=True)
