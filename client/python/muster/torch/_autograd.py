"""Differentiable collectives.

Gradients are those of the sum of all replicas' losses. Every replica must run
the backward pass, since that is made of collectives too.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from muster import gradients
from muster.torch._membership import group_of

# Gives a call's result, and the function that takes its gradient back.
Forward = Callable[[Any], tuple[Any, Callable[[Any], Any]]]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, forward: Forward) -> Any:
        result, context.pull_back = forward(x)
        return result

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, upstream: Any) -> tuple[Any, None]:
        return context.pull_back(upstream), None


def all_gather(x: Any, axis: int = 0, group: Any = None) -> Any:
    """Joins the ranks' tensors along `axis`, on which their lengths may differ."""
    own = group_of(group)

    def forward(x: Any) -> tuple[Any, Callable[[Any], Any]]:
        result, sizes = own.all_gather(x, axis, return_sizes=True)
        return result, lambda dy: gradients.all_gather(own, dy, sizes, axis)

    return _Collective.apply(x, forward)


def all_reduce(x: Any, op: str = "sum", group: Any = None) -> Any:
    """Combines the ranks' tensors. Only a sum and a mean have a gradient."""
    own = group_of(group)
    return _Collective.apply(
        x,
        lambda x: (own.all_reduce(x, op), lambda dy: gradients.all_reduce(own, dy, op)),
    )


def reduce_scatter(
    x: Any,
    op: str = "sum",
    axis: int = 0,
    splits: Sequence[int] | None = None,
    group: Any = None,
) -> Any:
    """Reduces, and gives each rank its part along `axis`."""
    own = group_of(group)

    def forward(x: Any) -> tuple[Any, Callable[[Any], Any]]:
        result = own.reduce_scatter(x, op, axis, splits)
        return result, lambda dy: gradients.reduce_scatter(own, dy, op, axis)

    return _Collective.apply(x, forward)


def all_to_all(
    x: Any, axis: int = 0, splits: Sequence[int] | None = None, group: Any = None
) -> Any:
    """Sends each rank its part along `axis`, and joins the parts that they send."""
    own = group_of(group)

    def forward(x: Any) -> tuple[Any, Callable[[Any], Any]]:
        result, sizes = own.all_to_all(x, axis, splits, return_sizes=True)
        return result, lambda dy: gradients.all_to_all(own, dy, sizes, axis)

    return _Collective.apply(x, forward)
