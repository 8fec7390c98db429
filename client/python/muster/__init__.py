"""Collectives that never hang and are never silently wrong.

    with muster.connect() as group:
        total = group.all_reduce(x)

`import muster.torch` adds the torch.distributed backend "muster".
"""

import _muster_commands

from muster import _frames, _native, gradients  # noqa: F401
from muster._cluster import LocalCluster
from muster._errors import Aborted, Error, Mismatch, PeerLost, Timeout
from muster._group import Group, connect
from muster._handle import Handle
from muster._replica import PerReplica, Replica, current_replica, device_scope
from muster._sparse import IndexedSlices
from muster._strategy import ClusterResolver, InputContext, Strategy
from muster._variable import Variable

__version__ = _native.VERSION

_muster_commands.offer_gpu_libraries()

__all__ = [
    "Aborted",
    "ClusterResolver",
    "Error",
    "Group",
    "Handle",
    "IndexedSlices",
    "InputContext",
    "LocalCluster",
    "Mismatch",
    "PeerLost",
    "PerReplica",
    "Replica",
    "Strategy",
    "Timeout",
    "Variable",
    "connect",
    "current_replica",
    "device_scope",
    "gradients",
]
