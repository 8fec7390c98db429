"""Feeds a Python iterable of batches to a strategy's replicas."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from muster import _forms, _native, _notes, _uses
from muster._errors import Failure
from muster._nest import Flattener
from muster._replica import PerReplica, Raised

if TYPE_CHECKING:
    from muster._strategy import Strategy


class _Source:
    """The SDK asks for batches by number, and here always for the next."""

    def __init__(self, batches: Iterable[Any], per_step: int) -> None:
        self._batches = iter(batches)
        self._per_step = per_step
        self.raised = Raised()
        # Those of the step being fetched, or else the last that there were.
        self._forms: list[_forms.Form] = []
        self._fetched = 0
        # Of another process's batches, for one that has none.
        self._note = b""

    def fetch(self, _index: int) -> list[_native.Tensor] | Failure | None:
        refusal = _native.Tensor.refusing("a batch cannot be sparse")
        try:
            flat = Flattener(next(self._batches), _uses.CUT, {})
            tensors = [refusal if type(leaf) is tuple else leaf for leaf in flat.leaves]
            # The iterable may write the step's next batch into the same memory.
            if self._fetched + 1 < self._per_step:
                tensors = [tensor.copy() for tensor in tensors]
        except StopIteration:
            return None
        except BaseException as error:
            return self.raised.note(error)
        self._forms[self._fetched :] = [flat.form]
        self._fetched += 1
        return tensors

    def share_structure(self, strategy: "Strategy") -> None:
        """Every process must call it."""
        own = _notes.write(self._forms[0]).encode() if self._forms else b""
        notes, sizes = strategy.gather(
            np.frombuffer(own, np.uint8),
            name="the batches' structure",
            return_sizes=True,
        )
        self._note = notes[: next(filter(None, sizes))].tobytes()

    def rebuild(self, batches: list[list[_native.Tensor]]) -> PerReplica[Any]:
        self._fetched = 0
        return PerReplica(self._rebuild(*each) for each in enumerate(batches))

    def _rebuild(self, local_rank: int, tensors: list[_native.Tensor]) -> Any:
        if not self._forms:
            return _notes.read(self._note, None, tensors)
        form = self._forms[min(local_rank, len(self._forms) - 1)]
        return _forms.fill(form, iter(tensors))


def distribute_batches(
    strategy: "Strategy", batches: Iterable[Any], sharded: bool
) -> Iterator[PerReplica[Any]]:
    source = _Source(batches, 1 if sharded else len(strategy.local_ranks))
    iterator = _native.Iterator.create(strategy._strategy, source.fetch, sharded)
    may_lack_structure = not sharded and strategy.input_context.num_pipelines > 1
    while True:
        with source.raised.as_cause():
            step = iterator.next()
        if step is None:
            return
        if may_lack_structure:
            source.share_structure(strategy)
            may_lack_structure = False
        yield source.rebuild(step)
