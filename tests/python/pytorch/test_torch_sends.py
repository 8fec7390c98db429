"""A blocking send takes a shorter path, which no other may be mistaken for."""

import sys

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch_ranks import on_ranks  # noqa: E402


@on_ranks(2)
def test_a_blocking_send_and_its_receive_need_no_handle(job):
    job.init()
    sys.modules["muster._collectives"].Handle = None
    x = torch.arange(3.0) * (1 - job.rank)
    if job.rank == 0:
        dist.send(x, 1)
    else:
        assert dist.recv(x, 0) == 0
    assert x.tolist() == [0, 1, 2]


@on_ranks(2)
def test_a_receive_that_other_code_starts_within_a_send_does_not_block(job):
    job.init()
    peer, got = 1 - job.rank, torch.zeros(1)

    class Exchanging(dist.ProcessGroup):
        def send(self, tensors, to, tag):
            receive = dist.group.WORLD.recv([got], to, tag)
            dist.group.WORLD.send(tensors, to, tag).wait()
            return receive

    dist.send(torch.ones(1) + job.rank, group=Exchanging(job.rank, 2), group_dst=peer)
    assert got.item() == 1 + peer
