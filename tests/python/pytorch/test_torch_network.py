"""The backend on three hosts, wherever the store is and whatever it is called."""

import contextlib
import os
import sys

import pytest
from replicas import PATIENCE, ROOT, started

pytest.importorskip("torch")
sys.path.append(str(ROOT / "tests/support/python"))

from namespaces import three_hosts, why_unavailable

PROGRAM = """
import os, sys, datetime, muster.torch, torch, torch.distributed as dist
rank, patience = int(sys.argv[1]), datetime.timedelta(seconds=100)
for port, case in enumerate(sys.argv[2:], start=29500):
    server, *names = case.split(",")
    store = dist.TCPStore(names[rank], port, 3, rank == int(server), patience)
    dist.init_process_group("muster", None, patience, 3, rank, store)
    dist.all_reduce(x := torch.ones(1_000_000))
    print(x.unique().tolist())
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture
def network():
    if reason := why_unavailable():
        pytest.skip(reason)
    with three_hosts() as network:
        yield network


def run(network, *cases, **variables):
    """A case is the rank that serves the store, and each rank's name for it."""
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                started(
                    *host.command(sys.executable, "-c", PROGRAM, rank, *cases),
                    env=os.environ | variables,
                )
            )
            for rank, host in enumerate(network.hosts)
        ]
        outputs = [rank.communicate(timeout=3 * PATIENCE) for rank in ranks]
    for output, _ in outputs:
        assert output.split() == ["[3.0]"] * len(cases), outputs


def test_rank_0_is_reached_wherever_the_store_is(network):
    network.hosts[0].know({"a": "127.0.1.1"})  # As Debian names a host to itself.
    run(
        network,
        "0,localhost,a,a",
        "0,0.0.0.0,a,10.0.0.1",
        "0,a,a,a",
        "2,c,c,localhost",
    )


def test_gloos_variable_chooses_the_interface(network):
    hosts = network.hosts
    network.switch("eth1", {host: f"10.1.0.{i}/24" for i, host in enumerate(hosts, 1)})
    run(network, "0,a,a,a", GLOO_SOCKET_IFNAME="eth1")
    for host in hosts:
        assert host.received("eth0") < 1_000_000 < host.received("eth1")
