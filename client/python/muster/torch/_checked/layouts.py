"""Gives a delegate only tensors whose memory is their values, in row-major order.

NCCL refuses most others, and takes the rest as they lie, so that it would add up the
wrong elements where ranks differ in their strides.
"""

import itertools
from typing import Any, TypeAlias

import torch

from muster.torch._arguments import Tensors

# Each output that was replaced, with what the delegate writes in its place.
Copies: TypeAlias = list[tuple[Any, Any]]


def tensors_in(args: Any) -> Tensors:
    """Those of a call's arguments, which are in lists at most two deep."""
    found = []
    for each in args:
        if isinstance(each, torch.Tensor):
            found.append(each)
        elif isinstance(each, list):
            found += tensors_in(each)
    return found


def is_plain(tensor: Any) -> bool:
    return bool(tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj()))


def check_memory(tensors: Tensors) -> None:
    """A delegate would crash on a freed one. A subclass need have no memory at all."""
    for tensor in tensors:
        is_own = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if is_own and tensor.numel() and not tensor.untyped_storage().nbytes():
            raise ValueError("a tensor's storage has been freed")


def check_outputs(written: Tensors) -> None:
    """Refuses those that plainly share memory: by a stride of 0, or as whole runs."""
    if len(written) == 1 and written[0].is_contiguous():
        return
    spans = []
    for tensor in written:
        if tensor.is_contiguous():
            length = tensor.nbytes
        elif (0, True) in zip(
            tensor.stride(), (n > 1 for n in tensor.shape), strict=True
        ):
            raise ValueError("an output overlaps itself")
        else:
            length = tensor.element_size()
        if length:
            spans.append((tensor.data_ptr(), tensor.data_ptr() + length))
    for (_, end), (start, _) in itertools.pairwise(sorted(spans)):
        if start < end:
            raise ValueError("two outputs overlap")


def made_plain(
    args: tuple[Any, ...], tensors: Tensors, written: Tensors
) -> tuple[tuple[Any, ...], Copies]:
    """The arguments, with a copy for each of their `tensors` that needs one."""
    copies = {
        id(x): x.detach().resolve_conj().resolve_neg().contiguous()
        for x in tensors
        if not is_plain(x)
    }

    def replaced(each: Any) -> Any:
        if isinstance(each, list):
            return list(map(replaced, each))
        return copies.get(id(each), each)

    outputs = [(x, copies[id(x)]) for x in written if id(x) in copies]
    return tuple(map(replaced, args)), outputs
