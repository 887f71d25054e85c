"""PID 1 of a sandbox's namespaces. When it exits, the kernel kills every pod.

Its stdin is a Unix socket. For each network namespace path that it receives, it sends back a new TCP socket
of that namespace. It exits when the peer closes the Unix socket.
"""

import ctypes
import os
import signal
import socket

libc = ctypes.CDLL(None)
original_namespace = os.open("/proc/self/ns/net", os.O_RDONLY)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reaps orphaned processes
channel = socket.socket(fileno=0)
while path := channel.recv(256):
    namespace = os.open(path, os.O_RDONLY)
    libc.setns(namespace, 0)
    with socket.socket() as tcp_socket:
        libc.setns(original_namespace, 0)
        socket.send_fds(channel, [b"."], [tcp_socket.fileno()])
    os.close(namespace)
