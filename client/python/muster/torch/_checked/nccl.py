"""PyTorch's NCCL backend as a delegate."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from muster.torch._checked.delegates import Delegate, Setup

# Left to itself, it would abort or end the process before the peers have heard.
_NO_HANDLING = {
    f"TORCH_NCCL_{name}": "0"
    for name in ("ASYNC_ERROR_HANDLING", "BLOCKING_WAIT", "DESYNC_DEBUG")
}
_RELAXED_CAPTURE = 2


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _connects_when_made() -> bool:
    """So does the backend of 2.16, for all members, unless it is told to wait."""
    return hasattr(dist.ProcessGroupNCCL.Options, "lazy_init")


class Nccl(Delegate):
    lacks = frozenset(
        {
            *("BAND", "BOR", "BXOR"),
            *(torch.int16, torch.uint16, torch.uint32, torch.uint64),
            *(torch.complex64, torch.complex128),
        }
    )

    @staticmethod
    def connects_pairs() -> bool:
        return not _connects_when_made()

    def _adopt_thread(self) -> None:
        """Its queries must not spoil a graph that another thread is capturing."""
        super()._adopt_thread()
        mode = ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE))
        if torch.version.hip is None:
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(mode)

    def _make_backend(self, setup: Setup) -> Any:
        options = setup.options
        if not isinstance(options, dist.ProcessGroupNCCL.Options):
            options = dist.ProcessGroupNCCL.Options()
        if _connects_when_made():
            # In a launch, a timeout can name the rank that the connection lacks.
            options.lazy_init = not setup.connects_now
        if setup.connects_now or _connects_when_made():
            self._group.bound_device_id = self.device
        with _environment(_NO_HANDLING):
            return super()._make_backend(setup._replace(options=options))

    def _question_for(self, work: Any) -> Callable[[], bool]:
        """It does not keep the work, which would keep the outputs' memory."""
        outcome = None if work is None else work.get_future_result()

        def has_finished() -> bool:
            if outcome is not None and outcome.done() and int(outcome.value()) == 0:
                return True
            if int(error := self.backend.get_error()) != 0:
                raise dist.DistBackendError(f"NCCL reports {error.name}")
            return False

        return has_finished
