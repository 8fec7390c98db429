"""What is compared with what, and the ratio that each comparison aims at."""

from collections.abc import Iterator
from typing import NamedTuple

KIB, MIB = 2**10, 2**20
SIZES = (8, 64 * KIB, MIB, 16 * MIB, 128 * MIB)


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
        (ONE_WORKER, "plain", GLOO, (12, 12, 8, None, None)),
        (ONE_WORKER, "plain", MPI_MEMORY, (None, None, None, 1.5, 2)),
        (ONE_WORKER, "shared", MPI_MEMORY, (None, None, 2, 3, 5)),
        (TWO_WORKERS, "plain", TENSORFLOW, (25, 25, 6, 5, 5)),
        (TWO_WORKERS, "plain", GLOO, (3, 3, 2.5, 1.2, 1.2)),
        (TWO_WORKERS, "shared", GLOO, (None, None, None, 1.5, 1.5)),
        (TWO_WORKERS, "shared", MPI_TCP, (None, None, None, 1, 1.3)),
        (Job("muster", 2, 2), "plain", Job("Gloo", 4), (4, 4, 3, 2, 2)),
        (Job("muster", 4), "plain", Job("Gloo", 4), (None,) * 5),
    ):
        row = f"{ours.workers} x {ours.devices}, {memory}, against {theirs.runs}"
        for size, target in zip(SIZES, targets, strict=True):
            sides = (
                Side(ours, Case("sum", size, memory)),
                Side(theirs, Case("sum", size)),
            )
            yield Comparison(SUMS, row, name_of(size), *sides, target)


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
    row = "a DDP step's communication, 1 x 2, against Gloo"
    yield other(row, Side(Job("muster.torch", 1, 2), *steps), Side(GLOO, *steps), 2)

    for width, parameters in (256, "0.4"), (2048, "25"):
        row = f"an Elastic step, {parameters} million parameters, against DDP on muster"
        jobs = ONE_WORKER, Job("muster.torch", 1, 2)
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


COMPARISONS = (*_sums(), *_gathers(), *_crowded(), *_others())
