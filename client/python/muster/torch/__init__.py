"""muster for PyTorch: the torch.distributed backend, Elastic, and differentiable calls.

From 2.14 on, `torch.distributed.init_process_group("muster")` finds the backend by
itself. On earlier releases, importing this module registers it.

The functions here take a process group of that backend or a `muster.Group`, and by
default the world. The collectives are differentiable. Their gradients are those of the
sum of all ranks' losses, and every rank must run the backward pass.
"""

import functools

import torch.distributed as dist
from torch._C import _distributed_c10d

from muster._errors import Error
from muster.torch._autograd import all_gather, all_reduce, all_to_all, reduce_scatter
from muster.torch._backward import cause_of
from muster.torch._checked.watchdog import recoverable
from muster.torch._checks import check_equal
from muster.torch._delegation import BACKEND, accelerator
from muster.torch._elastic.trainer import Elastic
from muster.torch._membership import group_of

__all__ = [
    "Elastic",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "cause_of",
    "check_equal",
    "group_of",
    "recoverable",
    "reduce_scatter",
]


def _python_can_define_backends() -> bool:
    """Without a constructor, the class has only the one that refuses."""
    constructor = _distributed_c10d.Backend.__init__
    return not isinstance(constructor, type(object.__init__))


@functools.cache
def register() -> None:
    """The entry point that PyTorch calls. Importing this module has done so."""
    if _python_can_define_backends():
        from muster.torch._backend import create
    else:
        from muster.torch._adapter import create
    devices = list(dict.fromkeys(["cpu", "cuda", accelerator() or "cpu"]))
    dist.Backend.register_backend(BACKEND, create, extended_api=True, devices=devices)
    # Programs and frameworks catch this to tell a failed job from their own bugs.
    Error.__bases__ = (dist.DistBackendError,)


register()
