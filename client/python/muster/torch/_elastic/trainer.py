"""The loop of an elastic job: its steps, its votes, and its way back after a loss."""

import contextlib
import copy
import functools
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from muster import _native
from muster._collectives import Seconds
from muster._errors import Aborted, Error, Mismatch, PeerLost, Timeout
from muster._exit import at_exit
from muster._group import Group, connect
from muster.torch._elastic import shares
from muster.torch._elastic.averager import Averager, Point
from muster.torch._elastic.buckets import layout_of
from muster.torch._elastic.state import Buffers, State, broadcast_saved
from muster.torch._elastic.transport import Transport

_BREAKS = (PeerLost, Timeout, Aborted)
_DEFAULT_TIMEOUT = 600.0
# A reform may rightly wait this long for a member, and again for a new resolver.
_REFORM_ALLOWANCE = 5.0
# With no step committed between them, beside one for each member.
_MOST_FAILURES = 10

# What a rank may have to tell as it comes to commit.
_JOINERS, _FOREIGN = 1, 2

_open: "weakref.WeakSet[Elastic]" = weakref.WeakSet()


class _Progress(NamedTuple):
    """Members for which both of the first two are equal have the same state."""

    # Rises whenever the members have caught up. 0 for a process that never has.
    generation: int
    step: int
    digest: int
    stop: int  # Of the loop that it is in.


