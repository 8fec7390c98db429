"""Gloo as a delegate. Its waits block the host, and it has no abort of its own."""

import concurrent.futures
import contextlib
from datetime import timedelta
from typing import Any

import torch

from muster.torch._arguments import Tensors
from muster.torch._checked import threads
from muster.torch._checked.delegates import Delegate, Launch, OnReady, Probe
from muster.torch._checked.layouts import tensors_in

# Their work ends only inside a wait, which cannot be repeated after a timeout.
_END_IN_A_WAIT = ("send", "recv", "reduce_scatter")
_UNUSED_TAG = 2**31 - 1


class _Polled(Launch):
    def hand_over(self, seconds: float) -> bool:
        try:
            self._work.wait(timedelta(seconds=seconds))
        except RuntimeError:
            if not self._work.is_completed():
                return False
            self._work.wait()
        return True


class _Awaited(Launch):
    """A thread of its own waits for it."""

    def __init__(self, work: Any, device: Any) -> None:
        self._ended = ended = _Outcome()
        super().__init__(work, device, Probe(lambda: ended.has_come(0)))
        threads.start(lambda: ended.take(work))

    def hand_over(self, seconds: float) -> bool:
        return self._ended.has_come(seconds)

    def when_ready(self, callback: OnReady) -> None:
        self._ended.add_done_callback(lambda ended: callback(ended.exception()))


class _Outcome(concurrent.futures.Future[None]):
    def take(self, work: Any) -> None:
        try:
            with torch.inference_mode():  # It may write outputs of either kind.
                work.wait()
        except Exception as error:
            self.set_exception(error)
        else:
            self.set_result(None)

    def has_come(self, seconds: float) -> bool:
        try:
            self.result(seconds)
        except TimeoutError:
            return False
        return True


class Gloo(Delegate):
    is_exact = True
    # A message that is longer than its buffer ends the receiver's process.
    survives_mismatch = False
    matches_tags = True
    lacks = frozenset(
        {
            *("alltoall", "gather_single", "AVG", "PREMUL_SUM"),
            *(torch.int16, torch.uint16, torch.uint32, torch.uint64),
            *(torch.complex64, torch.complex128),
            *(kind for name, kind in vars(torch).items() if name.startswith("float8")),
        }
    )

    @classmethod
    def takes(cls, method: str, args: tuple[Any, ...], tensors: Tensors) -> bool:
        if method in ("allgather", "reduce_scatter"):
            parts = tensors_in(args[0 if method == "allgather" else 1])
            if any(part.shape != parts[0].shape for part in parts):
                return False
        return super().takes(method, args, tensors)

    def abort(self) -> None:
        """A receive that times out closes all connections, which fails every call."""
        with contextlib.suppress(RuntimeError):
            work = self._group.recv_anysource([torch.zeros(1)], _UNUSED_TAG)
            work.wait(timedelta(milliseconds=1))

    def _launch_of(self, work: Any, method: str, device: Any) -> Launch:
        if method.startswith(_END_IN_A_WAIT):
            return _Awaited(work, device)
        return _Polled(work, device, Probe(self._question_for(work)))
