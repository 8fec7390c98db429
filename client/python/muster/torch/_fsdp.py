"""Has FSDP2 on a CPU gather and reduce in the daemon's memory, which needs no staging.

FSDP2 allocates its buffers anew for every call, and new pages are slow, so they come
from a pool. It asks a backend for them only if each module is told to, so its own
allocator is wrapped instead.
"""

import functools
import math
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from muster._errors import Error
from muster._group import Group

_MODULE = "torch.distributed.fsdp._fully_shard._fsdp_collectives"
# Less is staged as quickly.
_LEAST_BYTES = 256 << 10
# The pool grows only while its unused buffers hold less than this many of its largest.
_MOST_UNUSED = 4


class Pool:
    """Any thread may call it. Each use of its lists is one operation, under no lock."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._unused: dict[int, list[Any]] = {}  # By size.

    def serve_fsdp(self) -> None:
        """While it lives, if no other does and the program has imported FSDP2."""
        if not _serving and _MODULE in sys.modules:
            _wrap_allocator()
            _serving.add(self)

    def allocate(self, shape: Sequence[int], dtype: Any) -> Any:
        """Returns None where ordinary memory is better."""
        size = math.prod(shape) * dtype.itemsize
        if size < _LEAST_BYTES:
            return None
        unused = self._unused.setdefault(size, [])
        try:
            buffer = unused.pop()
        except IndexError:
            if (buffer := self._grow(size)) is None:
                return None
        # The tensor's storage holds this view, until all that share it have gone.
        loan = buffer.view()
        weakref.finalize(loan, unused.append, buffer).atexit = False
        return torch.frombuffer(loan, dtype=dtype).view(*shape)

    def _grow(self, size: int) -> Any:
        counts = {each: len(buffers) for each, buffers in self._unused.copy().items()}
        if sum(each * n for each, n in counts.items()) >= _MOST_UNUSED * max(counts):
            return None
        try:
            return self._group.empty(size, "uint8")
        except Error:  # The call that follows tells of anything that matters.
            return None


_serving: weakref.WeakSet[Pool] = weakref.WeakSet()  # At most one.


@functools.cache
def _wrap_allocator() -> None:
    mixin: Any = getattr(sys.modules[_MODULE], "DefaultAllocMixin", None)
    if mixin is None:
        return
    pytorchs = mixin.allocate

    def allocate(self: Any, size: Sequence[int], *, dtype: Any, device: Any) -> Any:
        # A tracer, or a mode such as that of fake tensors, must see the allocation.
        is_watched = (
            torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
        )
        if not is_watched and device.type == "cpu":
            for pool in list(_serving):
                if (tensor := pool.allocate(size, dtype)) is not None:
                    return tensor
        return pytorchs(self, size, dtype=dtype, device=device)

    mixin.allocate = allocate
