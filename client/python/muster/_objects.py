"""Collectives of any objects that pickle. Nothing else in muster unpickles.

Pickle hands over large buffers, such as arrays', apart from its own bytes. They travel
from where they lie, and the objects that arrive are made on the memory that they have
arrived in.
"""

import itertools
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from muster import _native, _tensors, _uses
from muster._collectives import Collectives, Member, Options, Seconds, call_options
from muster._errors import text_of
from muster._nest import Refusal

_Bytes: TypeAlias = npt.NDArray[np.uint8]

_LEAST_APART = 4096  # Bytes. A smaller buffer costs less to copy.
_MOST_APART = 60_000  # A call takes 65536 tensors.
_ALIGNMENT = 64
_PADDING = np.zeros(_ALIGNMENT, np.uint8)


def _parts_of(obj: object) -> list[_Bytes]:
    """The pickle, and then its buffers."""
    buffers: list[_Bytes] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes < _LEAST_APART or len(buffers) == _MOST_APART:
            return True
        buffers.append(np.frombuffer(raw, np.uint8))
        return False

    data = pickle.dumps(obj, protocol=5, buffer_callback=stays_inside)
    return [np.frombuffer(data, np.uint8), *buffers]


def _from_parts(parts: Sequence[_Bytes]) -> Any:
    return pickle.loads(parts[0].data, buffers=parts[1:])


def _aligned(length: int) -> int:
    return length + -length % _ALIGNMENT


def _pieces_of(obj: object) -> list[_Bytes]:
    """Joined, they hold the number of parts, their lengths, and the parts."""
    parts = _parts_of(obj)
    header = np.array([len(parts), *map(len, parts)], np.int64).view(np.uint8)
    return [
        piece
        for part in (header, *parts)
        for piece in (part, _PADDING[: -len(part) % _ALIGNMENT])
    ]


def _from_joined(joined: _Bytes) -> Any:
    (count,) = joined[:8].view(np.int64).tolist()
    lengths = [8 * (1 + count), *joined[8 : 8 * (1 + count)].view(np.int64).tolist()]
    starts = itertools.accumulate(map(_aligned, lengths), initial=0)
    parts = [joined[at : at + n] for at, n in zip(starts, lengths, strict=False)]
    return _from_parts(parts[1:])


def _length_of(pieces: Iterable[_Bytes]) -> int:
    return sum(map(len, pieces))


def _cannot_pickle(error: Exception) -> str:
    return f"it cannot pickle the object: {type(error).__name__}: {text_of(error)}"


def _marked(name: str | None) -> str:
    """So that it never matches a call of tensors, whose bytes are no pickle."""
    return "object" if name is None else f"object {name}"


class ObjectCollectives(Collectives):
    """Adds the calls on objects."""

    def _call_on_bytes(
        self, collective: str, make_pieces: Callable[[], list[_Bytes]], options: Options
    ) -> tuple[_Bytes, list[int]]:
        """The input is the pieces, joined. It returns the result and its sizes."""
        try:
            pieces = make_pieces()
            tensors = [_native.from_plain_numpy(piece) for piece in pieces]
            tree: Any = tensors, _native.Details.of_bytes(_length_of(pieces))
        except Exception as error:
            tree = _native.Tensor.refusing(_cannot_pickle(error))
        call = self._group.start(collective, tree, None, options, True)
        call.check()
        return _tensors.to_numpy(call.result()[0]), call.sizes

    def _gather_objects(
        self, collective: str, obj: object, options: Options
    ) -> list[Any]:
        joined, sizes = self._call_on_bytes(
            collective, lambda: _pieces_of(obj), options
        )
        ends = list(itertools.accumulate(sizes))
        return [_from_joined(part) for part in np.split(joined, ends)[:-1]]

    def broadcast_object(
        self,
        obj: Any = None,
        root: Member = 0,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
    ) -> Any:
        """Gives every replica the root's object, by pickle. The others' is ignored.

        Unpickling runs the sender's code. Only the four calls on objects unpickle, and
        they match no other call. A failure to pickle raises `Mismatch` on every rank,
        while a failure to unpickle is local.

        NumPy's arrays and other buffers of 4 KiB or more are not copied into the
        pickle. PyTorch's tensors are, so pass a `state_dict` to `broadcast` instead.
        """
        parts: Any = None
        if is_root := self._is_rank(root):
            try:
                parts = tuple(_parts_of(obj))
            except Exception as error:
                parts = Refusal(_cannot_pickle(error))
        parts = self.broadcast(parts, root, parts, _marked(name), key, timeout)
        return obj if is_root else _from_parts(parts)

    def all_gather_object(
        self,
        obj: Any,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
    ) -> list[Any]:
        """Gives every replica a list of all ranks' objects. See `broadcast_object`."""
        options = call_options(_marked(name), key, timeout, "auto")
        return self._gather_objects("all_gather", obj, options)

    def gather_object(
        self,
        obj: Any,
        root: Member = 0,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
    ) -> list[Any] | None:
        """Does `all_gather_object` for `root` alone. The others get None."""
        options = call_options(
            _marked(name), key, timeout, "auto", root=self._rank_of(root)
        )
        objects = self._gather_objects("gather", obj, options)
        return objects if self._is_rank(root) else None

    def scatter_object(
        self,
        objects: Iterable[Any] | None = None,
        root: Member = 0,
        name: str | None = None,
        key: int | None = None,
        timeout: Seconds = None,
    ) -> Any:
        """Gives each rank its item of the root's `objects`. The others' are ignored."""
        options = call_options(
            _marked(name), key, timeout, "auto", root=self._rank_of(root)
        )
        items: list[Any] = []
        if self._is_rank(root):
            try:
                items = list(objects) if isinstance(objects, Iterable) else []
                size = self._group.size
                reason = f"there are {len(items)} objects for a group of {size}"
            except Exception as error:
                reason = f"its objects raise {type(error).__name__}: {text_of(error)}"
            if len(items) != self._group.size:
                self._call(
                    "scatter", _uses.SCATTER, Refusal(reason), None, options, False
                )

        def make_pieces() -> list[_Bytes]:
            by_rank = [_pieces_of(item) for item in items]
            options["splits"] = [_length_of(pieces) for pieces in by_rank]
            return [_PADDING[:0], *itertools.chain(*by_rank)]

        return _from_joined(self._call_on_bytes("scatter", make_pieces, options)[0])
