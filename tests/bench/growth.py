"""How a sum's cost grows with its size, and with the number of workers."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import muster
import numpy as np
from processes import MUSTER
from targets import MIB

GROWTH = "Growth"
# Workers and bytes.
STEPS = (2, 128 * MIB), (2, 1280 * MIB), (2, 16 * MIB), (5, 16 * MIB), (20, 16 * MIB)
CALLS = 5


class Cost(NamedTuple):
    """Of the worker that has the most."""

    seconds: float
    peak_mebibytes: float
    sent_mebibytes: float
    # With those of two barriers, and the heartbeats.
    sent_frames: float


def cost_of(workers: int, size: int) -> Cost:
    """Of a sum in place, in plain memory."""

    def replica(group: muster.Group) -> float:
        tensor, times = np.empty(size // 4, np.float32), []
        for _ in range(CALLS):
            tensor.fill(group.rank)
            group.barrier()
            start = time.perf_counter()
            group.all_reduce(tensor, out=tensor)
            times.append(time.perf_counter() - start)
            group.barrier()
            if not tensor.min() == tensor.max() == sum(range(workers)):
                sys.exit(f"A sum of {size} bytes on {workers} workers is wrong.")
        return statistics.median(times)

    with muster.LocalCluster([1] * workers) as cluster:
        seconds = max(cluster.run(replica))
        options = cluster.options_for(0)
        status = subprocess.run(
            [MUSTER, "status", "--json", "--address", options["address"]],
            env=os.environ | {"MUSTER_TOKEN": options["token"]},
            check=True,
            capture_output=True,
        )
        daemons = json.loads(status.stdout)["clusters"][0]["workers"]
        peaks = [
            re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{d['pid']}/status").read_text())[
                1
            ]
            for d in daemons
        ]
    return Cost(
        seconds,
        max(map(int, peaks)) / 1024,
        max(d["tensor_bytes_sent"] for d in daemons) / CALLS / MIB,
        max(d["frames_sent"] for d in daemons) / CALLS,
    )
