"""The gradients of the collectives, for programs that differentiate.

Each takes the gradient of this replica's output and returns that of its input,
for the sum of all replicas' losses. It is a collective call itself. Pass it the
arguments of the forward call. muster.torch has them as autograd functions.
"""

from collections.abc import Sequence
from typing import Any

from muster import _uses
from muster._group import Group
from muster._nest import flatten

__all__ = ["all_gather", "all_reduce", "all_to_all", "broadcast", "reduce_scatter"]

# What the call behind each gradient does with its input.
_USES = {
    "all_gather": _uses.CUT,
    "all_to_all": _uses.JOIN,
    "all_reduce": _uses.ELEMENTWISE,
    "reduce_scatter": _uses.JOIN,
    "broadcast": _uses.ELEMENTWISE,
}


def _gradient(group: Group, collective: str, upstream: Any, **options: object) -> Any:
    tree, rebuild = flatten(upstream, _USES[collective], options)
    return rebuild(group._group.gradient(collective, tree, options))


def all_gather(
    group: Group,
    upstream: Any,
    sizes: Sequence[int],
    axis: int = 0,
    name: str | None = None,
) -> Any:
    """Returns this rank's slice of the summed `upstream`.

    `sizes` is what the forward call gave with `return_sizes`.
    """
    return _gradient(group, "all_gather", upstream, splits=sizes, axis=axis, name=name)


def all_to_all(
    group: Group,
    upstream: Any,
    sizes: Sequence[int],
    axis: int = 0,
    name: str | None = None,
) -> Any:
    """Sends the parts of `upstream` back to the ranks that they came from.

    `sizes` is what the forward call gave with `return_sizes`.
    """
    return _gradient(group, "all_to_all", upstream, splits=sizes, axis=axis, name=name)


def all_reduce(
    group: Group, upstream: Any, op: str = "sum", name: str | None = None
) -> Any:
    """Returns the sum or mean of `upstream`. Other reductions have no gradient."""
    return _gradient(group, "all_reduce", upstream, op=op, name=name)


def reduce_scatter(
    group: Group, upstream: Any, op: str = "sum", axis: int = 0, name: str | None = None
) -> Any:
    """Joins all ranks' `upstream`, and for a mean divides it by the group's size."""
    return _gradient(group, "reduce_scatter", upstream, op=op, axis=axis, name=name)


def broadcast(
    group: Group, upstream: Any, root: int = 0, name: str | None = None
) -> Any:
    """Returns the summed `upstream` on the root, and zeros elsewhere."""
    return _gradient(group, "broadcast", upstream, root=root, name=name)
