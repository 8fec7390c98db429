"""How long training pauses when one of three ranks is killed.

As a program, `recovery.py WAY FOLDER` is one rank. Each notes the time of every step.
"""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

RANKS, STEPS, KILL_AT = 3, 40, 20
PATIENCE = 300
# Trains with a model, an optimizer and a loss of rows. Yields the steps that are done.
Loop: TypeAlias = Callable[[Any, Any, Callable[..., Any], Path], Iterator[int]]


def _elastic(model: Any, optimizer: Any, loss: Any, _: Path) -> Iterator[int]:
    import muster.torch

    elastic = muster.torch.Elastic(model, optimizer, min_size=2)
    for step in elastic.steps(STEPS):
        loss(model, len(elastic.share(range(32 * RANKS)))).backward()
        if elastic.commit():
            yield step


def _torchft(model: Any, optimizer: Any, loss: Any, _: Path) -> Iterator[int]:
    import torch
    import torchft

    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        model.load_state_dict,
        model.state_dict,
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        hostname="127.0.0.1",
    )
    wrapped = torchft.DistributedDataParallel(manager, model)
    stepper = torchft.Optimizer(manager, optimizer)
    # Its first quorum would otherwise start without whichever rank is late.
    meeting = torch.distributed.FileStore(f"{sys.argv[2]}/meeting", RANKS)
    meeting.set(os.environ["RANK"], "")
    meeting.wait([str(rank) for rank in range(RANKS)])
    while (step := manager.current_step()) < STEPS:
        stepper.zero_grad()
        loss(wrapped, 32).backward()
        stepper.step()
        if manager.current_step() > step:
            yield manager.current_step() - 1


def _restart(model: Any, optimizer: Any, loss: Any, folder: Path) -> Iterator[int]:
    """With a checkpoint at every step, so that it repeats none."""
    import torch

    life = os.environ["TORCHELASTIC_RESTART_COUNT"]
    torch.distributed.init_process_group(
        "gloo",
        f"file://{folder}/store-{life}",
        rank=int(os.environ["RANK"]),
        world_size=RANKS,
    )
    saved, first = folder / "checkpoint", 0
    if saved.exists():
        first, weights = torch.load(saved)
        model.load_state_dict(weights)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(first, STEPS):
        optimizer.zero_grad()
        loss(wrapped, 32).backward()
        optimizer.step()
        if os.environ["RANK"] == "0":
            torch.save((step + 1, model.state_dict()), folder / "next")
            (folder / "next").rename(saved)
        yield step


_LOOPS: dict[str, Loop] = {
    "Elastic": _elastic,
    "torchft": _torchft,
    "torchrun": _restart,
}


def _train(way: str, folder: Path) -> None:
    import torch

    layers = (torch.nn.Linear(256, 256) for _ in range(4))
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rank, killed = os.environ["RANK"], folder / "killed"

    def loss(module: Any, rows: int) -> Any:
        return module(torch.randn(rows, 256)).square().mean()

    with (folder / f"times-{rank}").open("a", buffering=1) as times:
        for step in _LOOPS[way](model, optimizer, loss, folder):
            print(time.monotonic(), file=times)
            if step >= KILL_AT and rank == str(RANKS - 1) and not killed.exists():
                killed.write_text(str(time.monotonic()))
                os.kill(os.getpid(), signal.SIGKILL)
    os._exit(0)  # torchft's threads would keep the process.


def _launch_torchft(folder: str) -> None:
    """Its servers listen on every interface, so this has a network of its own."""
    from torchft.coordination import LighthouseServer

    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # The settings of its README.
    server = LighthouseServer("127.0.0.1:29510", 2, 10_000, 100)
    with contextlib.ExitStack() as stack:
        for rank in range(RANKS):
            own = {"RANK": str(rank), "TORCHFT_LIGHTHOUSE": "http://127.0.0.1:29510"}
            command = sys.executable, "-B", __file__, "torchft", folder
            stack.enter_context(subprocess.Popen(command, env=os.environ | own))
    server.shutdown()


def pause(way: str) -> float:
    """The longest time between two of rank 0's steps, from the kill on, in ms."""
    own = sys.executable, "-B", __file__
    run = f"-m muster run --workers={RANKS} --keep-going --"
    restart = f"--standalone --local-addr=127.0.0.1 --nproc-per-node={RANKS}"
    restart = f"-m torch.distributed.run {restart} --max-restarts=1"
    launch = {
        "Elastic": [sys.executable, *run.split(), *own, way],
        "torchft": ["unshare", "--net", "--pid", "--kill-child", *own, "launch"],
        "torchrun": [sys.executable, *restart.split(), __file__, way],
    }[way]
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*launch, folder],
            env=os.environ | settings,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        try:
            killed = float(Path(folder, "killed").read_text())
            times = list(map(float, Path(folder, "times-0").read_text().split()))
        except FileNotFoundError:
            times = []
    if len(times) < STEPS - 2:
        sys.exit(f"{way} has not finished:\n{done.stdout}{done.stderr}")
    return 1000 * max(b - a for a, b in itertools.pairwise(times) if b > killed)


if __name__ == "__main__":
    if sys.argv[1] == "launch":
        _launch_torchft(sys.argv[2])
    else:
        _train(sys.argv[1], Path(sys.argv[2]))
