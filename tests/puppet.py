"""A worker that takes an order a connection: exit CODE, say TEXT, take MIB, map PATH, fork, env NAME."""

import argparse
import contextlib
import mmap
import os
import signal
import socket
import sys
import time

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("--await-file", help="listen only once this exists")
parser.add_argument("--deaf", action="store_true", help="ignore SIGTERM")
parser.add_argument("--exit", type=int, help="exit at once with this code")
parser.add_argument("--take", type=int, default=0, help="MiB to take at the start")
args, _ = parser.parse_known_args()

signal.signal(signal.SIGTERM, signal.SIG_IGN if args.deaf else lambda *_: sys.exit("puppet got SIGTERM"))
signal.alarm(900)
print("puppet is loading")
if args.exit is not None:
    sys.exit(args.exit)
held = [b"x" * (args.take << 20)]
while args.await_file and not os.path.exists(args.await_file):
    time.sleep(0.02)


def fork_stray(*sockets):
    """Like a daemon: in a session of its own, deaf to SIGTERM."""
    if pid := os.fork():
        return pid
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for each in sockets:
        os.close(each.detach())
    time.sleep(300)
    os._exit(0)


with socket.create_server(("127.0.0.1", args.port)) as server:
    while True:
        connection, _ = server.accept()
        with connection, contextlib.suppress(OSError):
            order, _, value = connection.recv(65536).decode().strip().partition(" ")
            answer = ""
            if order == "exit":
                os._exit(int(value))
            elif order == "say":
                print(value)
            elif order == "take":
                held.append(b"x" * (int(value) << 20))
            elif order == "map":
                held.append(
                    mmap.mmap(
                        os.open(value, os.O_RDONLY), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ
                    )
                )
            elif order == "fork":
                answer = fork_stray(server, connection)
            elif order == "env":
                answer = os.environ.get(value, "")
            connection.sendall(f"{answer}\n".encode())
