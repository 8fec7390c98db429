"""Splits a global batch among the ranks."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from muster._errors import Mismatch


def _is_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0


def _has_rows(value: Any) -> bool:
    is_text = isinstance(value, str | bytes)
    return _is_array(value) or (isinstance(value, Sequence) and not is_text)


def _columns_of(batch: Any) -> list[Any] | None:
    """None if it is a single column."""
    if isinstance(batch, Mapping):
        return list(batch.values())
    if isinstance(batch, tuple):
        has_columns = any(_has_rows(x) or isinstance(x, Mapping) for x in batch)
        return list(batch) if has_columns else None
    # A DataLoader gives [inputs, labels], and samples never differ as those do.
    if isinstance(batch, list) and all(map(_is_array, batch)):
        return batch if len({(x.ndim, x.dtype) for x in batch}) > 1 else None
    return None


def _lengths_in(batch: Any) -> Iterator[int]:
    if (columns := _columns_of(batch)) is not None:
        for column in columns:
            yield from _lengths_in(column)
    elif _has_rows(batch):
        yield len(batch)


def count_rows(batch: Any) -> int:
    lengths = list(_lengths_in(batch))
    if len(set(lengths)) == 1:
        return lengths[0]
    raise Mismatch(
        f"The parts of a batch must have equal numbers of rows, not {lengths}."
        if lengths
        else "A batch is a tensor, an array or a sequence, or a tuple or a dict of "
        f"them, and not {type(batch).__name__}.",
        "INVALID_ARGUMENT",
    )


def split(rows: int, size: int) -> list[slice]:
    """By rank. The first ranks take what is left over."""
    each, more = divmod(rows, size)
    starts = [rank * each + min(rank, more) for rank in range(size + 1)]
    return [slice(*ends) for ends in itertools.pairwise(starts)]


def take(batch: Any, rows: slice) -> Any:
    """What has no rows, such as a number or None, stays as it is."""
    if (columns := _columns_of(batch)) is None:
        return batch[rows] if _has_rows(batch) else batch
    parts = [take(column, rows) for column in columns]
    if isinstance(batch, Mapping):
        own: Any = copy.copy(batch) if hasattr(batch, "update") else {}
        own.update(zip(batch, parts, strict=True))
        return own
    return getattr(batch, "_make", type(batch))(parts)


def weights_of(batch: Any, parts: list[slice], weight: Any) -> list[float]:
    """Of each part. `weight` has a number for each row, or gives that of some rows."""
    weigh: Callable[[slice], Any]
    if weight is None:
        return [part.stop - part.start for part in parts]
    if callable(weight):
        weigh = lambda part: weight(take(batch, part))  # noqa: E731
    else:
        by_row = torch.as_tensor(weight).detach().to("cpu", torch.float64)
        if len(by_row) != parts[-1].stop:
            raise Mismatch(
                f"There are {len(by_row)} weights for {parts[-1].stop} rows.",
                "INVALID_ARGUMENT",
            )
        weigh = lambda part: by_row[part].sum()  # noqa: E731
    return [float(weigh(part)) if part.stop > part.start else 0.0 for part in parts]


def is_own_weight(weight: Any) -> bool:
    """Whether it is a single number, which can only be this rank's."""
    return not (weight is None or callable(weight) or _has_rows(weight))


def fraction_of(weights: list[float], rank: int) -> float:
    if not all(0 <= weight < math.inf for weight in weights):
        raise Mismatch(
            f"Weights must be finite and not negative. By rank they are {weights}.",
            "INVALID_ARGUMENT",
        )
    return weights[rank] and weights[rank] / sum(weights)
