"""One exchange through a process group's store: all tell rank 0, and it decides.

A store may hold the keys of an earlier group of the same name. They stay when a
group is made again, and when torchrun restarts a job whose ranks got differently
far. So each rank sends rank 0 a random word, and the answer that is addressed to
that word names a part of the store that is new.
"""

import json
import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from muster._errors import Error, Timeout, describe, make_error

_POLL_SECONDS = 0.005
_LEAST_WAIT = timedelta(milliseconds=1)  # A store takes zero for no limit.


def meet(
    store: Any,
    rank: int,
    size: int,
    record: object,
    decide: Callable[[list[Any]], object],
    timeout: timedelta,
) -> tuple[list[Any], Any]:
    """Returns every rank's record, and what `decide` made of them on rank 0.

    Both travel as JSON. If `decide` raises an Error, every rank does.
    """
    deadline = time.monotonic() + timeout.total_seconds()
    if rank == 0:
        outcome = _lead(store, size, record, decide, deadline)
    else:
        outcome = _follow(store, rank, size, record, deadline)
    if "failure" in outcome:
        code, message, ranks = outcome["failure"]
        raise make_error(code, message.encode(), ranks)
    return outcome["records"], outcome["decision"]


def _lead(
    store: Any,
    size: int,
    record: object,
    decide: Callable[[list[Any]], object],
    deadline: float,
) -> dict[str, Any]:
    prefix = secrets.token_hex(8)
    fresh = dist.PrefixStore(prefix, store)
    fresh.set("0", json.dumps(record))
    try:
        absent = list(range(1, size))
        while absent := _absent(fresh, absent):
            if time.monotonic() > deadline:
                raise _timeout(absent)
            for other in absent:
                if store.check([f"word/{other}"]):
                    word = store.get(f"word/{other}").decode()
                    store.compare_set(f"answer/{word}", "", prefix)
            time.sleep(_POLL_SECONDS)
        records = [json.loads(fresh.get(str(other))) for other in range(size)]
        outcome = {"records": records, "decision": decide(records)}
    except Error as error:
        outcome = {"failure": describe(error)}
    fresh.set("outcome", json.dumps(outcome))
    return outcome


def _follow(
    store: Any, rank: int, size: int, record: object, deadline: float
) -> dict[str, Any]:
    word = secrets.token_hex(8)
    store.set(f"word/{rank}", word)
    if not _appears(store, f"answer/{word}", deadline):
        raise _timeout([0])
    fresh = dist.PrefixStore(store.get(f"answer/{word}").decode(), store)
    fresh.set(str(rank), json.dumps(record))
    if not _appears(fresh, "outcome", deadline):
        raise _timeout(_absent(fresh, list(range(size))) or [0])
    outcome: dict[str, Any] = json.loads(fresh.get("outcome"))
    return outcome


def _appears(store: Any, key: str, deadline: float) -> bool:
    left = timedelta(seconds=deadline - time.monotonic())
    try:
        store.wait([key], max(left, _LEAST_WAIT))
    except dist.DistNetworkError:
        raise
    except RuntimeError:  # Stores differ in what they raise at a timeout.
        return False
    return True


def _absent(fresh: Any, ranks: list[int]) -> list[int]:
    return [rank for rank in ranks if not fresh.check([str(rank)])]


def _timeout(absent: list[int]) -> Timeout:
    return Timeout(
        f"Timeout while making a process group: ranks {absent} have not come.",
        "DEADLINE_EXCEEDED",
        absent,
    )
