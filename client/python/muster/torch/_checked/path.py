"""Decides which of a process group's calls go to a delegate, and makes that."""

import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from muster.torch._arguments import Tensors
from muster.torch._checked import placement, watchdog
from muster.torch._checked.delegates import Call, Delegate, Setup
from muster.torch._checked.gloo import Gloo
from muster.torch._checked.guard import Guard
from muster.torch._checked.launcher import SENDS, Launcher, is_blocking
from muster.torch._checked.layouts import tensors_in
from muster.torch._checked.nccl import Nccl
from muster.torch._checked.placement import Placement
from muster.torch._checked.work import CheckedWork
from muster.torch._membership import Membership
from muster.torch._work import Done


@functools.cache
def _class_of(name: str) -> type[Delegate]:
    return Gloo if name == "gloo" else Nccl if name.startswith("nccl") else Delegate


class _Lane:
    """One kind of device in one epoch of a group. Its delegate is made when needed."""

    def __init__(self, guard: Guard, name: str, device: Any, options: Any) -> None:
        self.guard = guard
        self.device = device
        self.launcher: Launcher | None = None
        self._name = name
        self._options = options
        self._making = threading.Lock()
        prefix = f"{device.type} {guard.epoch}"
        self._store = dist.PrefixStore(prefix, guard.membership.store)
        self._placement: Placement | None = None
        if name != "gloo" and (identity := placement.identity_of(device)):
            self._placement = Placement(guard, self._store, identity)
        # What has been found out: for all ranks under None, and for single partners.
        self._are_apart: dict[int | None, bool] = {}
        self._has_met = False

    def serves(self, partner: int | None, timeout: timedelta) -> bool:
        """Whether the whole group, or this rank and one other, may use the delegate."""
        if self._placement is None:
            return True
        if partner not in self._are_apart:
            membership = self.guard.membership
            ranks = range(membership.size)
            pair = [membership.rank] + [rank for rank in ranks if rank == partner]
            self._are_apart[partner] = self._placement.are_apart(
                ranks if partner is None else sorted(set(pair)), timeout
            )
        return self._are_apart[partner]

    def meet(self, timeout: timedelta) -> None:
        """Before the first collective, so that a timeout names whoever is absent."""
        if self._placement is not None and not self._has_met:
            group = self.guard.membership.group
            group.barrier(name="before the first call on a GPU", timeout=timeout)
            self._has_met = True

    def open(self, timeout: timedelta, connects_now: bool = False) -> Launcher:
        if self.launcher is not None:
            return self.launcher
        guard = self.guard
        setup = Setup(
            self._name,
            self.device,
            guard.membership,
            self._store,
            timeout,
            self._options,
            connects_now,
        )
        try:
            with self._making, guard.launching:
                if self.launcher is None:
                    delegate = _class_of(self._name)(setup)
                    guard.delegates.append(delegate)
                    self.launcher = Launcher(guard, delegate)
                return self.launcher
        except Exception as error:
            guard.note_failure(error, is_own=not isinstance(error, dist.DistError))
        guard.raise_verdict()


