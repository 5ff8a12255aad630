"""vLLM's ranks, as far as a supervisor can tell: they meet at the master port, and each token needs them all.

As with NCCL, a rank whose partner has gone says nothing and hangs. SIGUSR1 makes a rank log a fatal
line and stay up, and SIGUSR2 an error that only rank 0's death shows to have been fatal.
"""

import argparse
import signal
import socket
import sys
import time

from vllm import Vllm

RAISED = "(Worker_PP1 pid=9) ERROR 12-25 05:23:51 [multiproc_executor.py:1047] WorkerProc hit an exception."

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in "--nnodes", "--node-rank", "--master-port":
    parser.add_argument(flag, type=int, required=True)
parser.add_argument("--master-addr", required=True)
parser.add_argument("--headless", action="store_true")
parser.add_argument("--tensor-parallel-size")
place, sys.argv[1:] = parser.parse_known_args()
master = place.master_addr, place.master_port


class Head(Vllm):
    def load(self):
        self.store, self.ranks = socket.create_server(master), []
        self.log(f"world_size={place.nnodes} rank=0")
        while len(self.ranks) < place.nnodes - 1:
            rank, _ = self.store.accept()
            if rank.recv(1):
                self.ranks.append(rank)
        super().load()

    def after_token(self, count):
        for rank in self.ranks:
            try:
                rank.sendall(b"t")
                answered = rank.recv(1)
            except OSError:
                answered = False
            while not answered:
                time.sleep(60)


def serve_as_rank():
    assert place.headless
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(
        signal.SIGUSR1, lambda *_: print("(Worker pid=9) ERROR CUDA error: an illegal memory access")
    )
    signal.signal(signal.SIGUSR2, lambda *_: print(RAISED))
    print(f"world_size={place.nnodes} rank={place.node_rank}")
    while (head := socket.socket()).connect_ex(master):
        head.close()
        time.sleep(0.1)
    try:
        head.sendall(b"r")
        while head.recv(1):
            head.sendall(b"t")
    except OSError:
        pass
    time.sleep(900)


if __name__ == "__main__":
    if place.node_rank:
        serve_as_rank()
    else:
        Head().main()