class Elastic:
    """Trains a model on whichever processes are there, with no step lost or repeated.

    ```python
    elastic = Elastic(model, optimizer, min_size=2)
    for step in elastic.steps(1000):
        rows = elastic.share(batch_for(step))
        loss_of(elastic.module, rows).backward()
        elastic.commit()
    ```

    Under a launcher, or with a `size`, training starts when all have come. A named job
    with neither starts once it has `min_size`. All begin with rank 0's state.

    Args:
        model: The module itself, without DDP around it.
        optimizer: One optimizer, or a list of them.
        min_size: The fewest processes that may train.
        state: What a joiner needs beside the model and the optimizer, by name: objects
            with `state_dict`, tensors, generators and dicts.
        timeout: For every wait for the others. The default is `MUSTER_TIMEOUT`, or
            else 10 minutes.
        step: Where to begin, as after a checkpoint.
        **options: Arguments of `muster.connect`, such as `job`, `size` and `address`.

    Attributes:
        module (torch.nn.Module): The model.
        step (int): The current step.
        group (Group): The current group, whose calls raise at a failure as any do.
    """

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        min_size: int = 1,
        state: Mapping[str, Any] | None = None,
        *,
        timeout: Seconds = None,
        step: int = 0,
        **options: Any,
    ) -> None:
        if not isinstance(min_size, int) or min_size < 1:
            raise Mismatch(
                f"min_size must be a positive integer, not {min_size!r}.",
                "INVALID_ARGUMENT",
            )
        if hasattr(model, "no_sync") and hasattr(model, "process_group"):
            raise Mismatch(
                f"Elastic takes the place of {type(model).__name__}. Give it the "
                "model itself.",
                "INVALID_ARGUMENT",
            )
        self.module = model
        self.step = step
        self._optimizers = (
            list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        )
        self._min_size = min_size
        self._state = State(model, self._optimizers, state or {})
        self._buffers = Buffers(model)
        # The places of all parameters so far trained. Programs freeze some by turns.
        self._trained: set[int] = set()
        is_named = options.get("job") or os.environ.get("MUSTER_JOB")
        if is_named and options.get("size") is None and not _native.is_launched():
            options["min_size"] = min_size  # Nothing says how many will come.
        self._connect = functools.partial(connect, timeout=timeout, **options)
        self.group: Group = self._connect()
        if isinstance(timeout, timedelta):
            timeout = timeout.total_seconds()
        self._timeout = timeout or _native.timeout_of_environment() or _DEFAULT_TIMEOUT

        self._generation = 0
        self._is_caught_up = False
        # A joiner's state, and its sender's `stop`, until it has come to that loop.
        self._ahead: tuple[Any, int] | None = None
        self._break: Error | None = None  # That no reform has followed yet.
        self._failures = 0
        self._has_joiners = False
        self._transport: Transport | None = None
        self._averager: Averager | None = None
        self._is_in_step = False
        self._shared: list[int] = []  # The rows of each of this step's batches.
        self._passes_at_share = -1
        self._hooks = [
            each.register_step_pre_hook(self._refuse_step) for each in self._optimizers
        ]
        _open.add(self)

    @property
    def rank(self) -> int:
        """This process's rank, which may change between steps."""
        return self.group.rank

    @property
    def size(self) -> int:
        """The number of processes that train, which may change between steps."""
        return self.group.size

    def steps(self, stop: int) -> Iterator[int]:
        """Yields each step below `stop` until it is committed.

        Between two, the group reforms and joiners catch up. With fewer than `min_size`
        it waits for the timeout, and then raises.
        """
        if self._ahead is not None:  # It has run what follows loops that are long past.
            saved, own_stop = self._ahead
            self._state.load(copy.deepcopy(saved))
            self._ahead = self._ahead if stop < own_stop else None
        while True:
            self._recover(stop)
            if self.step >= stop:
                return
            averager = self._begin_step()
            try:
                yield self.step
            finally:
                is_open, self._is_in_step = self._is_in_step, False
                averager.end_step()
                if is_open:
                    self._discard_step()
            if is_open:
                raise Error(
                    f"Step {self.step} has ended without commit().",
                    "FAILED_PRECONDITION",
                )
            # Nobody leaves while another may need it to learn the last verdict.
            self._is_caught_up &= self.step < stop

    def share(self, batch: Any, weight: Any = None) -> Any:
        """Returns this rank's rows of a batch that is the same on all.

        The batch may be a tuple or a dict of parts. A list is a list of rows, unless
        its tensors differ in dtype or dimensions.

        The backward passes that follow count by the share's part of the rows. If the
        loss is a mean over something else, `weight` says how much of that there is: as
        a number for each row, as a function of some rows, or as this share's number.
        """
        parts = shares.split(shares.count_rows(batch), self.size)
        if self._is_in_step and self._averager and torch.is_grad_enabled():
            self._shared.append(parts[-1].stop)
            self._weigh(self._averager, batch, parts, weight)
        return shares.take(batch, parts[self.rank])

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside it send nothing. The next one outside sends theirs."""
        averager = self._averager_of_step("no_sync")
        held, averager.holds = averager.holds, True
        try:
            yield
        finally:
            averager.holds = held

    def commit(self, ok: object = True) -> bool:
        """Steps the optimizer if every member has its gradients, and says `ok`.

        If not, it returns False, and the step will come again. Either way it clears
        the gradients.
        """
        averager = self._averager_of_step("commit")
        self._is_in_step = False
        # If not, some gradients have passed the hooks by.
        is_whole = averager.layout == layout_of(self._find_trained())
        try:
            self._prepare_vote(averager)
            is_committed = self._vote(bool(ok) and is_whole, averager.error)
        except BaseException:
            self._discard_step()
            raise
        if not is_committed:
            self._discard_step()
            self._count_failure()
            return False
        for optimizer in self._optimizers:
            optimizer.step()
        self._clear_gradients()
        self.step += 1
        self._failures = 0
        return True

    def close(self) -> None:
        """Leaves the job. The others go on without this process."""
        _open.discard(self)
        for hook in self._hooks:
            hook.remove()
        self._disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # One step.

    def _find_trained(self) -> list[Any]:
        parameters = self._state.parameters()
        self._trained.update(
            place
            for place, each in enumerate(parameters)
            if each.requires_grad or each.grad is not None
        )
        return [each for place, each in enumerate(parameters) if place in self._trained]

    def _begin_step(self) -> Averager:
        self._clear_gradients()
        parameters = self._find_trained()
        if self._averager is None or self._averager.layout != layout_of(parameters):
            self._close_averager()
            self._averager = Averager(parameters, self.group)
        assert self._transport is not None
        self._averager.begin_step(f"step {self.step}", self._transport)
        self._buffers.save()
        self._is_in_step, self._shared, self._passes_at_share = True, [], -1
        return self._averager

    def _averager_of_step(self, call: str) -> Averager:
        if self._is_in_step and self._averager:
            return self._averager
        raise Error(
            f"{call}() belongs in the loop over steps(), up to that step's commit().",
            "FAILED_PRECONDITION",
        )

    def _weigh(
        self, averager: Averager, batch: Any, parts: list[slice], weight: Any
    ) -> None:
        if shares.is_own_weight(weight):
            weights = averager.meet(Point.SHARE, float(weight)) or [1.0] * self.size
        else:
            weights = shares.weights_of(batch, parts, weight)
        fraction = shares.fraction_of(weights, self.rank)
        is_unused = averager.passes == self._passes_at_share and not averager.error
        if is_unused and averager.fraction not in (0, fraction):
            raise Mismatch(
                "Two shares of different weights have no backward pass between them. "
                "Give each its own, or take one that is not for training under "
                "torch.no_grad().",
                "INVALID_ARGUMENT",
                [self.rank],
            )
        averager.fraction, self._passes_at_share = fraction, averager.passes

    def _prepare_vote(self, averager: Averager) -> None:
        joiners = 0
        with averager.noting_errors():
            joiners = self.group.count_joiners() if self.rank == 0 else 0
        news = _JOINERS * bool(joiners) + _FOREIGN * averager.has_foreign_gradients()
        told = [int(each) for each in averager.meet(Point.COMMIT, news) or ()]
        self._has_joiners = any(each & _JOINERS for each in told)
        averager.align()
        if any(each & _FOREIGN for each in told):
            averager.check_equal()
        averager.end_step()
        if averager.error is None:
            with averager.noting_errors():
                self._buffers.broadcast(self.group)

    def _vote(self, ok: bool, error: Error | None) -> bool:
        if error is not None:
            if not isinstance(error, _BREAKS):
                raise error
            self._break = error
            return False
        group, epoch, committed = self.group, self.group.epoch, self.group.committed
        # Ranks that differ in these would each be silently wrong.
        rows = self._shared if len(self._shared) < 32 else sum(self._shared)
        rates = [x.get("lr") for each in self._optimizers for x in each.param_groups]
        rates = [float(rate) for rate in rates[:16] if isinstance(rate, float)]
        try:
            return group.commit(ok, name=f"step {self.step} of {rows} rows at {rates}")
        except _BREAKS as broken:
            self._break = broken
        self._reform(self._min_size)
        is_next = self.group is group and group.epoch == epoch + 1
        return is_next and group.committed > committed

    def _refuse_step(self, *_: object) -> None:
        if self._is_in_step:
            raise Error(
                "commit() steps the optimizer, once the group has agreed. A step "
                "before it, as a GradScaler makes, could not be undone.",
                "FAILED_PRECONDITION",
            )

    def _count_failure(self) -> None:
        self._failures += 1
        if self._failures <= _MOST_FAILURES + self.size:
            return
        message = f"Step {self.step} has failed {self._failures} times in a row."
        if (last := self._break) is None:
            raise Error(
                f"{message} To skip a batch, clear the gradients and commit.", "ABORTED"
            )
        raise type(last)(f"{message} The last error was: {last}", last.code, last.ranks)

    def _discard_step(self) -> None:
        self._buffers.restore()
        self._clear_gradients()
        self._is_caught_up = False

    def _clear_gradients(self) -> None:
        for parameter in self._state.parameters():
            parameter.grad = None

    # Between two steps.

    def _recover(self, stop: int) -> None:
        """Until the group is sound, large enough and caught up."""
        while True:
            least = self._min_size if self.step < stop else 1
            try:
                if self._break is None and self._has_joiners:
                    # A reform would leave out one that is late, as for a checkpoint.
                    self.group.barrier(name="before letting joiners in")
                    self._reform(least)
                elif self._break is not None:
                    self._reform(least)
                if not self._is_caught_up:
                    self._catch_up(stop)
                if self.step >= stop:
                    return
                if self.size >= self._min_size:
                    return self._connect_transport()
            except _BREAKS as error:
                if self._break is not None:  # The reform itself has failed.
                    raise
                self._break = error
                self._count_failure()
            else:
                self._break = PeerLost(
                    f"The group has {self.size} members, and min_size is {least}.",
                    "UNAVAILABLE",
                )

    def _reform(self, least: int) -> None:
        error, self._is_caught_up, self._has_joiners = self._break, False, False
        # They may be frozen, and a reform would wait for them.
        absent = error.ranks if isinstance(error, Timeout) else []
        if self.rank in absent or self.size - len(absent) < least:
            absent = []
        self._close_transport()
        reform = functools.partial(
            self.group.reform, least, self._timeout + _REFORM_ALLOWANCE
        )
        try:
            try:
                reform(exclude=absent)
            except PeerLost:  # It has been evicted, and may ask again.
                reform()
        except PeerLost:  # Its daemon is gone.
            self._disconnect()
            self.group = self._connect()
        except Timeout as failure:
            self._break = failure
            raise failure from error
        self._break = None

    def _catch_up(self, stop: int) -> None:
        """Gives every member the state of the one that has got furthest."""
        own = np.array([[self._generation, self.step, self._state.digest(), stop]])
        table = self.group.all_gather(own, name="progress").tolist()
        members = [_Progress(*row) for row in table]
        source = max(
            range(self.size),
            key=lambda rank: members[rank][:2] if members[rank].generation else (0, 0),
        )
        best = members[source]
        unlike = self._check_members(members, source)
        party = [
            rank
            for rank, each in enumerate(members)
            if rank == source or (each[:2] != best[:2] or not each.generation)
            if rank not in unlike
        ]
        if len(party) > 1 and self.rank in party:
            saved = self._send_state(party, source)
            if self.rank != source:
                is_behind = stop < best.stop
                self._ahead = (copy.deepcopy(saved), best.stop) if is_behind else None
                self._state.load(saved)
        # One may have found a gradient where the others have had none.
        self._trained.update(*self.group.all_gather_object(self._trained, "trained"))
        self._generation, self.step = best.generation + 1, best.step
        self._is_caught_up = True

    def _send_state(self, party: list[int], source: int) -> Any:
        with self.group.subgroup(party, "catching up") as group:
            try:
                return broadcast_saved(group, self._state.save, party.index(source))
            except Error as error:
                error.ranks = [party[rank] for rank in error.ranks]
                raise

    def _check_members(self, members: list[_Progress], source: int) -> list[int]:
        """Returns the joiners that cannot take part. They never fail the members."""
        best = members[source]
        unlike = [n for n, each in enumerate(members) if each.digest != best.digest]
        failure: Error | None = None
        if self.rank in unlike or (unlike and not best.generation):
            failure = Mismatch(
                f"Ranks {unlike} have another model, optimizer or state than rank "
                f"{source}. Parameters must agree in name, shape, strides and dtype.",
                "INVALID_ARGUMENT",
                unlike,
            )
        elif not best.generation and self.group.committed > 0:
            failure = Error(
                f"The job has committed {self.group.committed} steps, but every member "
                "that had their result is gone. Start it again, from a checkpoint.",
                "DATA_LOSS",
            )
        if failure is not None:
            self.close()
            raise failure
        return unlike

    def _connect_transport(self) -> None:
        if self._transport is None:
            devices = dict.fromkeys(each.device for each in self._state.parameters())
            self._transport = Transport(self.group, devices, self._timeout)

    def _close_transport(self) -> None:
        if self._transport is not None:
            self._transport.close()
        self._transport = None

    def _close_averager(self) -> None:
        if self._averager is not None:
            self._averager.close()
        self._averager = None

    def _disconnect(self) -> None:
        self._close_transport()
        self._close_averager()
        self.group.close()


def _close_all() -> None:
    for elastic in list(_open):
        elastic.close()


at_exit(_close_all)
os.register_at_fork(after_in_child=_open.clear)
