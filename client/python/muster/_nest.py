"""Nests of tensors as the SDK's trees, and results in the same structure."""

import dataclasses
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from muster import _tensors
from muster._errors import text_of
from muster._native import Tensor, Tensors, from_plain_numpy

# Makes the SDK's tree of results into a nest like the one that was flattened.
Rebuild: TypeAlias = Callable[[Any], Any]


@dataclasses.dataclass(frozen=True, eq=False)
class IndexedSlices:
    """A sparse tensor: row indices[i] is values[i], and other rows are zero.

    An index may repeat, and its rows then add up.
    """

    values: Any
    indices: Any
    dense_shape: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Refusal:
    """Stands for an input that could not be had."""

    reason: str


def flatten(x: Any) -> tuple[Any, Rebuild]:
    """What is wrong with `x` becomes a tensor that fails its call everywhere."""
    try:
        return _flatten(x)
    except Exception as error:
        return Tensor.refusing(text_of(error)), _tensors.to_any


def flatten_whole(x: Any) -> tuple[Any, Rebuild]:
    """The same, and quicker, for a tree that goes to a call just as it is."""
    tree, items = from_plain_numpy(x), _tensors.numpy_items
    if type(tree) is Tensor:
        return tree, _tensors.to_numpy
    if tree is None:
        tree, items = _tensors.from_plain_torch(x), _tensors.torch_items
    if tree is None:
        return flatten(x)
    make = type(x)
    return tree, lambda results: make(items(results))


def flatten_tensor(x: Any) -> tuple[Tensor, Rebuild]:
    """The same, where only one dense tensor will do."""
    tree, rebuild = flatten(np.empty(0) if isinstance(x, list) and not x else x)
    if isinstance(tree, Tensor):
        return tree, rebuild
    return Tensor.refusing(f"a {type(x).__name__} is not one dense tensor"), rebuild


def _flatten(x: Any) -> tuple[Any, Rebuild]:
    if type(x) is np.ndarray:
        return _tensors.from_array(x)
    if _tensors.is_torch(x):
        return _flatten_coo(x) if x.is_sparse else _tensors.from_array(x)
    if isinstance(x, list) and _form_of_numbers(x) is not None:
        return _tensors.from_numbers(x)
    if isinstance(x, (list, tuple)):
        return _flatten_sequence(x)
    if isinstance(x, Mapping):
        return _flatten_mapping(x)
    if isinstance(x, IndexedSlices):
        return _flatten_slices(x)
    if isinstance(x, Refusal):
        raise ValueError(x.reason)
    return _tensors.from_array(x)


def _form_of_numbers(x: Any) -> tuple[Any, ...] | None:
    """The shape and the type, if `x` is numbers of one type in a rectangle."""
    if type(x) in _tensors.NUMBERS:
        return (type(x),)
    if not isinstance(x, list) or not x or (first := _form_of_numbers(x[0])) is None:
        return None
    return (
        (len(x), *first) if all(_form_of_numbers(i) == first for i in x[1:]) else None
    )


def _flatten_sequence(x: Sequence[Any]) -> tuple[Any, Rebuild]:
    parts = [_flatten(item) for item in x]
    rebuilds = [rebuild for _, rebuild in parts]
    make = getattr(x, "_make", tuple if isinstance(x, tuple) else list)

    def rebuild(trees: list[Any]) -> Any:
        return make(each(tree) for each, tree in zip(rebuilds, trees, strict=True))

    return [tree for tree, _ in parts], rebuild


def _flatten_mapping(x: Mapping[Any, Any]) -> tuple[Any, Rebuild]:
    trees = {}
    rebuilds = []
    for key, item in x.items():
        name = text_of(key if isinstance(key, str) else repr(key))
        if name in trees:
            raise ValueError(f"two keys of a dict are both written {name}")
        trees[name], rebuild = _flatten(item)
        rebuilds.append((key, name, rebuild))
    return trees, lambda tree: {key: each(tree[name]) for key, name, each in rebuilds}


def _flatten_slices(x: IndexedSlices) -> tuple[Any, Rebuild]:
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


def _flatten_coo(x: Any) -> tuple[Any, Rebuild]:
    """Its sparse dimensions travel as one."""
    torch = sys.modules["torch"]
    shape, sparse = x.shape, x.shape[: x.sparse_dim()]
    indices = x._values().new_zeros(x._nnz(), dtype=torch.int64)
    for size, row in zip(sparse, x._indices(), strict=True):
        indices = indices * size + row
    dense_shape = (sparse.numel(), *shape[len(sparse) :])
    tree, rebuild = _flatten_slices(IndexedSlices(x._values(), indices, dense_shape))

    def rebuild_coo(result: Any) -> Any:
        sums = rebuild(result)
        places = torch.stack(torch.unravel_index(sums.indices, sparse))
        return torch.sparse_coo_tensor(
            places, sums.values, shape, check_invariants=False
        ).coalesce()

    return tree, rebuild_coo


def mark_written(out: Any, tree: Any) -> None:
    """Lets autograd refuse a backward pass that needs what `out` held before."""
    torch = sys.modules.get("torch")
    if torch is None:
        return
    if type(tree) is Tensors:  # Then all are of one kind.
        if isinstance(out[0], torch.Tensor):
            torch.autograd.graph.increment_version(out)
        return
    pending, seen = [out], set()
    while pending:
        item = pending.pop()
        if isinstance(item, torch.Tensor):
            torch.autograd.graph.increment_version(item)
        elif isinstance(item, (list, tuple, dict)) and id(item) not in seen:
            seen.add(id(item))
            pending += item.values() if isinstance(item, dict) else item


def leaves_of(tree: Any) -> list[Any]:
    """In the order of a call's tensors, in which a dict's keys are sorted."""
    if isinstance(tree, dict):
        tree = [tree[key] for key in sorted(tree)]
    if not isinstance(tree, list):
        return [tree]
    return [leaf for item in tree for leaf in leaves_of(item)]


def with_leaves(tree: Any, leaves: list[Any]) -> Any:
    """The reverse. It uses `leaves` up."""
    if isinstance(tree, dict):
        return {key: with_leaves(tree[key], leaves) for key in sorted(tree)}
    if isinstance(tree, list):
        return [with_leaves(item, leaves) for item in tree]
    return leaves.pop(0)
