"""A minimal container runtime: runs a command in a root file system built from the mounts in a JSON file.

The command is PID 1 of a new PID namespace. If a signal terminates it, the exit code is 128 + the signal.
"""

import ctypes
import json
import os
import socket
import struct
import sys
from pathlib import Path

NEW_NAMESPACES = 0x00020000 | 0x04000000 | 0x08000000 | 0x20000000  # mount, UTS, IPC, PID
MS_BIND_REC = 0x1000 | 0x4000
SYS_MOUNT_SETATTR, AT_FDCWD, AT_RECURSIVE, MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
EXIT_START_ERROR = 128

libc = ctypes.CDLL(None, use_errno=True)


def check_result(result, path):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))


def mount(source, target, filesystem_type="", flags=0, options=""):
    encoded_args = (os.fsencode(word) for word in (source, target, filesystem_type))
    check_result(libc.mount(*encoded_args, ctypes.c_ulong(flags), options.encode()), target)


def make_read_only(target, flags):
    mount_attr = struct.pack("4Q", MOUNT_ATTR_RDONLY, 0, 0, 0)
    size = ctypes.c_size_t(len(mount_attr))
    check_result(
        libc.syscall(SYS_MOUNT_SETATTR, AT_FDCWD, os.fsencode(target), flags, mount_attr, size), target
    )


def exec_container(spec):
    root = Path(spec["root"])
    mount("tmpfs", root, "tmpfs")
    for entry in sorted(spec["mounts"], key=lambda entry: entry["target"].count("/")):
        target, source = root / entry["target"].lstrip("/"), entry.get("source")
        is_file = source and not Path(source).is_dir()
        if not target.exists():
            (target.parent if is_file else target).mkdir(parents=True, exist_ok=True)
            if is_file:
                target.touch()
        if source:
            mount(source, target, flags=MS_BIND_REC)
        elif "kind" in entry:
            mount(entry["kind"], target, entry["kind"], options=entry.get("options", ""))
        if entry.get("readOnly"):
            make_read_only(target, AT_RECURSIVE)
    if spec["readOnly"]:
        make_read_only(root, 0)
    socket.sethostname(spec["hostname"])
    os.chroot(root)
    os.chdir(spec["workingDir"])
    os.execvpe(spec["argv"][0], spec["argv"], spec["env"])


spec = json.loads(Path(sys.argv[1]).read_text())
check_result(libc.unshare(NEW_NAMESPACES), "unshare")
if child := os.fork():
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    sys.exit(code if code >= 0 else 128 - code)
try:
    exec_container(spec)
except OSError as error:
    print(f"cannot start the container: {error}", file=sys.stderr)
    sys.exit(EXIT_START_ERROR)
