"""Feeds a Python iterable of batches to a strategy's replicas."""

from collections.abc import Iterable, Iterator
from typing import Any

from muster import _native
from muster._errors import Failure
from muster._nest import Rebuild, flatten, leaves_of, with_leaves
from muster._replica import PerReplica, Raised
from muster._tensors import to_any


class _Source:
    """The SDK asks for batches by number, and here always for the next."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = iter(batches)
        self.raised = Raised()
        # Those of the step being fetched, or else the last that there were.
        self._forms: list[tuple[Any, Rebuild]] = []
        self._fetched = 0

    def fetch(self, _index: int) -> list[_native.Tensor] | Failure | None:
        try:
            tree, rebuild = flatten(next(self._batches))
        except StopIteration:
            return None
        except BaseException as error:
            return self.raised.note(error)
        self._forms[self._fetched :] = [(tree, rebuild)]
        self._fetched += 1
        refusal = _native.Tensor.refusing("a batch cannot be sparse")
        return [
            refusal if isinstance(leaf, tuple) else leaf for leaf in leaves_of(tree)
        ]

    def rebuild(self, batches: list[list[_native.Tensor]]) -> PerReplica[Any]:
        self._fetched = 0
        return PerReplica(self._rebuild(*each) for each in enumerate(batches))

    def _rebuild(self, local_rank: int, tensors: list[_native.Tensor]) -> Any:
        if self._forms:
            tree, rebuild = self._forms[min(local_rank, len(self._forms) - 1)]
            return rebuild(with_leaves(tree, tensors))
        # This process never had a batch, and knows only the others' tensors.
        arrays = tuple(map(to_any, tensors))
        return arrays[0] if len(arrays) == 1 else arrays


def distribute_batches(
    strategy: _native.Strategy, batches: Iterable[Any], sharded: bool
) -> Iterator[PerReplica[Any]]:
    source = _Source(batches)
    iterator = _native.Iterator.create(strategy, source.fetch, sharded)
    while True:
        with source.raised.as_cause():
            step = iterator.next()
        if step is None:
            return
        yield source.rebuild(step)
