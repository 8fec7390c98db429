"""How the backend forms its groups."""

import inspect
import json
import os
import re
import socket
from pathlib import Path

import pytest
from replicas import fails

torch = pytest.importorskip("torch")

import muster.torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch_ranks import on_ranks, run_ranks  # noqa: E402

needs_unsorted_groups = pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters,
    reason="this PyTorch sorts the ranks of every group",
)


def assert_members(group, ranks):
    """In the backend's order, which must be the process group's."""
    if dist.get_rank() not in ranks:
        return
    gathered = [torch.tensor(-1) for _ in ranks]
    dist.all_gather(gathered, torch.tensor(dist.get_rank()), group=group)
    assert [each.item() for each in gathered] == ranks
    assert muster.torch.group_of(group).rank == ranks.index(dist.get_rank())


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


OTHER_WORKERS = {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "variables",
    [
        {
            "TF_CONFIG": json.dumps(
                {"cluster": OTHER_WORKERS, "task": {"type": "worker", "index": 1}}
            )
        },
        {"PMI_SIZE": "4", "PMI_RANK": "3"},
        {"OMPI_COMM_WORLD_SIZE": "5", "SLURM_STEP_NODELIST": "n[1-4]"},
        {"WORLD_SIZE": "8", "RANK": "7", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "?"},
    ],
    ids=lambda variables: next(iter(variables)),
)
def test_other_launchers_variables_are_ignored(variables, size):
    run_ranks(form_the_world, size, variables)


def form_the_world(job):
    job.init()
    assert_members(None, list(range(job.size)))


@on_ranks(2)
def test_a_job_on_one_host_leaves_no_token_in_the_store(job):
    job.init()
    dist.barrier()
    stored = Path(job.folder, "store").read_bytes()
    assert b'"address"' in stored and not re.search(rb"[0-9a-f]{64}", stored)


def test_musters_own_settings_apply():
    port = free_port()
    run_ranks(use_the_port, 3, {"MUSTER_PORT": str(port)}, port=port)


def test_a_cluster_file_lists_the_workers_of_the_world(tmp_path):
    port, file = free_port(), tmp_path / "cluster.yaml"
    file.write_text(f'cluster: {{worker: ["127.0.0.1:{port}"]}}\ndevices: 3\n')
    run_ranks(use_the_port, 3, {"MUSTER_CLUSTER": str(file)}, port=port)


def test_a_cluster_files_token_is_kept(tmp_path):
    port, file = free_port(), tmp_path / "cluster.yaml"
    (tmp_path / "token").write_text("0123456789abcdef" * 4)
    file.write_text(
        f'cluster: {{worker: ["127.0.0.1:{port}"]}}\nsecurity: {{token_file: token}}\n'
    )
    run_ranks(ask_with_the_token, 1, {"MUSTER_CLUSTER": str(file)}, port=port)


def ask_with_the_token(job, port):
    job.init()
    token = "0123456789abcdef" * 4
    with pytest.raises(muster.Error, match="device"):  # It is let in, and finds none.
        muster.connect(
            f"127.0.0.1:{port}", "cpu:1", 30, shared_memory=False, token=token
        )


def use_the_port(job, port):
    job.init()
    socket.create_connection(("127.0.0.1", port)).close()
    if not needs_unsorted_groups.args[0]:  # Its daemon must take another port.
        assert_members(dist.new_group([2, 0, 1], sort_ranks=False), [2, 0, 1])
    dist.barrier()


@needs_unsorted_groups
@pytest.mark.parametrize("hosts", [[0, 0, 0], [0, 1, 1]])
@on_ranks(3)
def test_unsorted_subgroups(job, hosts):
    os.environ["GROUP_RANK"] = str(hosts[job.rank])
    job.init()
    for ranks in ([1, 0], [2, 0, 1], [1, 0]):
        group = dist.new_group(ranks, sort_ranks=False)
        assert_members(group, ranks)
        if job.rank in ranks:
            x = torch.tensor(job.rank)
            dist.broadcast(x, src=1, group=group)
            assert x.item() == 1


@pytest.mark.skipif(torch.__version__ < "2.15", reason="it splits only on accelerators")
@on_ranks(4)
def test_split_groups(job):
    job.init()
    halves = [[0, 2], [3, 1]]
    half = dist.split_group(split_ranks=halves)
    assert_members(half, halves[job.rank % 2])
    if job.rank == 0 and torch.__version__ < "2.16":
        with pytest.raises(muster.Error, match="every rank into some group"):
            dist.split_group(split_ranks=[[1, 2, 3]])
    else:
        assert_members(dist.split_group(split_ranks=[[1, 2, 3]]), [1, 2, 3])
    dist.barrier()


@on_ranks(3)
def test_groups_inside_a_gloo_world(job):
    job.init("gloo")
    for ranks in ([1], [0, 1, 2], [1, 2], [0, 1, 2]):
        assert_members(dist.new_group(ranks, backend="muster"), ranks)
    with pytest.raises(muster.Error, match="needs a process group of the backend"):
        muster.torch.group_of()


@on_ranks(3)
def test_a_gloo_group_inside_a_muster_world(job):
    job.init()
    x = torch.ones(1)
    dist.all_reduce(x, group=dist.new_group(backend="gloo"))
    assert x.item() == 3


@pytest.mark.parametrize("absent", [0, 2])
@on_ranks(3)
def test_a_rank_that_never_comes_is_named(job, absent):
    job.post(f"ready {job.rank}")
    for rank in range(3):
        job.wait_for(f"ready {rank}")
    if job.rank != absent:
        with fails(muster.Timeout, [absent], "have not come"):
            job.init(seconds=3)


@on_ranks(2, MUSTER_INTERFACE="none-such")
def test_every_rank_hears_of_a_bad_interface(job):
    with pytest.raises(dist.DistError, match="none-such"):
        job.init()
