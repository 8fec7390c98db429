"""The real torchrun, with programs that use the SDK and not the PyTorch backend."""

import contextlib
import socket
import sys

import pytest
from replicas import PATIENCE, script, started

pytest.importorskip("torch")

PROGRAM = """
    import os
    assert os.environ["LOCAL_RANK"] == "0"
    with muster.connect() as group:
        ranks = group.all_gather(np.array([int(os.environ["RANK"])])).tolist()
        os.write(1, f"{group.rank} {ranks}\\n".encode())
"""


@pytest.mark.parametrize("counts", [[2], [1, 2, 2]])
def test_virtual_local_ranks(counts):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [
        *(sys.executable, "-m", "torch.distributed.run", "--virtual-local-rank"),
        *(
            f"--nnodes={len(counts)}",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ),
        "--no-python",
    ]
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(
                started(
                    *torchrun,
                    f"--node-rank={node}",
                    f"--nproc-per-node={count}",
                    *script(PROGRAM),
                )
            )
            for node, count in enumerate(counts)
        ]
        outputs = [node.communicate(timeout=PATIENCE) for node in nodes]
    ranks = list(range(sum(counts)))
    lines = sorted(line for out, _ in outputs for line in out.splitlines())
    assert lines == [f"{rank} {ranks}" for rank in ranks], outputs
