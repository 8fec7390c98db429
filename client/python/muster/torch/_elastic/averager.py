"""Turns each rank's gradients into those of the whole batch.

A backward pass is a round: its gradients are scaled by the rank's share, and summed in
buckets while it goes on. Ranks may differ in their number of passes, as one with an
empty share may have none. So each says what it has come to, and one that has come to
anything else takes part in the others' rounds with zeros until all have.

Hooks may run on several of PyTorch's threads. The rest is for the program's.
"""

import contextlib
import enum
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from muster._errors import Error, Mismatch
from muster._group import Group
from muster.torch._compiler import never_compiled
from muster.torch._elastic.buckets import layout_of, make_buckets
from muster.torch._elastic.state import broadcast_saved
from muster.torch._elastic.transport import Transport


class Point(enum.IntEnum):
    BACKWARD = 0
    SHARE = 1
    COMMIT = 2
    FLUSH = 3  # A commit, with gradients that no round has sent.


_IN_ROUND = Point.BACKWARD, Point.FLUSH


def _ranks_at(table: list[list[float]], *points: Point) -> list[int]:
    return [rank for rank, (point, _) in enumerate(table) if point in points]


def _node_of(parameter: Any) -> Any:
    """The one that accumulates its gradient, whenever it is not frozen."""
    is_trained = parameter.requires_grad
    with torch.enable_grad():
        edge = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_())
    parameter.requires_grad_(is_trained)
    return edge.node


class _Round:
    def __init__(self, parameters: int, sizes: list[int]) -> None:
        self.is_filled = [False] * parameters
        self.is_used = np.zeros(parameters, np.bool_)
        self.unfilled = sizes  # By bucket.
        self.launched = 0
        self.waits: list[Callable[[], object]] = []
        # Whether this is the one rank that adds the sum of the earlier rounds.
        self.carries = False


