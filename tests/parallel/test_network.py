"""gloo's interface, and TCP keepalive. tests/integration has both on a real network."""

import os
import socket
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from nemo_vlm.parallel import network

TWO_NODES = {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "node0"}
LOOPBACK = ("127.0.0.1", "127.0.1.1")


@pytest.mark.parametrize(
    ("variables", "seen_by_last_node", "interface"),
    [
        ({}, ("10.1.0.2", "10.1.0.1"), "ib0"),
        ({}, LOOPBACK, "lo"),  # both nodes are one machine
        ({"LOCAL_WORLD_SIZE": "4"}, ("10.1.0.2", "10.1.0.1"), "lo"),
        ({"GLOO_SOCKET_IFNAME": "mine0"}, ("10.1.0.2", "10.1.0.1"), "mine0"),
    ],
)
def test_both_nodes_use_the_interface_between_them(
    monkeypatch, variables, seen_by_last_node, interface
):
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=1))
    for rank, own, route in (("3", "10.1.0.2", seen_by_last_node), ("0", "10.1.0.1", LOOPBACK)):
        addresses = {"lo": "127.0.0.1", "eth0": "192.168.0.2", "ib0": own}
        listing = {name: [SimpleNamespace(address=value)] for name, value in addresses.items()}
        routes = {"node0": route, "127.0.1.1": LOOPBACK, own: (own, own)}
        monkeypatch.setattr("psutil.net_if_addrs", listing.copy)
        monkeypatch.setattr(network, "_route_to", routes.get)
        monkeypatch.setattr("os.environ", TWO_NODES | variables | {"RANK": rank})
        network.set_gloo_interface(store)
        assert os.environ["GLOO_SOCKET_IFNAME"] == interface


def test_only_connections_opened_in_the_block_get_keepalive(monkeypatch):
    monkeypatch.setattr("os.environ", TWO_NODES)
    with socket.create_server(("127.0.0.1", 0)) as server:
        earlier = socket.create_connection(server.getsockname())
        with network.tcp_keepalive(timedelta(minutes=1)):
            inside = socket.create_connection(server.getsockname())
        with earlier, inside:
            assert not earlier.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert inside.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert inside.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 30_000


def test_keepalive_leaves_a_connection_blocking_in_a_script_with_a_default_timeout(monkeypatch):
    monkeypatch.setattr("os.environ", TWO_NODES)
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as connection:
        socket.setdefaulttimeout(10)
        try:
            with network.tcp_keepalive(timedelta(minutes=1)):
                connection.connect(server.getsockname())
        finally:
            socket.setdefaulttimeout(None)
        assert os.get_blocking(connection.fileno())
