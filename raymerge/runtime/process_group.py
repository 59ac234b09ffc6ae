"""Joins a worker to a torch process group, listening only on its Ray node's address."""

import os
import socket
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import distributed
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from raymerge.config.environment import environment
from raymerge.runtime.interfaces import interface_of

# The driver ends a group that has lost a member, so this need only outlast the slowest solve.
_TIMEOUT = timedelta(days=1)
_listeners: dict[int, socket.socket] = {}


@dataclass(frozen=True)
class Membership:
    rank: int
    size: int
    #: A file, or the address and port of the first member.
    rendezvous: str | tuple[str, int]
    address: str
    #: The memory that Ray leaves to workers on this node, and the members that share it.
    node_bytes: float
    neighbours: int
    #: How often this work has run out of memory on a GPU.
    setbacks: int = 0


def open_rendezvous(address: str | None) -> str | tuple[str, int]:
    """Open a process group's rendezvous at this address or, with none, in a local file."""
    if address is None:
        # A TCP store would look up its clients' names in the DNS, even on loopback.
        return os.path.join(tempfile.gettempdir(), f"raymerge-group-{uuid.uuid4().hex}")
    # Bound here, since the store would listen on every interface.
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    _listeners[port := listener.getsockname()[1]] = listener
    return address, port


@contextmanager
def joined(member: Membership, device: torch.device) -> Iterator[None]:
    """Be a member of torch's default process group for the block.

    After an error the group is left as it is, and the driver must end the process.
    """
    if member.size == 1:
        yield
        return
    # The user's choice stands. `lo` may be the one that vLLM was given.
    chosen = os.environ.get("GLOO_SOCKET_IFNAME") or "lo"
    interface = interface_of(member.address) if chosen == "lo" else chosen
    with environment({"GLOO_SOCKET_IFNAME": interface}):
        distributed.init_process_group(
            distributed.get_default_backend_for_device(device),
            store=_store(member),
            rank=member.rank,
            world_size=member.size,
            timeout=_TIMEOUT,
        )
        # Not after an error: NCCL would wait for the others, which are waiting for this member.
        try:
            yield
        except GeneratorExit:
            # Work is given up between two steps, and by every member.
            distributed.destroy_process_group()
            raise
        distributed.destroy_process_group()


def _store(member: Membership) -> Store:
    if isinstance(member.rendezvous, str):
        return FileStore(member.rendezvous, member.size)
    address, port = member.rendezvous
    listening = _listeners.pop(port).detach() if member.rank == 0 else None
    return TCPStore(address, port, member.size, member.rank == 0, master_listen_fd=listening)
