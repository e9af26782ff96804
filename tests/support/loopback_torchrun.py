"""torchrun for two ranks, but with its store on loopback: it has no option for that."""

import socket
import sys

from torch.distributed import TCPStore, run
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

if __name__ == "__main__":
    server = socket.create_server(("127.0.0.1", 0))
    static_tcp_rendezvous.TCPStore = lambda *args, **kwargs: TCPStore(*args, **kwargs, master_listen_fd=server.fileno())
    address = ["--master-addr", "127.0.0.1", "--master-port", str(server.getsockname()[1])]
    run.main(["--nproc-per-node", "2", *address, *sys.argv[1:]])