class Averager:
    """For one list of parameters on one connection.

    Once a call has failed, it keeps the `error` and makes no other in that step.
    """

    def __init__(self, parameters: Sequence[Any], group: Group) -> None:
        self.layout = layout_of(parameters)
        self.error: Error | None = None
        self.fraction = 1.0  # Of the batch, for the passes from now on.
        self.passes = 0
        self.holds = False  # Whether they are to wait for a later one's round.
        self._parameters = parameters
        self._group = group
        self._buckets, self._views = make_buckets(parameters, group)
        self._bucket_of = {
            index: place
            for place, bucket in enumerate(self._buckets)
            for index in bucket.indices
        }
        self._lock = threading.RLock()
        self._transport: Transport | None = None  # During a step.
        self._name = ""
        self._round: _Round | None = None
        self._held: dict[int, Any] = {}
        self._runners: list[int] = []  # Those whose passes made the last round.
        self._unused: Sequence[int] = ()  # In all rounds so far.
        # A parameter holds its node only weakly.
        self._nodes = [_node_of(parameter) for parameter in parameters]
        self._hooks = [
            node.register_prehook(functools.partial(self._on_gradient, index))
            for index, node in enumerate(self._nodes)
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin_step(self, name: str, transport: Transport) -> None:
        self._transport, self._name = transport, name
        self.error, self.fraction, self.passes = None, 1 / self._group.size, 0
        self._held, self._runners = {}, []
        self._unused = range(len(self._parameters))

    def end_step(self) -> None:
        """Afterwards no call touches the buckets, and passes are left alone."""
        self._finish_round()
        if self._transport is not None:
            self._await(self._transport.settle)
        self._transport = None

    def meet(self, point: Point, value: float) -> list[float] | None:
        """Every rank's value, once all have come to that point. None after an error."""
        self._finish_round()  # A pass that has raised leaves its round open.
        with self.noting_errors():
            while self.error is None:
                flushes = self._held and point == Point.COMMIT
                table = self._announce(
                    Point.FLUSH if flushes else point, value
                ).tolist()
                current = self._new_round() if _ranks_at(table, *_IN_ROUND) else None
                if current is None:
                    return self._values_in(table)
                if runners := _ranks_at(table, Point.BACKWARD):
                    self._runners = runners
                else:
                    current.carries = self._runners[:1] == [self._group.rank]
                self._complete(current)
        return None

    def has_foreign_gradients(self) -> bool:
        """Whether the program has set a `grad` that no round had given it."""
        return any(self._parameters[index].grad is not None for index in self._unused)

    def check_equal(self) -> None:
        if self.error is None:
            with self.noting_errors():
                self._group.check_equal(
                    [each.grad for each in self._parameters],
                    name="gradients, of which some are from no backward pass",
                )

    def align(self) -> None:
        """For after the last round. One that only took part has not clipped its sum."""
        runners, size = self._runners, self._group.size
        if self.error is not None or len(runners) in (0, size):
            return
        with self.noting_errors():
            gradients = broadcast_saved(
                self._group, lambda: [x.grad for x in self._parameters], runners[0]
            )
            if self._group.rank not in runners:
                for index, own in enumerate(gradients):
                    view = None if own is None else self._views[index].copy_(own)
                    self._parameters[index].grad = view

    @contextlib.contextmanager
    def noting_errors(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self.error = self.error or error

    def _await(self, wait: Callable[[], object]) -> None:
        try:
            wait()
        except Error as error:
            self.error = self.error or error

    def _announce(self, point: Point, value: float, async_op: bool = False) -> Any:
        own = np.array([[point, value]], np.float64)
        return self._group.all_gather(own, name=self._name, async_op=async_op)

    def _values_in(self, table: list[list[float]]) -> list[float]:
        if others := [rank for rank, row in enumerate(table) if row[0] != table[0][0]]:
            point = Point(int(table[0][0])).name.lower()
            raise Mismatch(
                f"In {self._name}, rank 0 has come to {point}(), and ranks {others} "
                "have not. A share with a weight of its own must be taken by all.",
                "INVALID_ARGUMENT",
                others,
            )
        return [value for _, value in table]

    @never_compiled
    def _on_gradient(self, index: int, gradients: tuple[Any]) -> tuple[None] | None:
        """It takes the gradient, so that PyTorch leaves `grad` as it is."""
        (gradient,) = gradients
        is_frozen = not self._parameters[index].requires_grad
        if self._transport is None or gradient is None or is_frozen:
            return None
        if gradient.requires_grad or gradient.is_sparse:
            gradient = gradient.detach().to_dense()
        with self._lock:
            self.passes += 1
            if self._round is None and not self.holds:
                self._begin_round()
                engine = torch.autograd.Variable._execution_engine
                engine.queue_callback(self._end_pass)
            # The mean over no rows is NaN.
            self._take(index, gradient if self.fraction else None)
        return (None,)

    def _take(self, index: int, gradient: Any) -> None:
        current = self._round
        if current is not None and not current.is_filled[index]:
            self._fill(current, index, gradient)
            self._launch_full(current)
        elif gradient is None:
            pass
        elif current is not None and self._bucket_of[index] >= current.launched:
            self._views[index].add_(gradient, alpha=self.fraction)
            current.is_used[index] = True
        elif index in self._held:
            self._held[index].add_(gradient, alpha=self.fraction)
        else:
            self._held[index] = gradient * self.fraction

    def _fill(self, current: _Round, index: int, gradient: Any) -> None:
        view = self._views[index]
        earlier = self._parameters[index].grad if current.carries else None
        if earlier is not None:
            if earlier is not view:
                view.copy_(earlier.detach())
            if gradient is not None:
                view.add_(gradient, alpha=self.fraction)
        elif gradient is not None:
            torch.mul(gradient, self.fraction, out=view)
        else:
            view.zero_()
        if (held := self._held.pop(index, None)) is not None:
            view.add_(held)
        current.is_used[index] = not (earlier is gradient is held is None)
        current.is_filled[index] = True
        current.unfilled[self._bucket_of[index]] -= 1

    def _launch_full(self, current: _Round) -> None:
        """In the same order on every rank."""
        assert self._transport is not None
        while current.unfilled[current.launched :][:1] == [0]:
            flat, name = self._buckets[current.launched].flat, "gradients"
            current.launched += 1
            if self.error is None:
                with self.noting_errors():
                    current.waits.append(self._transport.start_sum(flat, name))

    def _new_round(self) -> _Round:
        sizes = [len(bucket.indices) for bucket in self._buckets]
        return _Round(len(self._parameters), sizes)

    def _begin_round(self) -> None:
        current = self._round = self._new_round()
        if self.error is not None:
            return
        with self.noting_errors():
            table = self._announce(Point.BACKWARD, 0, async_op=True)

            def note_runners() -> None:
                self._runners = _ranks_at(table.result().tolist(), Point.BACKWARD)

            if not self._runners:
                return current.waits.append(note_runners)
            # One that has finished its own passes may have clipped the earlier sum.
            note_runners()
            current.carries = self._runners[0] == self._group.rank

    @never_compiled
    def _end_pass(self) -> None:
        self._finish_round()
        # A reentrant checkpoint may add to a gradient whose bucket has gone.
        if self._held and not self.holds:
            self._begin_round()
            self._finish_round()

    def _finish_round(self) -> None:
        with self._lock:
            if (current := self._round) is not None:
                self._round = None
                self._complete(current)

    def _complete(self, current: _Round) -> None:
        for index, is_filled in enumerate(current.is_filled):
            if not is_filled:
                self._fill(current, index, None)
        self._launch_full(current)
        used = current.is_used
        if self.error is None:
            with self.noting_errors():
                self._group.all_reduce(used, "or", out=used, name="used parameters")
        for wait in current.waits:
            self._await(wait)
        if self.error is not None:  # The program goes on until it comes to commit.
            used[:] = True
            for bucket in self._buckets:
                bucket.flat.zero_()
        for parameter, view, is_used in zip(
            self._parameters, self._views, used.tolist(), strict=True
        ):
            parameter.grad = view if is_used else None
        self._unused = np.flatnonzero(~used).tolist()
