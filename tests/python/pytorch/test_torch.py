"""The torch.distributed backend, under the launchers that people use."""

import contextlib
import os
import re
import socket
import sys
from pathlib import Path

import pytest
from replicas import MUSTER, PATIENCE, ROOT, output_of, started

torch = pytest.importorskip("torch")

from torch_extras import CHECKS  # noqa: E402
from torch_ranks import HAS_BACKENDS  # noqa: E402
from torch_uses import NEED_BACKENDS, SIZE, USES  # noqa: E402

HERE = Path(__file__).parent
TORCHRUN = sys.executable, "-m", "torch.distributed.run"
ON_LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def on_nodes(counts, *command):
    """Runs a torchrun for each node, all on this host, and returns their output."""
    meeting = (
        f"--nnodes={len(counts)}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    )
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(
                started(
                    *TORCHRUN,
                    *meeting,
                    f"--node-rank={node}",
                    f"--nproc-per-node={count}",
                    *command,
                    env=ON_LOOPBACK,
                )
            )
            for node, count in enumerate(counts)
        ]
        outputs = [node.communicate(timeout=3 * PATIENCE) for node in nodes]
    assert [node.returncode for node in nodes] == [0] * len(nodes), "".join(
        errors for _, errors in outputs
    )
    return "".join(output for output, _ in outputs)


@pytest.fixture(scope="module")
def uses(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uses")
    on_nodes([3], HERE / "torch_uses.py", folder, "gloo")
    on_nodes([1, 2], HERE / "torch_uses.py", folder, "muster")
    return {path.stem: torch.load(path) for path in folder.iterdir()}


@pytest.mark.parametrize("name", USES)
def test_a_use_gives_gloos_numbers(uses, name):
    if name in NEED_BACKENDS and not HAS_BACKENDS:
        pytest.skip("this PyTorch lets Python define no Backend")
    for rank in range(SIZE):
        ours, gloos = (
            uses[f"{backend}-{rank}"][name] for backend in ("muster", "gloo")
        )
        for result in (ours, gloos):
            assert not isinstance(result, str), result
        assert len(ours) > 0
        torch.testing.assert_close(ours, gloos)


@pytest.fixture(scope="module")
def extras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extras")
    output_of(
        MUSTER,
        "run",
        "--workers",
        "3",
        "--",
        sys.executable,
        HERE / "torch_extras.py",
        folder,
    )
    return [torch.load(folder / f"muster-{rank}.pt") for rank in range(SIZE)]


@pytest.mark.parametrize("name", CHECKS)
def test_beyond_gloo(extras, name):
    for tracebacks in extras:
        assert tracebacks[name] is None, tracebacks[name]


def test_the_ddp_example_learns_the_digits():
    output = on_nodes([3], ROOT / "client/examples/python/digits_ddp.py")
    assert float(re.fullmatch(r"accuracy (\S+) on 397 examples\n", output)[1]) > 0.9


def test_it_needs_no_launcher_and_can_start_over():
    program = f"""
import os, muster.torch, torch, torch.distributed as dist
child = os.fork()
rank = int(child == 0)
store = dist.TCPStore("127.0.0.1", {free_port()}, 2, rank == 0)
for backend in ("muster", "muster", "gloo"):
    dist.init_process_group(backend, store=store, rank=rank, world_size=2)
    unused, group = dist.new_group(backend="muster"), dist.new_group(backend="muster")
    total = muster.torch.all_reduce(torch.tensor(rank + 1), group=group)
    dist.destroy_process_group()
    if rank == 0:
        print(total.item())
if rank == 0:
    print(os.waitpid(child, 0)[1])
"""
    assert output_of(sys.executable, "-c", program, env=ON_LOOPBACK).split() == [
        "3",
        "3",
        "3",
        "0",
    ]
