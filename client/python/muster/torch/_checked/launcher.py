"""Checks one group's calls for one delegate, and launches them in that order."""

import contextlib
import threading
import weakref
from datetime import timedelta
from typing import Any

import torch

from muster import _native
from muster._errors import Error, text_of
from muster._handle import call_when_done
from muster.torch._arguments import Tensors
from muster.torch._checked import futures, layouts
from muster.torch._checked.delegates import Call, Delegate
from muster.torch._checked.descriptions import COLLECTIVES, Describer, partner_of
from muster.torch._checked.guard import Guard
from muster.torch._checked.work import CheckedWork
from muster.torch._checks import check_finite

SENDS = ("send", "recv", "recv_anysource")


def is_blocking(call: Call) -> bool:
    return not getattr(call.args[-1], "asyncOp", True)


class Launcher:
    """Any thread may call it."""

    def __init__(self, guard: Guard, delegate: Delegate) -> None:
        self.delegate = delegate
        self._guard = guard
        self._rank = guard.membership.rank
        self._describer = Describer(guard.membership.rank, guard.membership.size)
        self._checks_finite = _native.checks_finite()
        # Held from a check to its launch. Sends have their own, as a peer may need
        # one before it comes to the collective that another thread waits in.
        self._collective_turn = threading.RLock()
        self._send_turn = threading.RLock()
        # For a delegate that survives no mismatch: those that await their checks.
        self._waiting: list[CheckedWork] = []
        self._waiting_lock = threading.RLock()
        # Asynchronous collectives that the program may still wait for.
        self._unwaited: weakref.WeakKeyDictionary[CheckedWork, None] = (
            weakref.WeakKeyDictionary()
        )

    def new_work(self, device: Any, timeout: timedelta) -> CheckedWork:
        return CheckedWork(
            self._guard, self.delegate, device, timeout, self._launch_agreed
        )

    def run(self, call: Call, tensors: Tensors, timeout: timedelta) -> CheckedWork:
        """It raises the error of a blocking call's check."""
        work, is_send = self.new_work(tensors[0].device, timeout), call.method in SENDS
        if not is_send:
            futures.await_callbacks()
        with self._send_turn if is_send else self._collective_turn:
            try:
                is_sound = self.add(work, call, tensors, timeout)
                self.start(work, is_sound)
                if not (is_send or is_blocking(call)):
                    self._unwaited[work] = None
            except Exception:
                raise
            except BaseException as error:
                # The others may have launched it, and would wait for good.
                self._guard.note_failure(error, is_own=True)
                raise
        # The delegate runs collectives in order, and knows nothing of the copies.
        if not is_send and work.copies_back:
            with contextlib.suppress(Error):  # The program's own wait raises it.
                work.wait()
        return work

    def add(
        self, work: CheckedWork, call: Call, tensors: Tensors, timeout: timedelta
    ) -> bool:
        """Starts the call's check. Returns whether its own arguments are sound."""
        method, args = call
        fields = self._partner_of(call) if method in SENDS else {}
        inputs, written, copies = [], [], []  # type: ignore[var-annotated]
        try:
            inputs, described, written = getattr(self._describer, method)(*args)
            self._check_tensors(method, tensors, written)
            if self._checks_finite and "op" in described:
                # A reduce-scatter has its outputs first, and then its inputs.
                check_finite(layouts.tensors_in(args[-2:-1]))
            if not all(map(layouts.is_plain, tensors)):
                for earlier in [] if method in SENDS else list(self._unwaited):
                    earlier.wait()
                args, copies = layouts.made_plain(args, tensors, written)
            if "structure" in fields and "structure" in described:
                fields["structure"] += f", {described['structure']}"
            fields = {**described, **fields}
        except Exception as error:
            fields["refusal"] = f"{COLLECTIVES[method].lower()}: {text_of(error)}"

        check: _native.Check | None = None
        # NCCL lets a batch send to its own rank, and there is nobody to ask of that.
        if not (work.is_open_batch and method in SENDS and args[1] == self._rank):
            waits, seconds = is_blocking(call), timeout.total_seconds()
            start = self._guard.checker.start
            check = start(COLLECTIVES[method], inputs, fields, seconds, not waits)
            if waits:
                check.check()
        elif "refusal" in fields:
            self._guard.note_failure(ValueError(fields["refusal"]), is_own=True)
        work.tracked.is_collective |= method not in SENDS
        work.add(check, Call(method, args), written or tensors, copies)
        return "refusal" not in fields

    def start(self, work: CheckedWork, is_sound: bool = True) -> None:
        """For one whose checks have all begun."""
        self._guard.track(work.tracked)
        if not is_sound:
            work.is_open_batch = False
        elif self.delegate.survives_mismatch:
            work.launch()
        elif (check := work.tracked.checks[0]).agreed:
            with self._waiting_lock:
                if self._waiting:
                    self._launch_agreed()
                work.launch()
        else:
            with self._waiting_lock:
                self._waiting.append(work)
            call_when_done(check, self._launch_agreed)

    def _launch_agreed(self) -> None:
        with self._waiting_lock:
            # Checks agree in order. So from the last to the first, none is found
            # agreed without those that it must follow.
            agreed = {x for x in reversed(self._waiting) if x.tracked.is_agreed()}
            due = [work for work in self._waiting if work in agreed]
            self._waiting = [work for work in self._waiting if work not in agreed]
            for work in due:
                # Gloo's threads take on the modes of the one that launches.
                with torch.inference_mode(work.is_for_inference), torch.no_grad():
                    work.launch()

    def _partner_of(self, call: Call) -> dict[str, Any]:
        fields = partner_of(*call)
        if self.delegate.matches_tags:
            return fields
        # It pairs them by their order, and so must the check.
        return {"root": fields["root"], "structure": f"tag {fields['tag']}"}

    def _check_tensors(self, method: str, tensors: Tensors, written: Tensors) -> None:
        if method == "recv_anysource" and self.delegate.survives_mismatch:
            raise ValueError("its delegate needs to be told the source")
        for tensor in tensors[1:]:
            if tensor.device != tensors[0].device:
                raise ValueError(
                    f"the tensors are on both {tensors[0].device} and {tensor.device}"
                )
        layouts.check_memory(tensors)
        layouts.check_outputs(written)
