"""Lays out gradients side by side, in the order that a backward pass makes them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from muster._group import Group

# The first is small, so that the transfer starts early.
_FIRST_BYTES = 1 << 20
_BYTES = 25 << 20


class Bucket(NamedTuple):
    flat: Any
    indices: list[int]  # Of its parameters.


def layout_of(parameters: Sequence[Any]) -> list[object]:
    """It changes whenever the buckets or their hooks must."""
    return [(id(each), each.dtype, each.device) for each in parameters]


def make_buckets(
    parameters: Sequence[Any], group: Group
) -> tuple[list[Bucket], list[Any]]:
    """Also returns each parameter's part of its bucket, with its own strides."""
    members: list[list[int]] = []
    filling: dict[object, tuple[list[int], int]] = {}  # With the bytes that are left.
    for index, parameter in reversed(list(enumerate(parameters))):
        kind = parameter.device, parameter.dtype
        indices, room = filling.get(kind, ([], 0))
        if room <= 0:
            indices, room = [], _BYTES if members else _FIRST_BYTES
            members.append(indices)
        indices.append(index)
        filling[kind] = indices, room - parameter.nbytes
    members.sort(key=lambda indices: -indices[-1])

    buckets, views = [], [None] * len(parameters)
    for indices in members:
        sizes = [parameters[index].numel() for index in indices]
        flat = _zeros(sum(sizes), parameters[indices[0]], group)
        for index, part in zip(indices, flat.split(sizes), strict=True):
            dense = torch.empty_like(parameters[index], device="meta")
            views[index] = part.as_strided(dense.shape, dense.stride()).detach()
        is_complex = flat.is_complex()
        buckets.append(
            Bucket(torch.view_as_real(flat) if is_complex else flat, indices)
        )
    return buckets, views


def _zeros(length: int, like: Any, group: Group) -> Any:
    if like.is_cpu and like.is_floating_point() and group.gpu is None:
        return group.empty(length, like.dtype)  # The daemon sums it where it lies.
    return like.new_zeros(length)
