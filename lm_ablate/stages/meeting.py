"""How ranks find each other: rank 0 writes a place to a file, and the others wait for it."""

import os
import socket
import time
from pathlib import Path
from typing import Any


def meeting_place(nodes: int) -> dict[str, Any]:
    host = os.environ.get("MASTER_ADDR", socket.gethostname()) if nodes > 1 else "127.0.0.1"
    with socket.create_server(("", 0)) as probe:
        return {"host": host, "port": probe.getsockname()[1]}


def appears(file: Path, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    # Listing the folder makes an NFS client forget that the file was absent.
    while file not in file.parent.glob("*"):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True
