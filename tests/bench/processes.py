"""The benchmark's own processes, as /proc shows them."""

import sys
from pathlib import Path

MUSTER = str(Path(sys.executable).with_name("muster"))


def children_of(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in lists for child in file.read_text().split()]


def nanoseconds_used(pid: int) -> int:
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks)
