"""Chooses the network interface between nodes, and makes a dead connection fail."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator
from datetime import timedelta

import psutil
from torch.distributed import Store

from nemo_vlm.config.errors import UserError

_ANY_PORT = 9
_MASTER_KEY = "nemo_vlm/master_address"
_PROBE_SECONDS = 5


def set_gloo_interface(store: Store) -> None:
    """Picks gloo's network interface from torchrun's variables, unless the user has named one.

    By default gloo listens on the address that the host name resolves to, which is often loopback.
    Every rank must call this.

    Args:
        store: The rendezvous store. The last rank publishes the first node's address in it, because
            that node's own name may resolve to loopback there.
    """
    local_address = "127.0.0.1"
    if _has_several_nodes() and (master := os.environ.get("MASTER_ADDR")):
        local_address, master_address = _route_to(master)
        if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            store.set(_MASTER_KEY, master_address)
        if ipaddress.ip_address(local_address).is_loopback:
            local_address, _ = _route_to(store.get(_MASTER_KEY).decode())
    if interface := _interface_with(local_address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


@contextlib.contextmanager
def tcp_keepalive(timeout: timedelta) -> Iterator[None]:
    """Makes the connections opened in the block fail within `timeout` of losing the other node.

    A cut link or a dead node closes no connection, so a wait with no timeout would never end. The
    other node's kernel answers the probes, however long its ranks are busy. gloo has no such
    option, so this sets it on gloo's sockets.
    """
    if not _has_several_nodes():
        yield
        return
    before = _tcp_connections()
    yield
    # Half, because the kernel starts counting again if a rank sends data during the silence.
    milliseconds = min(timeout // timedelta(milliseconds=2), 2**31 - 1)
    for descriptor, _ in _tcp_connections() - before:
        with contextlib.suppress(OSError):
            _set_keepalive(descriptor, milliseconds)


def _set_keepalive(descriptor: int, milliseconds: int) -> None:
    is_blocking = os.get_blocking(descriptor)
    with socket.socket(fileno=os.dup(descriptor)) as connection:
        os.set_blocking(descriptor, is_blocking)  # `socket.setdefaulttimeout` would change that
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def _has_several_nodes() -> bool:
    return os.environ.get("WORLD_SIZE", "1") not in ("1", os.environ.get("LOCAL_WORLD_SIZE"))


def _tcp_connections() -> set[tuple[int, tuple]]:
    """Returns the file descriptor and the peer of each of this process's TCP connections."""
    return {(c.fd, c.raddr) for c in psutil.Process().net_connections("tcp") if c.raddr}


def _route_to(host: str) -> tuple[str, str]:
    """Returns this node's address on the route to `host`, and the address of `host`."""
    for family, kind, _, _, address in socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM):
        with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)  # by UDP, this sends nothing
            return probe.getsockname()[0], probe.getpeername()[0]
    raise UserError(f"This node has no route to {host}. Check MASTER_ADDR and the network.")


def _interface_with(address: str) -> str | None:
    """Returns the name of the network interface that has `address`, if there is one."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return None
