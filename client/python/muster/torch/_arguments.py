"""What a rank's own arguments must be, whatever moves its tensors."""

import functools
import hashlib
from typing import Any, TypeAlias

Tensors: TypeAlias = list[Any]

OPS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}
# Those that are muster's own for every dtype.
PLAIN_OPS = {kind: op for kind, op in OPS.items() if kind not in ("PREMUL_SUM", "AVG")}


def kind_of(op: Any) -> str:
    """The name of a ReduceOp, as in OPS."""
    return _name_of(getattr(op, "op", op))


@functools.cache  # Reading it takes microseconds.
def _name_of(kind: Any) -> str:
    name: str = kind.name
    return name


def check_one(tensors: Tensors) -> Any:
    """Gloo would take several for as many more ranks. NCCL refuses them too."""
    if len(tensors) != 1:
        raise ValueError(f"it takes one tensor, and was given {len(tensors)}")
    return tensors[0]


def check_parts(parts: Tensors, like: Any, size: int) -> None:
    if len(parts) != size:
        raise ValueError(f"there are {len(parts)} tensors for a group of {size}")
    if others := {part.dtype for part in parts} - {like.dtype}:
        raise TypeError(f"the tensors are both {like.dtype} and {others.pop()}")


def check_count(what: str, tensor: Any, count: int) -> None:
    if tensor.numel() != count:
        raise ValueError(f"{what} has {tensor.numel()} elements, and needs {count}")


def check_shape(what: str, tensor: Any, like: Any) -> None:
    """Dimensions of 1 do not count."""
    if tensor.shape != like.shape and tensor.squeeze().shape != like.squeeze().shape:
        raise ValueError(
            f"{what} has the shape {list(tensor.shape)}, and needs {list(like.shape)}"
        )


def check_equal_parts(parts: Tensors, own: Any, size: int) -> None:
    check_parts(parts, own, size)
    for part in parts:
        check_shape("an output", part, own)


def splits_of(tensor: Any, splits: list[int], size: int) -> list[int]:
    """An all-to-all's rows by rank. PyTorch passes none for even ones."""
    if not splits and len(tensor) % size != 0:
        raise ValueError(f"{len(tensor)} rows do not split evenly among {size} ranks")
    return list(splits) or [len(tensor) // size] * size


def title_of(parts: Tensors) -> str:
    """Parts that travel flat leave their shapes for the roll call to compare."""
    title = "parts of " + ", ".join(str(list(part.shape)) for part in parts)
    if len(title) < 200:
        return title
    return f"{title[:150]}... ({hashlib.sha256(title.encode()).hexdigest()[:16]})"
