"""muster for PyTorch. Importing it registers the torch.distributed backend.

    import muster.torch
    torch.distributed.init_process_group("muster")

The functions here are differentiable. They take a process group of that backend
or a muster.Group, and by default the world.
"""

import torch.distributed as dist

from muster.torch._autograd import all_gather, all_reduce, all_to_all, reduce_scatter
from muster.torch._backend import BACKEND, group_of
from muster.torch._rendezvous import create_process_group

__all__ = ["all_gather", "all_reduce", "all_to_all", "group_of", "reduce_scatter"]

dist.Backend.register_backend(
    BACKEND, create_process_group, extended_api=True, devices=["cpu", "cuda"]
)
