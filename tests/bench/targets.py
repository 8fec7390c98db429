"""What is compared with what, and the ratio that each comparison aims at."""

from collections.abc import Iterator
from typing import NamedTuple

KIB, MIB = 2**10, 2**20
SIZES = (8, MIB, 16 * MIB, 128 * MIB)


class Job(NamedTuple):
    """Processes that are started together. `runs` is a key of LIBRARIES."""

    runs: str
    workers: int
    devices: int = 1


class Case(NamedTuple):
    """One call to time. `kind` is a key of TRIALS, and `size` is in bytes."""

    kind: str
    size: int = 0
    memory: str = "plain"
    dtype: str = "float32"
    axis: int = 0
    # Whether a busy process runs on each core meanwhile.
    crowded: bool = False


class Side(NamedTuple):
    """A case's time in a job, less that of another case if there is one."""

    job: Job
    case: Case
    less: Case | None = None


class Comparison(NamedTuple):
    """Its ratio is their time over ours."""

    table: str
    row: str
    column: str
    ours: Side
    theirs: Side
    target: float | None


ONE_WORKER, TWO_WORKERS = Job("muster", 1, 2), Job("muster", 2)
BACKEND = Job("muster.torch", 1, 2)
GLOO, TENSORFLOW = Job("Gloo", 2), Job("TensorFlow", 2)
MPI_MEMORY, MPI_TCP = Job("MPI, shared memory", 2), Job("MPI, TCP", 2)
SUMS = "Sum"


def name_of(size: int) -> str:
    unit, name = next(
        (u, n) for u, n in ((MIB, "MiB"), (KIB, "KiB"), (1, "B")) if size >= u
    )
    return f"{size // unit} {name}"


def _sums() -> Iterator[Comparison]:
    for ours, memory, theirs, targets in (
        (BACKEND, "plain", GLOO, (7, 5, 3, 3)),
        (BACKEND, "plain", Job("Gloo with DETAIL", 2), (75, 12, None, None)),
        (BACKEND, "plain", Job("DeepSpeed", 2), (None, 1, 1.5, 1.8)),
        (ONE_WORKER, "plain", GLOO, (12, 8, None, None)),
        (ONE_WORKER, "plain", MPI_MEMORY, (None, 0.9, 0.9, 2)),
        (ONE_WORKER, "shared", MPI_MEMORY, (None, 2, 2.5, 4.5)),
        (Job("muster", 1, 4), "plain", Job(MPI_MEMORY.runs, 4), (None, 0.75, 0.9, 2)),
        (TWO_WORKERS, "plain", GLOO, (3, 1.5, 1.1, 1.1)),
        (TWO_WORKERS, "plain", TENSORFLOW, (None,) * 4),
        (TWO_WORKERS, "shared", MPI_TCP, (None, None, None, 1.3)),
        (Job("muster", 2, 2), "plain", Job("Gloo", 4), (4, 3, 1.5, 1.5)),
        (Job("muster", 4), "plain", Job("Gloo", 4), (2, 1.8, 1, 1)),
    ):
        way = "torch.distributed" if ours == BACKEND else memory
        row = f"{ours.workers} x {ours.devices}, {way}, against {theirs.runs}"
        for size, target in zip(SIZES, targets, strict=True):
            sides = (
                Side(ours, Case("sum", size, memory)),
                Side(theirs, Case("sum", size)),
            )
            yield Comparison(SUMS, row, name_of(size), *sides, target)


def _moves() -> Iterator[Comparison]:
    for ours in (BACKEND, Job("muster.torch", 2)):
        for kind in ("broadcast", "all_gather", "reduce_scatter", "all_to_all", "send"):
            for size in (8, MIB, 16 * MIB):
                yield Comparison(
                    "Through torch.distributed, against Gloo",
                    f"{kind}, {ours.workers} x {ours.devices}",
                    name_of(size),
                    *(Side(job, Case(kind, size)) for job in (ours, GLOO)),
                    1,
                )


def _gathers() -> Iterator[Comparison]:
    for workers in (2, 4):
        for peer, target in (("TensorFlow", 4), ("Gloo", 1.5)):
            for size in (KIB, 4 * MIB):
                for axis in (0, 1):
                    case = Case("gather", size, axis=axis)
                    yield Comparison(
                        "Ragged gather",
                        f"{workers} x 1, against {peer}",
                        f"{name_of(size)}, axis {axis}",
                        Side(Job("muster", workers), case),
                        Side(Job(peer, workers), case),
                        target,
                    )


def _crowded() -> Iterator[Comparison]:
    for ours in (ONE_WORKER, TWO_WORKERS):
        for size in (8, MIB, 16 * MIB):
            case = Case("sum", size, crowded=True)
            yield Comparison(
                "Sum, beside a busy process on each core",
                f"{ours.workers} x {ours.devices}, plain, against Gloo",
                name_of(size),
                Side(ours, case),
                Side(GLOO, case),
                None,
            )


def _others() -> Iterator[Comparison]:
    def other(row: str, ours: Side, theirs: Side, target: float) -> Comparison:
        return Comparison("Other", row, "Ratio", ours, theirs, target)

    steps = Case("step"), Case("lone step")
    for ours, target in (BACKEND, 2), (Job("muster.torch", 2), 1):
        layout = f"{ours.workers} x {ours.devices}"
        row = f"a DDP step's communication, {layout}, against Gloo"
        yield other(row, Side(ours, *steps), Side(GLOO, *steps), target)
        row = f"an FSDP2 step, {layout}, against Gloo"
        yield other(row, *(Side(x, Case("sharded step")) for x in (ours, GLOO)), 1)

    row = "8 B beside 4,096 idle subgroups, 1 x 2, against none"
    idle = Side(Job("muster with subgroups", 1, 2), Case("sum", 8))
    yield other(row, idle, Side(ONE_WORKER, Case("sum", 8)), 1 / 1.2)

    for width, parameters in (256, "0.4"), (2048, "25"):
        row = f"an Elastic step, {parameters} million parameters, against DDP on muster"
        jobs = ONE_WORKER, BACKEND
        yield other(row, *(Side(x, Case("training", width)) for x in jobs), 0.95)

    whole = Side(TWO_WORKERS, Case("sum", MIB))
    row = "1 MiB as 1,000 arrays, 2 x 1, against one array"
    yield other(row, Side(TWO_WORKERS, Case("list", MIB)), whole, 1 / 3)
    row = "1 MiB as 1,000 PyTorch tensors, 2 x 1, against one array"
    yield other(row, Side(TWO_WORKERS, Case("list", MIB, "torch")), whole, 1 / 3)
    row = "1 MiB into 1,000 new arrays, 2 x 1, against one new array"
    parts, whole = (Side(TWO_WORKERS, Case(k, MIB)) for k in ("new sums", "new sum"))
    yield other(row, parts, whole, 1 / 3)

    wide = Side(TWO_WORKERS, Case("sum", 16 * MIB))
    for dtype in ("float16", "bfloat16"):
        narrow = Side(TWO_WORKERS, Case("sum", 16 * MIB, dtype=dtype))
        yield other(f"16 MiB of {dtype}, 2 x 1, against float32", narrow, wide, 0.7)


COMPARISONS = (*_sums(), *_moves(), *_gathers(), *_crowded(), *_others())
