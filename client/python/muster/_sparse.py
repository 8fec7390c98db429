"""Sparse tensors as the SDK's values, indices and dense shape."""

import dataclasses
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from muster import _tensors

# A node of the SDK's tree, and what makes the result from its values and indices.
Sparse: TypeAlias = tuple[Any, Callable[[Any], Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class IndexedSlices:
    """A sparse tensor of `dense_shape`, for `all_reduce`.

    Row `indices[i]` is `values[i]`, and other rows are zero. An index may repeat, and
    its rows then add up.
    """

    values: Any
    indices: Any
    dense_shape: Sequence[int]


def from_slices(x: IndexedSlices) -> Sparse:
    shape = tuple(operator.index(size) for size in np.asarray(x.dense_shape, np.int64))
    values, indices = x.values, x.indices
    # An empty list says nothing of its dtype or its rows.
    if isinstance(indices, (list, tuple)):
        indices = np.asarray(indices) if indices else np.empty(0, np.int64)
    if isinstance(values, (list, tuple)):
        values = np.asarray(values) if values else np.empty((0, *shape[1:]))
    rows, kind = _tensors.from_array(values)
    tree = rows, _tensors.from_array(indices)[0], shape
    return tree, lambda sums: IndexedSlices(kind(sums[0]), kind(sums[1]), shape)


def from_coo(x: Any) -> Sparse:
    """Its sparse dimensions travel as one."""
    torch = sys.modules["torch"]
    shape, sparse = x.shape, x.shape[: x.sparse_dim()]
    indices = x._values().new_zeros(x._nnz(), dtype=torch.int64)
    for size, row in zip(sparse, x._indices(), strict=True):
        indices = indices * size + row
    dense_shape = (sparse.numel(), *shape[len(sparse) :])
    tree, rebuild = from_slices(IndexedSlices(x._values(), indices, dense_shape))

    def rebuild_coo(result: Any) -> Any:
        sums = rebuild(result)
        places = torch.stack(torch.unravel_index(sums.indices, sparse))
        return torch.sparse_coo_tensor(
            places, sums.values, shape, check_invariants=False
        ).coalesce()

    return tree, rebuild_coo
