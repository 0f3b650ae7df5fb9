"""How an island's ranks find each other.

Unless the launcher names an address, rank 0 takes any free port and leaves a note in a folder that the ranks
share. So no two jobs can ever want the same port.
"""

import json
import os
import secrets
import socket
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from skerry.errors import InputError, RunError


def _host(note: Path, size: int, one_machine: bool, timeout: timedelta) -> Any:
    address = os.environ.get("MASTER_ADDR") or ("127.0.0.1" if one_machine else socket.gethostname())
    listener = socket.create_server(("127.0.0.1" if one_machine else "", 0), backlog=4096)
    port = listener.getsockname()[1]
    tcp_store = dist.TCPStore(
        address, port, size, is_master=True, timeout=timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    # A dead job's note may point at a port that another job now has. The token tells the two apart.
    token = secrets.token_hex(8)
    tcp_store.set("token", token)
    partial = note.with_suffix(".partial")
    try:
        note.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(json.dumps([address, port, token]))
        partial.replace(note)
    except OSError as error:
        raise InputError(f"cannot write to {note.parent}: {error.strerror}. Choose another run.dir.") from None
    return tcp_store


def _join(note: Path, size: int, timeout: timedelta) -> Any:
    deadline = time.monotonic() + timeout.total_seconds()
    while time.monotonic() < deadline:
        with suppress(OSError, ValueError, RuntimeError):  # The note may be missing, or a dead job's.
            address, port, token = json.loads(note.read_text())
            socket.create_connection((address, port), timeout=5).close()
            tcp_store = dist.TCPStore(
                address, port, size, is_master=False, timeout=timedelta(seconds=10), wait_for_workers=False
            )
            if tcp_store.get("token").decode() == token:
                tcp_store.set_timeout(timeout)
                return tcp_store
        time.sleep(0.05)
    raise RunError(
        f"rank 0 left no working address in {note}. Put run.dir where all ranks share it, "
        "or set MASTER_ADDR and MASTER_PORT."
    )


def meet(rank: int, size: int, note: Path | None, one_machine: bool, seconds: float) -> tuple[Any, int, int]:
    """The TCPStore, and this rank's number among, and the count of, the ranks on its machine. Collective.

    With no `note`, the ranks meet at MASTER_ADDR and MASTER_PORT.
    """
    timeout = timedelta(seconds=seconds)
    if note is None:
        tcp_store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=timeout))
        tcp_store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), tcp_store)
    elif rank == 0:
        tcp_store = _host(note, size, one_machine, timeout)
    else:
        tcp_store = _join(note, size, timeout)
    if tcp_store.add(f"claimed/{rank}", 1) > 1:
        raise InputError(f"two processes are both rank {rank}. Check RANK, or start the job with `skerry launch`.")
    tcp_store.set(f"host/{rank}", socket.gethostname())
    hosts = tcp_store.multi_get([f"host/{other}" for other in range(size)])
    if note and rank == 0:
        note.unlink(missing_ok=True)
    local_rank = hosts[:rank].count(hosts[rank])
    local_size = hosts.count(hosts[rank])
    return tcp_store, local_rank, local_size
