"""Has DDP keep its buckets on a CPU in the daemon's memory, which needs no staging."""

import os
from typing import Any

import torch

from muster._errors import Error
from muster._group import Group

_SWITCH = "DDP_DISABLE_COMM_MEM"


def can_serve(group: Group) -> bool:
    """Earlier releases ask whether a backend in Python has memory, and then fail."""
    return group.gpu is None and bool(torch.__version__ >= "2.16")


def ask_ddp() -> None:
    """DDP takes memory from a backend only if told to, and then from every backend.

    So where there is an accelerator, that choice stays the user's.
    """
    if _SWITCH not in os.environ and torch.accelerator.device_count() == 0:
        os.putenv(_SWITCH, "0")


def allocate(group: Group, length: int, dtype: Any) -> Any:
    try:
        return group.empty(length, dtype)
    except (Error, TypeError):  # The call that follows tells of anything that matters.
        return torch.empty(length, dtype=dtype)
