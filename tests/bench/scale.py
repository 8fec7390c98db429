"""What a small call costs as the workers grow in number. It is its own replica."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import muster
import numpy as np
from processes import MUSTER, children_of, nanoseconds_used

SCALE = "Many workers"
WORKERS = 2, 4, 8, 16, 32, 64
WARM_UP, SECONDS = 1, 4


class CallCost(NamedTuple):
    """Means over calls made back to back, so heartbeats and spinning count."""

    seconds: float
    mean_processor_seconds: float
    most_processor_seconds: float


def cost_of(workers: int) -> CallCost:
    command = MUSTER, "run", f"--workers={workers}", "--", sys.executable, __file__
    output = subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, timeout=300
    ).stdout
    return CallCost(*json.loads(output[output.index("[", output.index("=")) :]))


def _sum_for(group: muster.Group, seconds: float) -> int:
    """Rank 0's clock ends it for all, through the sum. Returns the calls made."""
    end, calls = time.monotonic() + seconds, 0
    tensor = np.zeros(2, np.float32)
    while not tensor[1]:
        tensor[:] = 1, group.rank == 0 and time.monotonic() > end
        group.all_reduce(tensor, out=tensor)
        if tensor[0] != group.size:
            sys.exit(f"A sum on {group.size} workers is wrong.")
        calls += 1
    return calls


def _replica() -> None:
    with muster.connect() as group:
        daemons = [
            pid
            for pid in (children_of(os.getppid()) if group.rank == 0 else ())
            if Path(f"/proc/{pid}/comm").read_text() == "musterd\n"
        ]
        _sum_for(group, WARM_UP)
        before, start = list(map(nanoseconds_used, daemons)), time.monotonic()
        calls = _sum_for(group, SECONDS)
        seconds = (time.monotonic() - start) / calls
        used = np.subtract(list(map(nanoseconds_used, daemons)), before) / 1e9 / calls
        group.barrier()
        if group.rank == 0:
            print("cost =", json.dumps([seconds, used.mean(), used.max()]))


if __name__ == "__main__":
    _replica()
