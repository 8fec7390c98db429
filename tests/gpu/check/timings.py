"""Times muster beside the plain backend. Both are in each process, and take turns."""

import statistics
import time

import muster.torch
import torch
import torch.distributed as dist
from models import training

ROUNDS = 7


def medians(job, variants, seconds):
    """Of the time for one call of each, in rounds of about `seconds` for the first."""

    def time_of(call, count):
        job.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        job.synchronize()
        return (time.perf_counter() - start) / count

    warm = [(call(), time_of(call, 3))[1] for call in variants.values()]
    count = job.tensor([min(max(int(seconds / warm[0]), 2), 2000)])
    dist.broadcast(count, 0)
    times = {name: [] for name in variants}
    for _ in range(ROUNDS):
        for name, call in variants.items():
            times[name].append(time_of(call, count.item()))
    return {name: statistics.median(each) for name, each in times.items()}


def memory_of(job, make_group, width):
    """What a new group and a few steps on it take, by PyTorch's allocator or not."""
    job.synchronize()
    torch.cuda.empty_cache()
    dist.barrier()
    (free, _), reserved = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    step = training(job, "FSDP2", make_group(), width, width)
    for _ in range(5):
        step()
    job.synchronize()
    outside = (
        free - torch.cuda.mem_get_info()[0] - (torch.cuda.memory_reserved() - reserved)
    )
    return torch.cuda.max_memory_allocated() - allocated + outside


def measure(job, seconds):
    """Rows of a title, the figures by variant, their unit, and the target."""
    plain = job.machine.plain
    job.init(plain)
    groups = {name: dist.new_group(backend=name) for name in (plain, "muster")}
    width = 4096 if job.machine.gpus else 256
    rows = []
    for mebibytes in (0, 16, 256) if job.machine.gpus else (0, 16):
        x = torch.zeros(max(mebibytes << 18, 2), device=job.device)
        variants = {
            name: lambda x=x, group=group: dist.all_reduce(x, group=group)
            for name, group in groups.items()
        }
        title = f"all_reduce of {f'{mebibytes} MiB' if mebibytes else '8 B'}"
        rows.append((title, medians(job, variants, seconds), "s", mebibytes and 1.05))
    for kind in ("DDP", "FSDP2"):
        variants = {
            name: training(job, kind, group, width, width)
            for name, group in groups.items()
        }
        rows.append((f"{kind} step", medians(job, variants, seconds), "s", 1.02))
    del variants
    if job.machine.gpus:
        sizes = {
            name: memory_of(job, lambda name=name: dist.new_group(backend=name), width)
            for name in groups
        }
        rows.append(("GPU memory of FSDP2", sizes, "B", 1.0))
        return rows
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    groups["DETAIL"] = dist.new_group(backend=plain)
    x = torch.zeros(2)
    variants = {
        name: lambda group=group: dist.all_reduce(x, group=group)
        for name, group in groups.items()
    }
    times = medians(job, variants, seconds)
    added = {name: times[name] - times[plain] for name in ("DETAIL", "muster")}
    # The other targets are for NCCL.
    rows = [(*row[:3], 0) for row in rows]
    return [*rows, ("added to 8 B, beside DETAIL", added, "s", 0.1)]


def measure_daemons_engine(job, seconds, options):
    job.init(job.machine.plain)
    with muster.connect(**options[job.rank]) as group:
        x, own = job.tensor([0.0]).repeat(4 << 20), group.empty(4 << 20, torch.float32)
        variants = {
            job.machine.plain: lambda: dist.all_reduce(x),
            "muster": lambda: group.all_reduce(own, out=own),
        }
        return [
            ("the SDK's all_reduce of 16 MiB", medians(job, variants, seconds), "s", 0)
        ]
