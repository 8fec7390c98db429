"""Checks of values, which a program asks for: equal models, and finite reductions."""

import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from muster import _native
from muster._collectives import Options, Seconds
from muster._errors import text_of
from muster._tensors import from_array
from muster.torch._arguments import Tensors
from muster.torch._backward import is_in_backward
from muster.torch._membership import group_of

_MOST_NAMES = 3


def check_equal(model: Any, group: Any = None, timeout: Seconds = None) -> None:
    """Raises Mismatch unless a module's state has the same bits on all ranks.

    That names the ranks that differ, and the first parameter or buffer that does. Only
    digests travel. It also takes an optimizer, or a nest of tensors.
    """
    own = group_of(group)
    if isinstance(model, DistributedDataParallel):
        model = model.module
    try:
        if isinstance(model, torch.nn.Module):
            tree = _tree_of(model)
        else:
            tree = None
            state = model.state_dict() if hasattr(model, "state_dict") else model
    except Exception as error:
        tree = _native.Tensor.refusing(text_of(error))  # It fails the call everywhere.
    if tree is None:
        return own.check_equal(state, timeout=timeout)
    options: Options = {"timeout": timeout}
    own._group.start("check_equal", tree, None, options, True).check()


def _tree_of(model: Any) -> Any:
    names, tensors = [], []
    for name, tensor in _leaves_of(model):
        names.append(text_of(name))
        tensors.append(from_array(tensor)[0])
    return tensors, _native.Details(f"of {', '.join(names)}", names, [], [], "", False)


def _leaves_of(model: Any) -> Iterator[tuple[str, Any]]:
    for name, tensor in model.state_dict().items():
        if not isinstance(tensor, torch.Tensor):
            continue
        if placements := getattr(tensor, "placements", None):
            if not all(placement.is_replicate() for placement in placements):
                raise ValueError(
                    f"{name} is sharded, so ranks are meant to differ. Pass the local "
                    "tensors, and a group whose ranks hold the same shard"
                )
            tensor = tensor.to_local()
        if tensor.is_sparse:
            tensor = tensor.coalesce()
            yield f"{name}.indices", tensor.indices()
            tensor = tensor.values()
        yield name, tensor


def check_finite(tensors: Tensors) -> None:
    """For the inputs of a reduction. It waits for a GPU's stream."""
    for place, tensor in enumerate(tensors):
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        if found := _non_finite_in(tensor):
            what = "the input" if len(tensors) == 1 else f"tensor {place}"
            if is_in_backward() and (names := _non_finite_gradients()):
                more = len(names) - _MOST_NAMES
                what = "the gradient of " + ", ".join(names[:_MOST_NAMES])
                what += f" and {more} more" * (more > 0)
            raise ValueError(f"{what} is not finite: it has {found}")


def _non_finite_in(tensor: Any) -> str:
    values = (tensor._values() if tensor.is_sparse else tensor).detach()
    if not (values.is_floating_point() or values.is_complex()):
        return ""
    # A sum is quicker, and is finite unless it overflows or a term is not.
    if values.sum().isfinite() or values.isfinite().all():
        return ""
    return "a NaN" if values.isnan().any() else "an infinity"


def _non_finite_gradients() -> list[str]:
    """DDP passes on only flat buckets, and tells nobody what is in them."""
    return [
        name
        for each in gc.get_objects()
        if issubclass(type(each), DistributedDataParallel) and hasattr(each, "module")
        for name, parameter in each.module.named_parameters()
        if parameter.grad is not None and _non_finite_in(parameter.grad)
    ]