class CheckedPath:
    """Of one process group. Any thread may call it, but only one may coalesce."""

    def __init__(
        self,
        membership: Membership,
        names: dict[str, str],
        timeout: timedelta,
        options: Any,
    ) -> None:
        self._membership = membership
        self._names = names
        self._options = options
        self._lanes: dict[str, _Lane] = {}
        self._making = threading.Lock()
        # In a coalescing block: the batches so far, and whether each may be launched.
        self._batches: dict[Launcher, tuple[CheckedWork, bool]] | None = None
        self._batch_blocks = False
        if "cpu" in names:  # Gloo connects all ranks as it is made.
            self._lane_of(torch.device("cpu")).open(timeout)

    def run(self, call: Call, timeout: timedelta) -> Any:
        """Returns its Work, or None if muster is to move the tensors itself."""
        tensors = tensors_in(call.args)
        if not tensors or (device := tensors[0].device).type not in self._names:
            return None
        kind = _class_of(self._names[device.type])
        if not kind.takes(*call, tensors):
            return None
        lane = self._lane_of(device)
        lane.guard.raise_if_broken()
        partner = None
        if call.method not in SENDS:
            lane.meet(timeout)
        elif self._batches is None and kind.connects_pairs():
            partner = -1 if call.method == "recv_anysource" else call.args[1]
        if not lane.serves(partner, timeout):
            return None
        launcher = lane.open(timeout)
        if self._batches is not None and launcher.delegate.coalesces:
            return self._add_to_batch(self._batches, launcher, call, tensors, timeout)
        return launcher.run(call, tensors, timeout)

    def connect(self, device: Any, timeout: timedelta) -> Any:
        """The delegate's backend, connected now. None if there is to be none."""
        if device.type not in self._names:
            return None
        lane = self._lane_of(device)
        if lane.launcher is None and not lane.serves(None, timeout):
            return None
        return lane.open(timeout, connects_now=True).delegate.backend

    def backend_for(self, kind: str | None) -> Any:
        """The delegate's, if that has been made."""
        lane = self._lanes.get(kind or "")
        return lane and lane.launcher and lane.launcher.delegate.backend

    def coalesces(self) -> bool:
        """Whether a delegate needs batches, or may turn out to."""
        if any(
            x.launcher and x.launcher.delegate.coalesces for x in self._lanes.values()
        ):
            return True
        return any(
            kind != "cpu" and getattr(torch, kind).is_initialized()
            for kind in self._names
        )

    def start_coalescing(self) -> None:
        self._batches, self._batch_blocks = {}, False

    def end_coalescing(self) -> list[CheckedWork]:
        """Launches the block's batches."""
        batches, self._batches = self._batches or {}, None
        for launcher, (batch, is_sound) in batches.items():
            launcher.start(batch, is_sound)
            if self._batch_blocks:  # The delegate has put it on the current stream.
                batch.wait()
        return [batch for batch, _ in batches.values()]

    def begin_barrier(self) -> Callable[[], None]:
        """Waits for the current stream, as NCCL's barrier does.

        Returns what waits for the collectives so far, and raises if one has failed.
        """
        if "cuda" in self._names and torch.cuda.is_initialized():
            lane = self._lanes.get("cuda")
            index = lane.device.index if lane else torch.cuda.current_device()
            if torch._C._cuda_hasPrimaryContext(index):
                torch.cuda.current_stream(index).synchronize()
        guard: Guard | None = self._membership.guard
        if guard is None or guard.epoch != self._membership.group.epoch:
            return lambda: None
        earlier = [call for call in guard.collectives() if call.is_collective]

        def finish() -> None:
            for call in earlier:
                guard.settle(call)
                if not call.has_finished:
                    guard.raise_verdict()

        return finish

    def _lane_of(self, device: Any) -> _Lane:
        guard = watchdog.guard_of(self._membership)
        lane = self._lanes.get(device.type)
        if lane is None or lane.guard is not guard:
            with self._making:
                if self._lanes.get(device.type) is lane:
                    name = self._names[device.type]
                    self._lanes[device.type] = _Lane(guard, name, device, self._options)
            lane = self._lanes[device.type]
        return lane

    def _add_to_batch(
        self,
        batches: dict[Launcher, tuple[CheckedWork, bool]],
        launcher: Launcher,
        call: Call,
        tensors: Tensors,
        timeout: timedelta,
    ) -> Any:
        batch, is_sound = batches.get(launcher) or (
            launcher.new_work(tensors[0].device, timeout),
            True,
        )
        batch.is_open_batch = True
        batches[launcher] = (
            batch,
            launcher.add(batch, call, tensors, timeout) and is_sound,
        )
        self._batch_blocks |= is_blocking(call)
        return Done(tensors) if is_blocking(call) else batch
