"""Stands for a server that `shop.py forks` starts: each of the two exits with the other."""

import json
import os
import socket
import sys

with socket.socket(socket.AF_UNIX) as forks:
    forks.connect(sys.argv[1])
    request = sys.argv[2], os.getcwd(), {**os.environ, "RELAY": str(os.getpid())}
    socket.send_fds(forks, [json.dumps(request).encode()], [0, 1, 2])
    forks.recv(1)
