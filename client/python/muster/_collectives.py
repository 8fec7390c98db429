"""The collectives of a Group."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

from muster import _native, _tensors, _uses
from muster._errors import Mismatch, text_of
from muster._handle import Handle
from muster._nest import Refusal, flatten, flatten_out, mark_written

Seconds: TypeAlias = float | timedelta | None
# A rank, or a member's name.
Member: TypeAlias = int | str
Options: TypeAlias = dict[str, object]
# Makes what a call returns from the call and its tensors.
Shaper: TypeAlias = Callable[[_native.Call, Any], Any]

_ANY_RANK = -1


def _with_sizes(call: _native.Call, result: Any) -> Any:
    return result, call.sizes


def _with_source(call: _native.Call, result: Any) -> Any:
    return result, call.source


class _Missing:
    def __repr__(self) -> str:
        return "None"


def call_options(
    name: str | None, key: int | None, timeout: Seconds, hint: str, **own: object
) -> Options:
    """A collective's own options come first, and the first bad one is reported."""
    own["name"] = name
    own["key"] = key
    own["timeout"] = timeout
    own["hint"] = hint
    return own


class Collectives:
    """The calls on tensors. Group's docstring has the arguments that they share."""

    def __init__(self, group: _native.Group, *, tells_autograd: bool = True) -> None:
        self._group = group
        self._tells_autograd = tells_autograd

    def _call(
        self,
        collective: str,
        use: _uses.Use,
        x: Any,
        out: Any,
        options: Options,
        async_op: bool,
        shaper: Shaper | None = None,
        receives: bool = True,
    ) -> Any:
        if not receives:
            out = None
        tree, rebuild = flatten(x, use, options, out)
        out_tree = None
        if out is not None:
            out_tree = tree if out is x else flatten_out(out, x, use, options)
            if self._tells_autograd and not (out is x and use is _uses.BROADCAST):
                mark_written(out, out_tree)
        call = self._group.start(collective, tree, out_tree, options, not async_op)

        def finish(ended: _native.Call) -> Any:
            result = None
            if receives:
                result = rebuild(ended.result()) if out is None else out
            return result if shaper is None else shaper(ended, result)

        if async_op:
            return Handle(call, finish)
        call.check()
        return finish(call)

    def _rank_of(self, member: object) -> object:
        """What is no member stays as it is, as a bad root must reach the roll call."""
        if isinstance(member, str) and member in (members := self._group.members):
            return members.index(member)
        # None would stand for the option's default.
        return _Missing() if member is None else member

    def _peer_of(self, member: object) -> object:
        """A send has no roll call, so nobody else need hear of a name that has gone."""
        if isinstance(rank := self._rank_of(member), str):
            raise Mismatch(
                f'The group has no member named "{text_of(rank)}".',
                "INVALID_ARGUMENT",
            )
        return rank

    def _is_rank(self, member: object) -> bool:
        """It never raises, for the same reason."""
        try:
            return bool(self._rank_of(member) == self._group.rank)
        except Exception:
            return False

    def all_reduce(
        self,
        x: Any,
        op: str = "sum",
        out: Any = None,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
        *,
        hint: str = "auto",
        axis: int | None = None,
        compression: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Combines the replicas' tensors element by element.

        `op` is "sum", "mean", "prod", "min", "max", "and", "or" or "xor". With `axis`,
        a sum or a mean runs along that too. `compression` is "float16" or "bfloat16".
        """
        options = call_options(
            name, key, timeout, hint, op=op, axis=axis, compression=compression
        )
        return self._call(
            "all_reduce", _uses.reduction(axis), x, out, options, async_op
        )

    def reduce(
        self,
        x: Any,
        root: Member = 0,
        op: str = "sum",
        out: Any = None,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
        *,
        hint: str = "auto",
        axis: int | None = None,
        compression: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Does `all_reduce` for `root` alone. The others get None."""
        options = call_options(
            name,
            key,
            timeout,
            hint,
            root=self._rank_of(root),
            op=op,
            axis=axis,
            compression=compression,
        )
        return self._call(
            "reduce",
            _uses.reduction(axis),
            x,
            out,
            options,
            async_op,
            receives=self._is_rank(root),
        )

    def scan(
        self,
        x: Any,
        op: str = "sum",
        exclusive: bool = False,
        out: Any = None,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
        *,
        async_op: bool = False,
    ) -> Any:
        """Gives each rank the reduction of its own tensors and of all lower ranks'.

        `exclusive` leaves out its own. Rank 0 then gets the reduction's identity, such
        as 0 for a sum.
        """
        options = call_options(name, key, timeout, "auto", op=op, exclusive=exclusive)
        return self._call("scan", _uses.ELEMENTWISE, x, out, options, async_op)

    def all_gather(
        self,
        x: Any,
        axis: int = 0,
        out: Any = None,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
        *,
        hint: str = "auto",
        padded: bool = False,
        strict: bool = False,
        stack: bool = False,
        return_sizes: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Joins the replicas' tensors along `axis`, on which their lengths may differ.

        With `return_sizes`, it returns a pair of the result and each rank's length,
        for one tensor after another. `strict` insists on equal shapes, and `padded`
        pads the parts on the wire. With `stack`, tensors of one shape, or scalars, are
        joined along a new axis.
        """
        options = call_options(
            name,
            key,
            timeout,
            hint,
            axis=axis,
            padded=padded,
            strict=strict,
            stack=stack,
        )
        return self._call(
            "all_gather",
            _uses.gather(stack),
            x,
            out,
            options,
            async_op,
            _with_sizes if return_sizes else None,
        )

    def gather(
        self,
        x: Any,
        root: Member = 0,
        axis: int = 0,
        out: Any = None,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
        *,
        hint: str = "auto",
        padded: bool = False,
        strict: bool = False,
        stack: bool = False,
        return_sizes: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Does `all_gather` for `root` alone. The others get None."""
        options = call_options(
            name,
            key,
            timeout,
            hint,
            root=self._rank_of(root),
            axis=axis,
            padded=padded,
            strict=strict,
            stack=stack,
        )
        return self._call(
            "gather",
            _uses.gather(stack),
            x,
            out,
            options,
            async_op,
            _with_sizes if return_sizes else None,
            self._is_rank(root),
        )

    def broadcast(
        self,
        x: Any,
        root: Member = 0,
        out: Any = None,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
        *,
        hint: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """Gives every replica the root's nest.

        The others' `x` says only what they expect. Wherever it has None, a string,
        numbers or an empty container, they take whatever the root has there. The same
        holds for `scatter`, and for the `like` of `recv`.

        Tensors that are taken this way are on the host. They are PyTorch's if the
        root's were and this process has imported PyTorch, and otherwise NumPy's. A
        named tuple, dataclass or dict subclass has the root's class if this process
        has defined it, and otherwise a stand-in with the same fields. Nothing is
        imported or unpickled.

        With `out`, nothing is left open, so its strings and None must be the root's.
        """
        options = call_options(name, key, timeout, hint, root=self._rank_of(root))
        if self._is_rank(root):
            return self._call("broadcast", _uses.BROADCAST, x, out, options, async_op)
        like = out if x is None else x
        return self._call(
            "broadcast", _uses.TAKE_BROADCAST, like, out, options, async_op
        )

    def scatter(
        self,
        x: Any,
        root: Member = 0,
        axis: int = 0,
        splits: Sequence[int] | None = None,
        out: Any = None,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
        *,
        hint: str = "auto",
        async_op: bool = False,
    ) -> Any:
        """Cuts the root's tensors along `axis`, and gives each rank its part.

        `splits` are the parts' lengths, by default as even as can be. The others
        may pass None, or a nest of the kind that they expect.
        """
        options = call_options(
            name, key, timeout, hint, root=self._rank_of(root), axis=axis, splits=splits
        )
        if self._is_rank(root):
            return self._call("scatter", _uses.SCATTER, x, out, options, async_op)
        like = out if x is None else x
        return self._call("scatter", _uses.TAKE_PART, like, out, options, async_op)

    def reduce_scatter(
        self,
        x: Any,
        op: str = "sum",
        axis: int = 0,
        splits: Sequence[int] | None = None,
        out: Any = None,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
        *,
        hint: str = "auto",
        compression: str | None = None,
        async_op: bool = False,
    ) -> Any:
        """Reduces, and gives each rank its part of the result, as `scatter` cuts it."""
        options = call_options(
            name,
            key,
            timeout,
            hint,
            op=op,
            axis=axis,
            splits=splits,
            compression=compression,
        )
        return self._call("reduce_scatter", _uses.CUT, x, out, options, async_op)

    def all_to_all(
        self,
        x: Any,
        axis: int = 0,
        splits: Sequence[int] | None = None,
        out: Any = None,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
        *,
        hint: str = "auto",
        receive_splits: Sequence[int] | None = None,
        return_sizes: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Sends each rank its part of `x`, and joins the parts that they send.

        Each replica has `splits` of its own, and needs to know no other's. If it does,
        the roll call compares them with its `receive_splits`. With `return_sizes`, it
        returns a pair of the result and the length that each rank sent.
        """
        options = call_options(
            name,
            key,
            timeout,
            hint,
            axis=axis,
            splits=splits,
            receive_splits=receive_splits,
        )
        return self._call(
            "all_to_all",
            _uses.JOIN,
            x,
            out,
            options,
            async_op,
            _with_sizes if return_sizes else None,
        )

    def send(
        self,
        x: Any,
        to: Member,
        tag: int = 0,
        name: str | None = None,
        timeout: Seconds = None,
        *,
        async_op: bool = False,
    ) -> Any:
        """Sends a tensor or a nest to one rank, and ends when its `recv` has taken it.

        Sends and receives match in order for each `tag`.
        """
        options: Options = {
            "to": self._peer_of(to),
            "tag": tag,
            "name": name,
            "timeout": timeout,
        }
        return self._call(
            "send", _uses.SEND, x, None, options, async_op, receives=False
        )

    def recv(
        self,
        source: Member | None = None,
        tag: int = 0,
        out: Any = None,
        name: str | None = None,
        timeout: Seconds = None,
        *,
        like: Any = None,
        return_source: bool = False,
        async_op: bool = False,
    ) -> Any:
        """Takes a tensor or a nest from a rank, or with None, from any.

        A tensor that was sent alone comes as a NumPy array, unless `like` or `out`
        is another kind. With `return_source`, it returns a pair of the result and the
        sender's rank.
        """
        options: Options = {
            "source": _ANY_RANK if source is None else self._peer_of(source),
            "tag": tag,
            "name": name,
            "timeout": timeout,
        }
        return self._call(
            "recv",
            _uses.RECEIVE,
            out if like is None else like,
            out,
            options,
            async_op,
            _with_source if return_source else None,
        )

    def sendrecv(
        self,
        x: Any,
        to: Member,
        source: Member | None = None,
        tag: int = 0,
        out: Any = None,
        name: str | None = None,
        timeout: Seconds = None,
    ) -> Any:
        """Sends to one rank while it receives from another, as round a ring.

        Both may be this replica. Without a `source`, it receives from any other.
        """
        if self._is_rank(to) and self._is_rank(source):
            return self._copy(x, out)
        # Or the other half would wait for a partner that has the same mistake.
        for peer in [to] if source is None else [to, source]:
            if self._peer_of(peer) not in range(self._group.size):
                raise Mismatch(
                    f"There is no rank {peer!r} in a group of {self._group.size}.",
                    "INVALID_ARGUMENT",
                )
        # The output may be the input.
        sent = self.send(
            x if out is None else self._copy(x), to, tag, name, timeout, async_op=True
        )
        like = x if out is None and _tensors.is_torch_tensor(x) else None
        try:
            received = self.recv(source, tag, out, name, timeout, like=like)
        except Exception:
            sent.wait()
            raise
        except BaseException:
            sent.cancel()
            raise
        sent.result()
        return received

    def _copy(self, x: Any, out: Any = None) -> Any:
        """With the checks and the results of any call."""
        alone = self._group.subgroup([self._group.rank], "", None, "", False)
        try:
            return Collectives(alone).broadcast(x, out=out)
        finally:
            alone.close()

    def barrier(
        self,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
        *,
        async_op: bool = False,
    ) -> Any:
        """Waits until every replica has called it."""
        options: Options = {"name": name, "key": key, "timeout": timeout}
        return self._call(
            "barrier", _uses.ELEMENTWISE, (), None, options, async_op, receives=False
        )

    def check_equal(
        self,
        x: Any,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
    ) -> None:
        """Raises `Mismatch` unless all replicas' nests have the same bits.

        The error names the ranks that differ, and the first tensor that does. Only
        digests travel.
        """
        options: Options = {"name": name, "key": key, "timeout": timeout}
        self._call(
            "check_equal", _uses.COMPARE, x, None, options, False, receives=False
        )

    def refuse(
        self,
        reason: str,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
    ) -> None:
        """Takes the turn of a call that this replica cannot make.

        It raises Mismatch here and on every other, and the group stays in step.
        """
        self.broadcast(Refusal(reason), name=name, key=key, timeout=timeout)
