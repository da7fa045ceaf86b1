"""On PYTHONPATH, this blocks Python's non-loopback lookups and connections, and logs them to CONNECTION_LOG_PATH."""

import os
import sys
from pathlib import Path


def block_external_connection(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in (None, "localhost", b"localhost", "127.0.0.1", b"127.0.0.1", "127.0.0.2", "::1"):
        with Path(os.environ["CONNECTION_LOG_PATH"]).open("a") as log_file:
            log_file.write(f"{sys.argv} {host}\n")
        raise OSError(f"host {host!r} is not a loopback address")


Path(os.environ["CONNECTION_LOG_PATH"]).touch()
sys.addaudithook(block_external_connection)
